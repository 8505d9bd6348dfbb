"""flash-attn's two serving ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.serving.checks import FLOATS, INDICES, expect, invalid
from attnfuse.serving.fp8 import E4M3, FP8, check_output_scale, quantize
from attnfuse.serving.ops import caches, stock
from attnfuse.serving.ops.batches import append_slots
from attnfuse.serving.ops.calls import (
    UNBOUNDED,
    Settings,
    Window,
    dropout_seed,
    given,
    longest,
    window,
)
from attnfuse.serving.ops.companions import rotate
from attnfuse.serving.ops.decoding import append_and_attend
from attnfuse.serving.ops.ragged import attend, attend_with_lse


def flash_attn_varlen_func(
    q: Tensor,  # [tokens, heads, d]
    k: Tensor,  # [keys, kv_heads, d], or with block_table [pages, page_size, kv_heads, d]
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    max_seqlen_k: int | Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    out: Tensor | None = None,
    seqused_k: Tensor | None = None,
    return_softmax_lse: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    s_aux: Tensor | None = None,
    num_splits: int = 0,
    scheduler_metadata: Tensor | None = None,
    fa_version: int | None = None,
    tree_mask: Tensor | None = None,  # [batch, queries, queries]; true hides a new token
    dynamic_causal: Tensor | None = None,  # [batch]; takes the place of `causal`
    output_scale: Tensor | None = None,
    # vLLM passes these at every call. Only their defaults are taken.
    q_v: Tensor | None = None,
    mask_mod: Any = None,
    block_sparse_tensors: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    aux_tensor_leading_dims: Sequence[int] | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:
    """Attention for a packed batch of sequences, whose queries are the last of their keys.

    Returns the output [tokens, heads, dv], with `return_softmax_lse` also the log-sum-exp
    [heads, tokens], and with `return_attn_probs` both and an empty tensor.
    """
    expect("q", q, (None, None, None))
    if cu_seqlens_q is None:
        raise invalid("cu_seqlens_q", "is needed")
    if cu_seqlens_k is None and seqused_k is None:
        raise invalid("cu_seqlens_k", "or seqused_k is needed")
    if return_attn_probs and dropout_p > 0:
        raise invalid("return_attn_probs", "cannot return dropout's mask, which is never built")
    if fa_version not in (None, 2, 3, 4):
        raise invalid("fa_version", f"must be 2, 3 or 4, not {fa_version}")
    for name, is_asked_for, feature in (
        ("q_v", q_v is not None, "a second query, for the values"),
        ("mask_mod", mask_mod is not None, "a mask written in CuTe"),
        ("block_sparse_tensors", block_sparse_tensors is not None, "a mask written in CuTe"),
        ("aux_tensors", bool(aux_tensors), "a mask written in CuTe"),
        ("aux_tensor_leading_dims", bool(aux_tensor_leading_dims), "a mask written in CuTe"),
        ("cp_world_size", cp_world_size != 1, "context parallelism"),
        ("cp_rank", cp_rank != 0, "context parallelism"),
        ("cp_tot_seqused_k", cp_tot_seqused_k is not None, "context parallelism"),
    ):
        if is_asked_for:
            raise invalid(name, f"asks for {feature}, which is not supported")
    dtype = q.dtype if q.dtype not in FP8 else torch.bfloat16 if out is None else out.dtype
    if output_scale is not None:
        check_output_scale(output_scale, q.device)
        dtype = torch.float32  # so that it is rounded once
    if out is not None:
        allowed = (dtype,) if output_scale is None else FP8
        expect("out", out, (*q.shape[:2], v.shape[-1]), allowed, q.device)
    tensors = given(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_k=seqused_k,
        block_table=block_table,
        alibi_slopes=alibi_slopes,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        s_aux=s_aux,
        tree_mask=tree_mask,
        dynamic_causal=dynamic_causal,
        seed=dropout_seed("dropout_p", dropout_p, q.device),
    )
    left, right = window(window_size, causal and dynamic_causal is None)
    scores = softmax_scale, left, right, softcap, dropout_p
    settings = Settings(
        "varlen", dtype, *scores, invariant=_whole(num_splits), deterministic=deterministic
    )
    call = tensors, longest(max_seqlen_q, q.shape[0]), longest(max_seqlen_k, UNBOUNDED), settings
    if not (return_softmax_lse or return_attn_probs):
        result = stock.packed(*call)
        return _delivered(attend(*call) if result is None else result, out, output_scale)
    result, lse = attend_with_lse(*call)
    result = _delivered(result, out, output_scale)
    return (result, lse, q.new_empty(0)) if return_attn_probs else (result, lse)


def flash_attn_with_kvcache(
    q: Tensor,  # [batch, queries, heads, d]
    k_cache: Tensor,  # [rows, length, kv_heads, d], or with block_table [pages, page_size, ...]
    v_cache: Tensor,
    k: Tensor | None = None,  # [batch, new tokens, kv_heads, d]
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,  # [positions, rotary_dim / 2]
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,  # before the append
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Append k and v to the caches in place, then attend.

    A row with -1 in `cache_seqlens` and in `block_table` is padding: it gives zeros, and nothing
    is written for it.

    Returns the output [batch, queries, heads, dv], and on request the log-sum-exp
    [batch, heads, queries].
    """
    expect("q", q, [None] * 4, FLOATS)
    expect("k_cache", k_cache, [None] * 4)
    batch, queries, heads, _ = q.shape
    if queries == 0:
        raise invalid("q", "must hold at least one query for each sequence")
    count = _new_tokens(q, k, v)
    if k is not None and cache_seqlens is None:
        raise invalid("cache_seqlens", "must say where to append k and v")
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    expect("cache_seqlens", cache_seqlens, (batch,), INDICES, q.device)
    is_plain = rotary_cos is None and rotary_sin is None and cache_leftpad is None
    if count and is_plain and not return_softmax_lse:
        where = cache_seqlens, block_table, cache_batch_idx
        scores = softmax_scale, *window(window_size, causal), softcap, _whole(num_splits)
        out = append_and_attend((k, v, k_cache, v_cache, q, *where, alibi_slopes, s_aux), scores)
        if out is not None:
            return out
    lengths = cache_seqlens if k is None else cache_seqlens + count
    if block_table is not None and count != 1:  # one new token makes a padded row's length 0
        lengths = lengths.masked_fill(cache_seqlens == -1, 0)
    tensors = given(
        q=q.flatten(0, 1),
        k=k_cache,
        v=v_cache,
        seqused_k=lengths,
        block_table=block_table,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        alibi_slopes=alibi_slopes,
        s_aux=s_aux,
    )
    left, right = window(window_size, causal)
    settings = Settings(
        "kvcache", q.dtype, softmax_scale, left, right, softcap, invariant=_whole(num_splits)
    )
    call = tensors, queries, UNBOUNDED, settings
    # Queries advance from position to position only under a mask, as they do upstream.
    steps, rotary_rows = queries if left >= 0 or right >= 0 else 1, -1
    if rotary_cos is not None or rotary_sin is not None:
        rotary_rows = _rotary_rows(q, count, rotary_cos, rotary_sin)
        rotary_rows = max(rotary_rows - max(steps - count, 0), 0)
    if k is not None and v is not None:
        slots, positions = append_slots(cache_seqlens, count, rotary_rows, *call)
        k, v = k.flatten(0, 1), v.flatten(0, 1)
        if rotary_cos is not None and rotary_sin is not None:
            k = rotate(k, rotary_cos[positions], rotary_sin[positions], not rotary_interleaved)
            at = positions.view(batch, count)[:, :1] + torch.arange(steps, device=q.device)
            turned = rotate(q, rotary_cos[at], rotary_sin[at], not rotary_interleaved)
            tensors["q"] = turned.flatten(0, 1)
        caches.append([k_cache, v_cache], [k, v], slots, "k_cache,k,scale v_cache,v,scale")
    if not return_softmax_lse:
        return attend(*call).unflatten(0, (batch, queries))
    out, lse = attend_with_lse(*call)
    lse = lse.view(heads, batch, queries).transpose(0, 1).contiguous()
    return out.unflatten(0, (batch, queries)), lse


def get_scheduler_metadata(*args: Any, **kwargs: Any) -> None:
    """The kernels share out their own work, so there is nothing to plan ahead."""


def _delivered(result: Tensor, out: Tensor | None, scale: Tensor | None) -> Tensor:
    if scale is not None:
        result = quantize(result, scale.reshape(()), E4M3 if out is None else out.dtype)
    return result if out is None else out.copy_(result)


def _whole(num_splits: int) -> bool:
    """One split is how vLLM asks for batch invariance. Any other number is a hint about speed."""
    if num_splits < 0:
        raise invalid("num_splits", f"cannot be negative, but is {num_splits}")
    return bool(num_splits == 1)


def _new_tokens(q: Tensor, k: Tensor | None, v: Tensor | None) -> int:
    if k is None and v is None:
        return 0
    if k is None or v is None:
        raise invalid("k", "and v must be given together")
    expect("k", k, (q.shape[0], None, None, q.shape[3]), (q.dtype,), q.device)
    expect("v", v, (*k.shape[:3], None), (q.dtype,), q.device)
    return k.shape[1]


def _rotary_rows(q: Tensor, count: int, cos: Tensor | None, sin: Tensor | None) -> int:
    if cos is None or sin is None or count == 0:
        raise invalid("rotary_cos", "and rotary_sin must be given together, and with k and v")
    expect("rotary_cos", cos, (None, None), FLOATS, q.device)
    expect("rotary_sin", sin, cos.shape, FLOATS, q.device)
    if 2 * cos.shape[1] > q.shape[3]:
        raise invalid("rotary_cos", f"is too wide for a head size of {q.shape[3]}")
    return cos.shape[0]
