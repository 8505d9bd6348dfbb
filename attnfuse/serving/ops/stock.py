"""The flash-attn calls that PyTorch has a fused kernel for. They follow the choice of a kernel.

Each function returns None to leave the call to attnfuse's kernels, which also report bad arguments.
"""

import math
import operator
from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from attnfuse.compat.faults.lost_nan import with_nan
from attnfuse.compat.symints import is_known
from attnfuse.ir.limits import LIMITS
from attnfuse.ir.work import kind_of_work
from attnfuse.runtime import choices, lowerings
from attnfuse.serving.checks import FLOATS, INDICES, refuse_tangents, require
from attnfuse.serving.invariance import is_batch_invariant
from attnfuse.serving.ops.calls import UNBOUNDED, Settings, Tensors

_VARLEN_ROLES = ["q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"]
_HAS_VARLEN = torch.__version__ >= "2.13"  # with windows and grouped heads


def dense(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Tensor | None:
    """By SDPA. The tensors and the result are [batch, length, heads, size]."""
    queries, keys, is_causal = q.shape[1], k.shape[1], settings.right == 0
    if not 0 <= settings.dropout_p < 1 or not _is_pytorchs(q, k, v, queries, keys, settings):
        return None
    # SDPA aligns a causal mask with the first key, and flash-attn with the last.
    is_causal = is_causal and not is_known(queries == 1)
    needs_mask = settings.left >= 0 or settings.right > 0
    needs_mask = needs_mask or (is_causal and not is_known(queries == keys))
    if needs_mask and (_has_kernels(q.device) or queries > keys):
        return None
    mask = _band(queries, keys, settings, q.device) if needs_mask else None
    rest = mask, settings.dropout_p, is_causal and not needs_mask
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    group = operator.index(q.shape[1] // k.shape[1])
    if group > 1 and _is_fused(q, k, v, *rest, True):
        is_grouped = True
    elif _is_fused(q[:, ::group], k, v, *rest, False):
        k, v, is_grouped = _repeated(k, group), _repeated(v, group), False
    else:
        return None
    is_cast = torch.amp.is_autocast_available(q.device.type)
    with torch.autocast(q.device.type, enabled=False) if is_cast else nullcontext():
        out = F.scaled_dot_product_attention(
            q, k, v, *rest, scale=settings.scale, enable_gqa=is_grouped
        )
    if q.is_cpu:
        is_banded = is_causal or settings.right > 0
        out = with_nan(out, q, k, keys - queries + settings.right if is_banded else None)
    return out.transpose(1, 2).contiguous()


def packed(tensors: Tensors, max_q: int, max_k: int, settings: Settings) -> Tensor | None:
    """By `torch.nn.attention.varlen`, which has a kernel for CUDA alone."""
    if not (_HAS_VARLEN and tensors["q"].is_cuda and list(tensors) == _VARLEN_ROLES):
        return None
    q, k, v, query_starts, key_starts = tensors.values()
    if not _is_packed(q, k, v, query_starts, key_starts) or settings.dtype != q.dtype:
        return None
    # With no stated maximum, flash attention would start a program for every possible tile.
    if max_q <= 0 or max_k <= 0 or is_known(max_k == UNBOUNDED):
        return None
    # It drops a right side that is as long as the keys, even where there are more queries.
    window = min(settings.left, 2**30), min(settings.right, 2**30)
    if not (window[1] == 0 or window == (-1, -1) or query_starts is key_starts):
        return None
    if not _is_pytorchs(q, k, v, max_q, max_k, settings):
        return None
    is_grouped = operator.index(q.shape[1] // k.shape[1]) > 1
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))  # as SDPA's check wants them
    fits = cuda.can_use_flash_attention(cuda.SDPAParams(q, k, v, None, 0.0, False, is_grouped))
    if not fits or q.shape[3] % 8:
        return None
    return _by_varlen(tensors, max_q, max_k, window, settings.scale)


def _is_pytorchs(
    q: Tensor, k: Tensor, v: Tensor, queries: int, keys: int, settings: Settings
) -> bool:
    is_valid = q.dtype in FLOATS and q.dtype == k.dtype == v.dtype
    is_valid = is_valid and q.device == k.device == v.device
    if not is_valid or settings.softcap > 0 or settings.invariant:
        return False
    if settings.scale is not None and not 0 < settings.scale < math.inf:  # it scales its mask too
        return False
    trains = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    work = kind_of_work(
        trains=trains,
        queries=queries,
        keys=keys,
        value_size=operator.index(v.shape[-1]),
        masks_rows=settings.left >= 0 or settings.right >= 0,
    )
    # Only a call that PyTorch would take reads the mode, since compiled code then guards on it.
    if _prefers_ours(q.device, q.dtype, work) or is_batch_invariant():
        return False
    if trains and settings.deterministic and not q.is_cpu:  # its backward sums with atomics
        return False
    if 0 in (q.numel(), k.numel(), v.numel()) or q.shape[-2] % k.shape[-2]:
        return False
    refuse_tangents(q=q, k=k, v=v)
    return max(q.shape[-1], v.shape[-1]) <= LIMITS["head size"]


@torch.compiler.assume_constant_result
def _prefers_ours(device: torch.device, dtype: torch.dtype, work: Any) -> bool:
    if lowerings.forced():
        return True
    is_ours = choices.choose(choices.preference(), device, dtype, work).is_ours
    return is_ours and lowerings.why_no_kernels(device) is None


@torch.compiler.assume_constant_result
def _has_kernels(device: torch.device) -> bool:
    return lowerings.why_no_kernels(device) is None


def _is_fused(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> bool:
    """Whether SDPA stays off its math kernel, which builds every score. `rest` is the mask, the
    rate of dropout, `is_causal` and `enable_gqa`."""
    if q.is_cuda:
        call = cuda.SDPAParams(q, k, v, *rest)
        return cuda.can_use_flash_attention(call) or cuda.can_use_efficient_attention(call)
    is_dense = q.stride(3) == 1 and k.stride(3) == 1 and v.stride(3) == 1
    return is_dense and q.shape[3] == v.shape[3] and rest[1] == 0


def _band(queries: int, keys: int, settings: Settings, device: torch.device) -> Tensor:
    visible = torch.ones(queries, keys, dtype=torch.bool, device=device)
    if settings.right >= 0:
        visible = visible.tril(keys - queries + min(settings.right, UNBOUNDED))
    if settings.left >= 0:
        visible = visible.triu(keys - queries - min(settings.left, UNBOUNDED))
    return visible


def _repeated(x: Tensor, group: int) -> Tensor:
    return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def _is_packed(q: Tensor, k: Tensor, v: Tensor, *starts: Tensor) -> bool:
    if k.ndim != 3 or k.shape != v.shape or k.shape[2] != q.shape[2]:
        return False
    are_lists = all(x.ndim == 1 and x.dtype in INDICES and x.device == q.device for x in starts)
    return are_lists and starts[0].shape == starts[1].shape and starts[0].shape[0] > 1


def _by_varlen(
    tensors: Tensors, max_q: int, max_k: int, window: tuple[int, int], scale: float | None
) -> Tensor:
    """Flash attention trusts the lengths, and leaves tokens outside every sequence unwritten."""
    from torch.nn.attention.varlen import varlen_attn  # it imports the compiler, which is slow

    q, k, v, query_starts, key_starts = tensors.values()
    max_q, max_k = torch.sym_min(max_q, q.shape[0]), torch.sym_min(max_k, k.shape[0])
    query_starts = _checked("cu_seqlens_q", query_starts, q.shape[0], max_q)
    key_starts = _checked("cu_seqlens_k", key_starts, k.shape[0], max_k)
    unused_queries = _unused(query_starts, q.shape[0])
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        unused_keys = _unused(key_starts, k.shape[0])
        q = _ClearedGradient.apply(q, unused_queries)
        k, v = _ClearedGradient.apply(k, unused_keys), _ClearedGradient.apply(v, unused_keys)
    # A maximum of one query would select a kernel that needs exactly one in every sequence.
    lengths = query_starts, key_starts, torch.sym_max(max_q, 2), max_k
    out: Any = varlen_attn(q, k, v, *lengths, scale=scale, window_size=window, enable_gqa=True)
    return out.masked_fill(unused_queries, 0.0)


def _checked(name: str, starts: Tensor, total: int, longest: int) -> Tensor:
    lengths = starts.diff()
    fits = (lengths >= 0) & (lengths <= longest) & (starts[:-1] >= 0) & (starts[1:] <= total)
    require(fits, name, "must rise by at most the stated maximum, and stay within the tokens")
    return starts.to(torch.int32).contiguous()


def _unused(starts: Tensor, total: int) -> Tensor:
    token = torch.arange(total, device=starts.device).view(-1, 1, 1)
    return (token < starts[0]) | (token >= starts[-1])


class _ClearedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, unused: Tensor) -> Tensor:
        ctx.save_for_backward(unused)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.masked_fill(ctx.saved_tensors[0], 0.0), None
