"""FastDeploy's step: from packed QKV to attention's output."""

from torch import Tensor

from attnfuse.serving.checks import FLOATS, INDICES, expect, invalid
from attnfuse.serving.ops import caches
from attnfuse.serving.ops.batches import append_slots
from attnfuse.serving.ops.calls import UNBOUNDED, Settings, given
from attnfuse.serving.ops.companions import check_cos_sin_cache, normalized, rotate
from attnfuse.serving.ops.ragged import attend


def append_attention(
    qkv: Tensor,  # [tokens, heads + 2 * kv_heads, d], or with the last two flattened
    key_cache: Tensor,  # [pages, page_size, kv_heads, d]
    value_cache: Tensor,
    cu_seqlens_q: Tensor,
    cache_seqlens: Tensor,  # before the append
    block_tables: Tensor,
    *,
    softmax_scale: float | None = None,
    causal: bool = True,
    cos_sin_cache: Tensor | None = None,
    is_neox: bool = True,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    rms_norm_eps: float = 1e-6,
    attn_mask: Tensor | None = None,  # [queries, keys], [batch, ...] or [batch, heads, ...]
    mask_offset: Tensor | None = None,  # [tokens, 2] or flat; takes the place of `causal`
    tree_mask: Tensor | None = None,  # [batch, queries, queries]; true hides a new token
) -> Tensor:
    """Normalise and rotate q and k, append k and v to the caches, and attend.

    The output is [tokens, heads, d], flattened if `qkv` is. `qkv` is left as it was.
    """
    expect("key_cache", key_cache, [None] * 4)
    expect("value_cache", value_cache, key_cache.shape)
    expect("cache_seqlens", cache_seqlens, (None,), INDICES, qkv.device)
    expect("cu_seqlens_q", cu_seqlens_q, (cache_seqlens.shape[0] + 1,), INDICES, qkv.device)
    q, k, v = _split(qkv, *key_cache.shape[2:])
    q = _normed(q, "q_norm_weight", q_norm_weight, rms_norm_eps)
    k = _normed(k, "k_norm_weight", k_norm_weight, rms_norm_eps)
    if attn_mask is not None and attn_mask.ndim not in (2, 3, 4):
        raise invalid("attn_mask", f"must have 2, 3 or 4 dimensions, not {attn_mask.ndim}")
    if mask_offset is not None and mask_offset.ndim == 1:
        expect("mask_offset", mask_offset, (2 * q.shape[0],))
        mask_offset = mask_offset.reshape(q.shape[0], 2)
    if cos_sin_cache is not None:
        check_cos_sin_cache(cos_sin_cache, q.shape[2], q.device)
    tensors = given(
        q=q.to(qkv.dtype),
        k=key_cache,
        v=value_cache,
        cu_seqlens_q=cu_seqlens_q,
        seqused_k=cache_seqlens + (cu_seqlens_q[1:] - cu_seqlens_q[:-1]),
        block_table=block_tables,
        attn_mask=attn_mask[:, None]
        if attn_mask is not None and attn_mask.ndim == 3
        else attn_mask,
        mask_offset=mask_offset,
        tree_mask=tree_mask,
    )
    right = 0 if causal and mask_offset is None else -1
    call = tensors, q.shape[0], UNBOUNDED, Settings("append", qkv.dtype, softmax_scale, right=right)
    rotary_rows = -1 if cos_sin_cache is None else cos_sin_cache.shape[0]
    slots, positions = append_slots(cache_seqlens, 0, rotary_rows, *call)
    if cos_sin_cache is not None:
        cos, sin = cos_sin_cache[positions].chunk(2, -1)
        tensors["q"], k = rotate(q, cos, sin, is_neox).to(qkv.dtype), rotate(k, cos, sin, is_neox)
    names = "key_cache,qkv,scale value_cache,qkv,scale"
    caches.append([key_cache, value_cache], [k.to(qkv.dtype), v], slots, names)
    return attend(*call).flatten(1) if qkv.ndim == 2 else attend(*call)


def _split(qkv: Tensor, kv_heads: int, size: int) -> tuple[Tensor, Tensor, Tensor]:
    if qkv.ndim == 2 and qkv.shape[1] % size == 0:
        qkv = qkv.unflatten(1, (qkv.shape[1] // size, size))
    expect("qkv", qkv, (None, None, size), FLOATS)
    heads = qkv.shape[1] - 2 * kv_heads
    if heads <= 0:
        raise invalid("qkv", f"has no query heads beside {kv_heads} of keys and of values")
    return qkv[:, :heads], qkv[:, heads : heads + kv_heads], qkv[:, heads + kv_heads :]


def _normed(x: Tensor, name: str, weight: Tensor | None, epsilon: float) -> Tensor:
    """Stays in fp32, so that the rotation after it rounds once."""
    if weight is None:
        return x
    expect(name, weight, x.shape[-1:], FLOATS, x.device)
    return normalized(x, epsilon) * weight
