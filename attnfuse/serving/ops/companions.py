"""The pointwise ops around attention, in plain PyTorch for Inductor to fuse."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from attnfuse.runtime.ops import checked_index
from attnfuse.serving.checks import INDICES, expect, invalid


def rotate(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    """Rotate the leading features of x [tokens, heads, d] by angles [tokens, pairs], in fp32.

    A pair is a feature from each half if `is_neox`, else two neighbours.
    """
    pairs, dim = cos.shape[-1], -2 if is_neox else -1
    cos, sin = _widened(cos)[..., None, :], _widened(sin)[..., None, :]
    turning = _widened(x[..., : 2 * pairs]).unflatten(-1, (2, pairs) if is_neox else (pairs, 2))
    a, b = turning.unbind(dim)
    turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)


def check_cos_sin_cache(cos_sin_cache: Tensor, head_size: int, device: torch.device) -> None:
    expect("cos_sin_cache", cos_sin_cache, (None, None), device=device)
    if cos_sin_cache.shape[1] % 2 or cos_sin_cache.shape[1] > head_size:
        raise invalid("cos_sin_cache", f"must have an even width of at most {head_size}")


def rotary_embedding(
    positions: Tensor,  # [tokens] or [batch, length]
    query: Tensor,  # [*positions.shape, heads * head_size] or [..., heads, head_size]
    key: Tensor | None,
    head_size: int,
    cos_sin_cache: Tensor,  # [positions, rotary_dim]: the cosines, then the sines
    is_neox: bool,
    rope_dim_offset: int = 0,  # the first feature of a head that turns
    inverse: bool = False,
) -> None:
    """Rotate the query and the key in place."""
    expect("positions", positions, None, INDICES, query.device)
    check_cos_sin_cache(cos_sin_cache, head_size, query.device)
    if not 0 <= rope_dim_offset <= (spare := head_size - cos_sin_cache.shape[1]):
        raise invalid("rope_dim_offset", f"must lie between 0 and {spare}, not {rope_dim_offset}")
    rank = positions.ndim
    named = [("query", query)] if key is None else [("query", query), ("key", key)]
    for name, x in named:
        is_flat = x.ndim == rank + 1 and x.shape[-1] % head_size == 0
        expect(name, x, (*positions.shape, None, *(() if is_flat else (head_size,))))
    cos, sin = cos_sin_cache[checked_index(positions, cos_sin_cache.shape[0], "positions")].chunk(
        2, -1
    )
    for _, x in named:
        heads = x if x.ndim > rank + 1 else x.unflatten(-1, (x.shape[-1] // head_size, head_size))
        turned = rotate(heads[..., rope_dim_offset:], cos, -sin if inverse else sin, is_neox)
        if rope_dim_offset:
            turned = torch.cat([heads[..., :rope_dim_offset], turned], -1)
        x.copy_(turned.reshape(x.shape))


def normalized(x: Tensor, epsilon: float) -> Tensor:
    wide = _widened(x)
    return wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)


def rms_norm(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
    """`rms_norm(input, weight, epsilon)` returns the result, and `rms_norm(out, input, weight,
    epsilon)` fills `out`. The weight may be None."""
    if out is None and args and len(args) + len(kwargs) == 4:
        out, args = args[0], args[1:]
    result = _rms_norm(*args, **kwargs)
    if out is None:
        return result
    expect("out", out, result.shape, (result.dtype,), result.device)
    out.copy_(result)
    return None


def _rms_norm(input: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
    if weight is None:
        return normalized(input, epsilon).to(input.dtype)
    expect("weight", weight, input.shape[-1:], device=input.device)
    return (normalized(input, epsilon).to(input.dtype) * weight).to(input.dtype)


def fused_add_rms_norm(
    input: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float
) -> None:
    """In place: residual += input, then input = rms_norm(residual)."""
    expect("residual", residual, input.shape, (input.dtype,), input.device)
    total = input + residual
    # Stacked, because Inductor's CPU code generator fails on two separate writes to inputs.
    both = torch.stack([_rms_norm(total, weight, epsilon), total])
    input.copy_(both[0])
    residual.copy_(both[1])


def silu_and_mul(out: Tensor, x: Tensor) -> None:
    """out = silu(first half of x) * second half."""
    gate, up = _halves(out, x)
    out.copy_(functional.silu(gate) * up)


def gelu_and_mul(out: Tensor, x: Tensor) -> None:
    gate, up = _halves(out, x)
    out.copy_(functional.gelu(gate) * up)


def gelu_tanh_and_mul(out: Tensor, x: Tensor) -> None:
    gate, up = _halves(out, x)
    out.copy_(functional.gelu(gate, approximate="tanh") * up)


def gelu_new(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def gelu_fast(x: Tensor) -> Tensor:
    """The same function as `gelu_new`, which upstream factors in another way."""
    return gelu_new(x)


def gelu_quick(out: Tensor, x: Tensor) -> None:
    expect("out", out, x.shape, (x.dtype,), x.device)
    out.copy_(_widened(x) * torch.sigmoid(1.702 * _widened(x)))


def _halves(out: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    if x.shape[-1] % 2:
        raise invalid("x", f"must have an even width, not {x.shape[-1]}")
    half = x.shape[-1] // 2
    expect("out", out, (*x.shape[:-1], half), (x.dtype,), x.device)
    return x[..., :half], x[..., half:]


def _widened(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()
