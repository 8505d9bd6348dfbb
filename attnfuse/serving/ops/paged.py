"""vLLM's decode ops, and IPEX's spelling of varlen attention. All of them fill `out`."""

import torch
from torch import Tensor

from attnfuse.serving import fp8
from attnfuse.serving.checks import FLOATS, expect, invalid
from attnfuse.serving.ops.calls import UNBOUNDED, Settings, dropout_seed, given, longest, window
from attnfuse.serving.ops.ragged import attend


def paged_attention_v1(
    out: Tensor,
    query: Tensor,  # [sequences, heads, d]
    key_cache: Tensor,  # [pages, kv_heads, d / x, page_size, x]
    value_cache: Tensor,  # [pages, kv_heads, d, page_size]
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int | Tensor,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """One query for each sequence, over the caches that `reshape_and_cache` writes."""
    expect("query", query, [None] * 3, FLOATS)
    expect("key_cache", key_cache, [None] * 5)
    expect("value_cache", value_cache, [None] * 4)
    expect("out", out, (*query.shape[:2], value_cache.shape[2]), (query.dtype,), query.device)
    if num_kv_heads != key_cache.shape[1]:
        raise invalid("num_kv_heads", f"is {num_kv_heads}, but key_cache has {key_cache.shape[1]}")
    if block_size != key_cache.shape[3]:
        raise invalid("block_size", f"is {block_size}, but key_cache has {key_cache.shape[3]}")
    fp8.check_cache("key_cache", key_cache, kv_cache_dtype, query.dtype)
    fp8.check_cache("value_cache", value_cache, kv_cache_dtype, query.dtype)
    quantised = fp8.stored_dtype(kv_cache_dtype) is not None
    tensors = given(
        q=query,
        k=key_cache,
        v=value_cache,
        seqused_k=seq_lens,
        block_table=block_tables,
        alibi_slopes=alibi_slopes,
        k_descale=fp8.as_scale(k_scale, query.device) if quantised else None,
        v_descale=fp8.as_scale(v_scale, query.device) if quantised else None,
    )
    settings = Settings(
        "paged",
        query.dtype,
        scale,
        kv_cache_dtype=kv_cache_dtype,
        tp_rank=tp_rank,
        local_blocks=blocksparse_local_blocks,
        vert_stride=blocksparse_vert_stride,
        sparse_block=blocksparse_block_size,
        sliding_step=blocksparse_head_sliding_step,
    )
    out.copy_(attend(tensors, 1, longest(max_seq_len, UNBOUNDED), settings))


def paged_attention_v2(
    out: Tensor,
    exp_sum: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    num_kv_heads: int,
    scale: float,
    block_tables: Tensor,
    seq_lens: Tensor,
    block_size: int,
    max_seq_len: int | Tensor,
    alibi_slopes: Tensor | None = None,
    kv_cache_dtype: str = "auto",
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    tp_rank: int = 0,
    blocksparse_local_blocks: int = 0,
    blocksparse_vert_stride: int = 0,
    blocksparse_block_size: int = 64,
    blocksparse_head_sliding_step: int = 0,
) -> None:
    """`paged_attention_v1`. The kernels split keys on their own, so the scratch is not touched."""
    paged_attention_v1(
        out,
        query,
        key_cache,
        value_cache,
        num_kv_heads,
        scale,
        block_tables,
        seq_lens,
        block_size,
        max_seq_len,
        alibi_slopes,
        kv_cache_dtype,
        k_scale,
        v_scale,
        tp_rank,
        blocksparse_local_blocks,
        blocksparse_vert_stride,
        blocksparse_block_size,
        blocksparse_head_sliding_step,
    )


def varlen_attention(
    query: Tensor,  # [tokens, heads, d]
    key: Tensor,  # [keys, kv_heads, d]
    value: Tensor,
    out: Tensor,
    seqlen_q: Tensor,  # cumulative
    seqlen_k: Tensor,
    alibi_slopes: Tensor | None,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    pdropout: float = 0.0,
    softmax_scale: float | None = None,
    zero_tensors: bool = False,
    is_causal: bool = False,
    return_softmax: bool = False,
    gen_: torch.Generator | None = None,
    window_size_left: int = -1,
    window_size_right: int = -1,
    logits_soft_cap: float | None = 0.0,
) -> None:
    """Rows of `out` that belong to no sequence become zero, whatever `zero_tensors` says."""
    if return_softmax:
        raise invalid("return_softmax", "is not supported: the probabilities are never built")
    expect("query", query, [None] * 3, FLOATS)
    expect("out", out, (*query.shape[:2], value.shape[-1]), (query.dtype,), query.device)
    tensors = given(
        q=query,
        k=key,
        v=value,
        cu_seqlens_q=seqlen_q,
        cu_seqlens_k=seqlen_k,
        alibi_slopes=alibi_slopes,
        seed=dropout_seed("pdropout", pdropout, query.device, gen_),
    )
    left, right = window((window_size_left, window_size_right), is_causal)
    cap = 0.0 if logits_soft_cap is None else logits_soft_cap
    settings = Settings("ipex", query.dtype, softmax_scale, left, right, cap, pdropout)
    maxima = longest(max_seqlen_q, query.shape[0]), longest(max_seqlen_k, UNBOUNDED)
    out.copy_(attend(tensors, *maxima, settings))
