"""flash-attn's training functions, each a spelling of the varlen op."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.symints import is_known
from attnfuse.serving.checks import expect
from attnfuse.serving.ops import stock
from attnfuse.serving.ops.calls import Settings, Window, window
from attnfuse.serving.ops.flash import flash_attn_varlen_func


def flash_attn_func(
    q: Tensor,  # [batch, queries, heads, d]
    k: Tensor,  # [batch, keys, kv_heads, d]
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    """Attention for sequences of one length.

    Returns the output [batch, queries, heads, dv], and with `return_attn_probs` also the
    log-sum-exp [batch, heads, queries] and an empty tensor.
    """
    expect("q", q, [None] * 4)
    batch, queries, heads, size = q.shape
    expect("k", k, (batch, None, None, size))
    expect("v", v, (*k.shape[:3], None))
    if alibi_slopes is None and s_aux is None and not return_attn_probs:
        scores = softmax_scale, *window(window_size, causal), softcap, dropout_p
        out = stock.dense(
            q, k, v, Settings("varlen", q.dtype, *scores, deterministic=deterministic)
        )
        if out is not None:
            return out
    keys, steps = k.shape[1], torch.arange(batch + 1, device=q.device)
    q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
    starts = steps * queries
    lengths = starts, starts if is_known(queries == keys) else steps * keys, queries, keys
    rest = *lengths, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    found = flash_attn_varlen_func(q, k, v, *rest, deterministic, return_attn_probs, s_aux=s_aux)
    if not return_attn_probs:
        return found.unflatten(0, (batch, queries))
    out, lse, nothing = found
    lse = lse.view(heads, batch, queries).transpose(0, 1).contiguous()
    return out.unflatten(0, (batch, queries)), lse, nothing


def flash_attn_qkvpacked_func(
    qkv: Tensor,  # [batch, length, 3, heads, d]
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    expect("qkv", qkv, (None, None, 3, None, None))
    q, k, v = qkv.unbind(2)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *scores, deterministic, return_attn_probs, s_aux=s_aux)


def flash_attn_kvpacked_func(
    q: Tensor,  # [batch, queries, heads, d]
    kv: Tensor,  # [batch, keys, 2, kv_heads, d]
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    expect("kv", kv, (None, None, 2, None, None))
    k, v = kv.unbind(2)
    scores = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *scores, deterministic, return_attn_probs, s_aux=s_aux)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,  # [tokens, 3, heads, d]
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    expect("qkv", qkv, (None, 3, None, None))
    q, k, v = qkv.unbind(1)
    lengths = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    rest = *lengths, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(q, k, v, *rest, deterministic, return_attn_probs, s_aux=s_aux)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,  # [tokens, heads, d]
    kv: Tensor,  # [keys, 2, kv_heads, d]
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    s_aux: Tensor | None = None,
) -> Any:
    expect("kv", kv, (None, 2, None, None))
    k, v = kv.unbind(1)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    rest = *lengths, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(q, k, v, *rest, deterministic, return_attn_probs, s_aux=s_aux)
