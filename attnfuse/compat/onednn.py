"""oneDNN's linear layers."""

from collections.abc import Callable

import torch
from torch import Tensor


def packed_linear(weight: torch.Tensor) -> Callable[[torch.Tensor], torch.Tensor] | None:
    """x -> x @ weight.T on a copy that is laid out for the CPU once, or None if it cannot be."""
    if not (weight.is_cpu and torch.backends.mkldnn.is_available()):
        return None
    ops = torch.ops.mkldnn
    is_bf16 = weight.dtype == torch.bfloat16 and ops._is_mkldnn_bf16_supported()
    if weight.dtype != torch.float32 and not is_bf16:
        return None
    packed = ops._reorder_linear_weight(weight.detach(), 16)  # a hint at the batch size
    return lambda x: ops._linear_pointwise.default(x, packed, None, "none", [], "")


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")


def multiplies(dtype: torch.dtype) -> bool:
    """Whether oneDNN has a product of this half precision for this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    ops = torch.ops.mkldnn
    ask = (
        ops._is_mkldnn_bf16_supported if dtype == torch.bfloat16 else ops._is_mkldnn_fp16_supported
    )
    return bool(ask())
