"""Timing our kernel beside PyTorch's, on causal attention of usual shapes and a wide head."""

import math
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

from attnfuse.compat.dispatch import real_tensors
from attnfuse.ir import text
from attnfuse.ir.expr import Operand
from attnfuse.kernels.geometry import bind
from attnfuse.kernels.lowering import Unavailable
from attnfuse.programs.attention import KEY, QUERY, SEQUENCE, Batch, Heads
from attnfuse.runtime import launch, ops

# Sequences, queries, keys and heads. A GPU is given more sequences, to fill it.
_SHAPES: dict[str, tuple[tuple[int, int, int, Heads], ...]] = {
    "prefill": ((1, 1024, 1024, Heads(8, 2, 128, 128)), (4, 256, 256, Heads(8, 8, 64, 64))),
    "decode": ((4, 1, 4096, Heads(16, 4, 128, 128)), (4, 1, 1024, Heads(12, 12, 64, 64))),
}
_SHAPES["training"] = _SHAPES["prefill"]
_SHAPES["wide prefill"] = _SHAPES["wide training"] = ((1, 2048, 2048, Heads(1, 1, 512, 512)),)
_GPU_BATCH, _TURNS = 16, 7


def worst_ratio(device: torch.device, dtype: torch.dtype, work: str) -> float:
    """Our time over PyTorch's. Infinite if our kernel cannot run."""
    trains, is_causal = work.endswith("training"), work in ("prefill", "training")
    with (
        real_tensors(),
        torch.inference_mode(False),
        torch.set_grad_enabled(trains),
        torch.autocast(device.type, enabled=False),
    ):
        try:
            return max(_ratio(device, dtype, trains, is_causal, *shape) for shape in _SHAPES[work])
        except Unavailable:
            return math.inf


def _ratio(
    device: torch.device,
    dtype: torch.dtype,
    trains: bool,
    is_causal: bool,
    sequences: int,
    queries: int,
    keys: int,
    heads: Heads,
) -> float:
    ints = [sequences * (1 if device.type == "cpu" else _GPU_BATCH), queries, keys]
    random = torch.Generator(device).manual_seed(0)  # the user's own must not move
    shapes = [(heads.query, queries), (heads.kv, keys), (heads.kv, keys)]
    tensors = [
        torch.randn(ints[0], *shape, heads.key_size, generator=random, device=device, dtype=dtype)
        for shape in shapes
    ]
    q, k, v = (x.requires_grad_(trains) for x in tensors)
    batch = Batch({name: Operand(name, dtype) for name in "qkv"}, heads)
    site = batch.site(
        lambda which, feature: batch.at("kv"[which], SEQUENCE, batch.kv_head, KEY, feature),
        lambda product: product * heads.key_size**-0.5,
        [KEY <= QUERY] * is_causal,
        dtype,
        with_stats=trains,
    )
    launch.require_kernel(site, bind(site, tensors, ints))
    call = text.dumps(site), tensors, ints, None

    def seconds(attend: Callable[[], torch.Tensor]) -> float:
        start, out = time.perf_counter(), attend()
        if trains:
            torch.autograd.grad(out, tensors, out.detach())
        torch.get_device_module(device).synchronize(device)
        return time.perf_counter() - start

    def ours() -> torch.Tensor:
        return ops.attention_with_stats(*call)[0] if trains else ops.attention(*call)

    def theirs() -> torch.Tensor:
        is_grouped = heads.query != heads.kv
        return F.scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=is_grouped)

    our_time, their_time = map(min, zip(*[(seconds(ours), seconds(theirs)) for _ in range(_TURNS)]))
    return our_time / their_time
