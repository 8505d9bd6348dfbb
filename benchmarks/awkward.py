"""SDPA calls of the shapes that suit PyTorch's own kernel best, or ours least."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import attnfuse
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Row, compiled, race

# batch, heads, queries, keys, head size
_SHAPES = {
    "one wide head": (1, 1, 2048, 2048, 512),
    "a dense bias": (1, 8, 1024, 1024, 64),
    "a few queries": (1, 8, 16, 4096, 64),
    "a few keys": (2, 8, 4096, 77, 40),
    "small windows": (256, 3, 49, 49, 32),
    "training": (64, 8, 32, 32, 32),
}


def calls(machine: Machine) -> Iterator[Job]:
    """Both backends compile the same call of `scaled_dot_product_attention`, with no causal mask.
    Shapes are batch x heads x queries x keys x head size."""
    for name in _SHAPES:
        yield functools.partial(_row, name, machine.dtype)


def _sdpa(*args: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(*args)


def _row(name: str, dtype: torch.dtype) -> Row:
    (batch, heads, queries, keys, size), trains = _SHAPES[name], name == "training"
    args = [
        torch.randn(batch, heads, length, size, dtype=dtype, requires_grad=trains)
        for length in (queries, keys, keys)
    ]
    args += [torch.randn(batch, heads, queries, keys, dtype=dtype)] * (name == "a dense bias")

    def run(function) -> Tensor:  # type: ignore[no-untyped-def]
        out = function(*args)
        return torch.autograd.grad(out, args, out.detach())[1] if trains else out

    functions = {OURS: compiled(_sdpa, OURS), "Inductor": compiled(_sdpa)}
    contenders = {who: functools.partial(run, function) for who, function in functions.items()}
    flops = 4 * args[0].numel() * keys * (3.5 if trains else 1)
    (site,) = attnfuse.explain(_sdpa)(*args).sites
    label = f"{name}, {' x '.join(map(str, _SHAPES[name]))}"
    label += ", left to PyTorch's kernel" * (site.kernel == "pytorch")
    return race(label, dict(contenders), flops=flops)
