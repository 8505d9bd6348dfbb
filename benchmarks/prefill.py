"""Whole sequences: forward, and forward with backward."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from benchmarks import variants
from benchmarks.machine import Machine
from benchmarks.race import OURS, Row, compiled, race

Job = Callable[[], Row]
_MOST_SCORES = 2**28  # for the peers that store them


def lengths(machine: Machine) -> Iterator[Job]:
    """Causal attention, batch 1, 8 heads (32 on a GPU)."""
    heads = 8 if machine.device == "cpu" else 32
    for size in (64, 128):
        for length in (128, 512, 2048, 8192, 16384):
            yield functools.partial(_row, "causal", (1, heads, length, size), machine.dtype)
    if machine.device == "cpu":
        yield functools.partial(_row, "causal", (1, heads, 2048, 128), torch.bfloat16)


def kinds(machine: Machine) -> Iterator[Job]:
    """Shapes are batch x heads x tokens x head size. The masked peers' times include making the
    mask. The window is 256 keys, and there are seven documents."""
    long = (1, 8, 2048, 64) if machine.device == "cpu" else (1, 32, 8192, 128)
    shapes = [("plain", (1, 12, 128, 64)), ("plain", (1, 12, 197, 64))]  # BERT and ViT
    names = ("plain", "causal", "window", "ALiBi", "soft cap", "documents", "differential")
    for name, shape in [
        *shapes,
        *((name, long) for name in names),
        ("Evoformer", (32, 8, 256, 32)),
    ]:
        yield functools.partial(_row, name, shape, machine.dtype)


def training(machine: Machine) -> Iterator[Job]:
    """Forward and backward, counted as 3.5 times the forward work."""
    long = (1, 8, 2048, 64) if machine.device == "cpu" else (1, 32, 8192, 128)
    for name in ("causal", "ALiBi", "soft cap"):
        yield functools.partial(_row, name, long, machine.dtype, backward=True)


def _row(name: str, shape: tuple[int, ...], dtype: torch.dtype, backward: bool = False) -> Row:
    batch, heads, length, _ = shape
    variant = variants.make(name, batch, heads, length)
    q, k, v = (torch.randn(shape, dtype=dtype, requires_grad=backward) for _ in range(3))
    if variant.subtract is not None:
        v = v[:, ::2].contiguous()
    functions = {OURS: compiled(variant.plain, OURS)}
    if batch * heads * length**2 <= _MOST_SCORES:
        functions |= {"eager": variant.plain, "Inductor": compiled(variant.plain)}
    if variant.cap is None:
        functions["SDPA"] = variant.sdpa
        if length <= 512:
            functions["Inductor + SDPA"] = compiled(variant.sdpa)
    if q.is_cuda or not backward:
        functions["Flex"] = compiled(variant.flex)
    if q.is_cuda and variant.is_causal:
        functions["SDPA flash"] = variant.on_backend(SDPBackend.FLASH_ATTENTION)
        functions["SDPA cuDNN"] = variant.on_backend(SDPBackend.CUDNN_ATTENTION)
    if q.is_cuda and name == "causal":
        functions["varlen_attn"] = _varlen

    def run(function: Callable[..., Tensor]) -> Tensor:
        with torch.set_grad_enabled(backward):
            out = function(q, k, v)
        return torch.autograd.grad(out, (q, k, v), out.detach())[1] if backward else out

    contenders: Any = {who: functools.partial(run, f) for who, f in functions.items()}
    flops = variant.flops(q, k) * (3.5 if backward else 1)
    return race(label(name, shape, dtype), contenders, flops=flops)


def label(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> str:
    return f"{name}, {' x '.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"


def _varlen(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    length = q.shape[2]
    bounds = torch.arange(2, dtype=torch.int32, device=q.device) * length
    packed: Any = [x[0].transpose(0, 1) for x in (q, k, v)]
    out: Any = varlen_attn(*packed, bounds, bounds, length, length, window_size=(-1, 0))
    return out.transpose(0, 1)
