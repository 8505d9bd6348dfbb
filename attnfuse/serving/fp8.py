"""Eight-bit floats: the names of cache dtypes, their scales, and quantisation."""

import torch
from torch import Tensor

from attnfuse.serving.checks import FLOATS, expect, invalid

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
FP8 = (E4M3, E5M2)
_CACHE_DTYPES = {"auto": None, "fp8": E4M3, "fp8_e4m3": E4M3, "fp8_e5m2": E5M2}
_LEAST_SCALE = 1 / (448.0 * 512.0)  # vLLM's floor for a token's scale


def stored_dtype(kv_cache_dtype: str, name: str = "kv_cache_dtype") -> torch.dtype | None:
    """None for a cache that is not quantised."""
    if kv_cache_dtype not in _CACHE_DTYPES:
        raise invalid(name, f"must be auto, fp8, fp8_e4m3 or fp8_e5m2, not {kv_cache_dtype!r}")
    return _CACHE_DTYPES[kv_cache_dtype]


def check_cache(name: str, cache: Tensor, kv_cache_dtype: str, plain: torch.dtype) -> None:
    stored = stored_dtype(kv_cache_dtype)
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
    if num_token_padding is not None:
        padding = max(num_token_padding - input.shape[0], 0)
        input = torch.nn.functional.pad(input, (0, 0, 0, padding))
    if per_token:
        top = input.abs().amax(1, keepdim=True).float()
        top = top if scale_ub is None else torch.minimum(top, scale_ub)
        scale = (top / torch.finfo(dtype).max).clamp(min=_LEAST_SCALE)
    elif scale is None:
        top = input.abs().amax().float().view(1) if input.numel() else input.new_zeros(1).float()
        scale = torch.where(top == 0, _LEAST_SCALE, top / torch.finfo(dtype).max)
    elif scale.numel() != 1:
        raise invalid("scale", f"must hold one number, not {scale.numel()}")
    result = quantize(input, scale, dtype)
    return (result if output is None else output.copy_(result)), scale
