"""Calling PyTorch's SDPA with arguments that its fused kernels take, as transformers does."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_WIDEST_GROUPED_HEAD = 256


def runs_fused(query: Tensor, value: Tensor, added: Sequence[Any], dropout: float) -> bool:
    """For these a CPU has only the math kernel, which builds every score.

    `added` holds the mask and the bias.
    """
    trains_bias = torch.is_grad_enabled() and any(
        isinstance(x, Tensor) and x.requires_grad for x in added
    )
    is_unusual = dropout > 0 or trains_bias or query.shape[3] != value.shape[3]
    return not (query.is_cpu and is_unusual)


def attend(
    query: Tensor,  # [batch, heads, queries, head size]
    key: Tensor,  # [batch, KV heads, keys, head size]
    value: Tensor,
    mask: Tensor | None,  # boolean or additive
    bias: Tensor | None,
    is_causal: bool,
    scale: float,
    dropout: float,
) -> Tensor:
    """The result is [batch, queries, heads, value size]."""
    batch, heads, queries, _ = query.shape
    if is_causal and bias is not None:
        mask, is_causal = query.new_ones(queries, key.shape[2], dtype=torch.bool).tril(), False
    elif is_causal and key.shape[2] > queries:  # the empty end of a static cache
        key, value = key[:, :, :queries], value[:, :, :queries]
    if bias is not None:
        mask = _with_bias(mask, bias.to(query.dtype))
    if mask is not None:
        mask = _usual_mask(mask, query.dtype)
    query, key, value = _dense_rows(query), _dense_rows(key), _dense_rows(value)
    group, is_grouped = heads // key.shape[1], False
    if group > 1 and mask is None and _takes_groups(key, value):
        is_grouped = True
    elif group > 1 and queries == 1 and not torch.compiler.is_compiling():
        query, mask = _heads_as_queries(query, group), _heads_as_queries(mask, group)
    elif group > 1:
        key, value = _repeated(key, group), _repeated(value, group)
    out = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=is_grouped
    )
    return out.reshape(batch, heads, queries, value.shape[3]).transpose(1, 2).contiguous()


def _with_bias(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    if mask.dtype == torch.bool:
        return bias.where(mask, torch.finfo(bias.dtype).min)
    return bias + mask


def _usual_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Under `no_grad` too, the CPU's fused kernel refuses a mask that requires a gradient."""
    mask = mask if torch.is_grad_enabled() else mask.detach()
    mask = _dense_rows(mask.to(dtype) if mask.is_floating_point() else mask)
    return mask[None] if mask.ndim == 3 else mask


def _dense_rows(x: Tensor) -> Tensor:
    """Every fused kernel needs a last stride of 1, even for a last size of 1."""
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def _takes_groups(key: Tensor, value: Tensor) -> bool:
    """On a GPU only the flash kernels take `enable_gqa`."""
    if not key.shape[3] == value.shape[3] <= _WIDEST_GROUPED_HEAD:
        return False
    return not key.is_cuda or (key.dtype != torch.float32 and _has_flash(key.device))


@torch.compiler.assume_constant_result
def _has_flash(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def _heads_as_queries(x: Any, group: int) -> Any:
    """For one query, so that the keys need not be repeated."""
    if x is None or x.ndim < 3 or x.shape[-3] == 1:
        return x
    return x.squeeze(-2).unflatten(-2, (-1, group))


def _repeated(x: Tensor, group: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)
