"""Eight-bit floats: the names of cache dtypes, their scales, and quantisation."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.serving.checks import FLOATS, expect, invalid

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = (E4M3, E5M2)
PLAIN_DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
_CACHE_DTYPES = dict.fromkeys(["auto", *PLAIN_DTYPES]) | {
    "fp8": E4M3,
    "fp8_e4m3": E4M3,
    "fp8_e5m2": E5M2,
}
_LEAST_SCALE = 1 / (448.0 * 512.0)  # vLLM's floor for a token's scale


def stored_dtype(kv_cache_dtype: str, name: str = "kv_cache_dtype") -> torch.dtype | None:
    """None for a cache that is not quantised."""
    if kv_cache_dtype not in _CACHE_DTYPES:
        raise invalid(name, f"must be one of {', '.join(_CACHE_DTYPES)}, not {kv_cache_dtype!r}")
    return _CACHE_DTYPES[kv_cache_dtype]


def check_cache(name: str, cache: Tensor, kv_cache_dtype: str, plain: torch.dtype) -> None:
    stored = stored_dtype(kv_cache_dtype)
    if PLAIN_DTYPES.get(kv_cache_dtype, plain) != plain:
        raise invalid("kv_cache_dtype", f"{kv_cache_dtype!r} needs inputs of it, not of {plain}")
    if cache.dtype != (stored or plain) and (stored is None or cache.dtype != torch.uint8):
        raise invalid(
            name,
            f"has dtype {cache.dtype}, but kv_cache_dtype {kv_cache_dtype!r} with {plain} "
            f"inputs needs {stored or plain}",
        )


def typed(cache: Tensor, kv_cache_dtype: str) -> Tensor:
    """The cache in the dtype that its bytes stand for."""
    stored = stored_dtype(kv_cache_dtype)
    return cache.view(stored) if stored is not None and cache.dtype == torch.uint8 else cache


def as_scale(scale: Tensor | float | None, device: torch.device, default: float = 1.0) -> Tensor:
    if isinstance(scale, Tensor):
        return scale
    return torch.full((), default if scale is None else scale, dtype=torch.float32, device=device)


def check_output_scale(scale: Tensor, device: torch.device) -> None:
    if not isinstance(scale, Tensor):
        raise invalid("output_scale", f"must be a tensor, not {type(scale).__name__}")
    expect("output_scale", scale, [1] * scale.ndim, FLOATS, device)


def quantize(x: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """x / scale, saturating."""
    largest = torch.finfo(dtype).max
    return (x.float() / scale).clamp(-largest, largest).to(dtype)


def scaled_fp8_quant(
    input: Tensor,  # [tokens, features]
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: Sequence[int] | None = None,  # what one scale covers; -1 is a whole dimension
) -> tuple[Tensor, Tensor]:
    """`input / scale` in fp8, and the scale: the given one, or the least that loses no range."""
    expect("input", input, (None, None), FLOATS)
    dtype, per_token = E4M3, scale is None and use_per_token_if_dynamic
    if output is not None:
        if num_token_padding is not None:
            raise invalid("num_token_padding", "cannot be combined with output")
        expect("output", output, input.shape, FP8, input.device)
        dtype = output.dtype
    if scale_ub is not None and not per_token:
        raise invalid("scale_ub", "bounds only dynamic per-token scales")
    divisor = scale
    if scale is not None:
        divisor = _spread(scale, input.shape, group_shape)
    elif group_shape is not None and tuple(group_shape) != (1 if per_token else -1, -1):
        raise invalid("group_shape", "needs a scale: a dynamic one covers a token or the tensor")
    if num_token_padding is not None:
        padding = max(num_token_padding - input.shape[0], 0)
        input = torch.nn.functional.pad(input, (0, 0, 0, padding))
        if divisor is not None and divisor.ndim == 2 and divisor.shape[0] != 1:
            divisor = torch.nn.functional.pad(divisor, (0, 0, 0, padding), value=1.0)
    if per_token:
        top = input.abs().amax(1, keepdim=True).float()
        top = top if scale_ub is None else torch.minimum(top, scale_ub)
        scale = (top / torch.finfo(dtype).max).clamp(min=_LEAST_SCALE)
    elif scale is None:
        top = input.abs().amax().float().view(1) if input.numel() else input.new_zeros(1).float()
        scale = torch.where(top == 0, _LEAST_SCALE, top / torch.finfo(dtype).max)
    result = quantize(input, scale if divisor is None else divisor, dtype)
    return (result if output is None else output.copy_(result)), scale


def _spread(scale: Tensor, shape: Sequence[int], group: Sequence[int] | None) -> Tensor:
    """The scales of groups, in a shape that broadcasts to the input's."""
    if group is not None and (len(group) != 2 or min(group) < -1 or 0 in group):
        raise invalid("group_shape", f"must be two sizes, each positive or -1, not {group}")
    if scale.numel() == 1:
        return scale.reshape(1)
    counts = list(scale.shape)
    if group is not None:
        if any([n % size for n, size in zip(shape, group)]):  # noqa: C419
            raise invalid("group_shape", f"{group} does not divide the input's {list(shape)}")
        counts = [1 if size == -1 else n // size for n, size in zip(shape, group)]
        is_flat = scale.ndim == 1 and 1 in counts
        expect("scale", scale, [counts[0] * counts[1]] if is_flat else counts)
    elif scale.ndim != 2:
        raise invalid("scale", "must hold one number, have two dimensions, or have a group_shape")
    scale = scale.reshape(counts)
    for dim, (n, count) in enumerate(zip(shape, counts)):
        if count not in (1, n):
            if count == 0 or n % count:
                raise invalid(
                    "scale", f"of shape {counts} does not divide the input's {list(shape)}"
                )
            scale = scale.repeat_interleave(n // count, dim)
    return scale
