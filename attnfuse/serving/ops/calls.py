"""One description for every attention call of the serving API.

A call is a dict of tensors by role, and a `Settings`. Roles have flash-attn's argument names:

    q                      [tokens, heads, d]
    k, v                   [keys, kv_heads, d]                    packed, by cu_seqlens_k
                           [rows, length, kv_heads, d]            a row for each sequence
                           [pages, page_size, kv_heads, d]        with block_table
                           [pages, kv_heads, d / x, page_size, x] and v [..., d, page_size]
    cu_seqlens_q           [batch + 1]; without it, each sequence has max_seqlen_q queries
    cu_seqlens_k           [batch + 1]
    seqused_k              [batch]
    block_table            [batch, pages of a sequence]
    topk_indices           [batch, keys]: the slot of each key, in place of block_table
    cache_batch_idx        [batch]: each sequence's row of the cache or of block_table
    cache_leftpad          [batch]: where its keys start
    alibi_slopes           broadcasts to [batch, heads]
    q_, k_ and v_descale   broadcast to [batch, kv_heads]
    s_aux                  [heads]
    attn_mask              broadcasts to [batch, heads, queries, keys]; added, or True to keep
    mask_offset            [tokens, 2]: the first key that a token sees, and one past its last
    tree_mask              [batch, queries, queries]: True hides a new token from a query
    dynamic_causal         [batch]: whether each sequence is causal
    seed                   [], for dropout
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.serving.checks import invalid

Tensors = dict[str, Tensor]
Window = Sequence[int | None] | None
UNBOUNDED = 2**40  # a length that no sequence reaches


class Settings(NamedTuple):
    caller: str  # whose argument names errors use
    dtype: torch.dtype  # of the result
    scale: float | None = None
    left: int = -1
    right: int = -1
    softcap: float = 0.0
    dropout_p: float = 0.0
    alibi_sqrt: bool = False
    invariant: bool = False
    deterministic: bool = False
    kv_cache_dtype: str = "auto"  # how to read a uint8 cache
    # Block sparsity
    tp_rank: int = 0
    local_blocks: int = 0
    vert_stride: int = 0
    sparse_block: int = 64
    sliding_step: int = 0


SCHEMA = (
    "Tensor[] tensors, str roles, SymInt max_seqlen_q, SymInt max_seqlen_k, str caller, "
    "ScalarType dtype, float? scale, int left, int right, float softcap, float dropout_p, "
    "bool alibi_sqrt, bool invariant, bool deterministic, str kv_cache_dtype, int tp_rank, "
    "int local_blocks, int vert_stride, int sparse_block, int sliding_step"
)

_CACHES = {"k": "key_cache", "v": "value_cache", "block_table": "block_tables"}
_SCALES = {"q_descale": "q_scale", "k_descale": "k_scale", "v_descale": "v_scale"}
_FRESH = {"q": "query", "k": "key", "v": "value"}
_LAYER = {"cu_seqlens_q": "query_start_loc", "seqused_k": "seq_lens", "s_aux": "sinks", **_SCALES}
_NAMES = {
    "varlen": {},
    "kvcache": {"k": "k_cache", "v": "v_cache", "seqused_k": "cache_seqlens"},
    "paged": {"q": "query", "seqused_k": "seq_lens", **_CACHES, **_SCALES},
    "ipex": {"cu_seqlens_q": "seqlen_q", "cu_seqlens_k": "seqlen_k", **_FRESH},
    "append": {"q": "qkv", "seqused_k": "cache_seqlens", **_CACHES},
    "layer": {"q": "query", "k": "kv_cache_keys", "v": "kv_cache_values", **_LAYER},
    "encoder": {"cu_seqlens_k": "key_start_loc", **_FRESH, **_LAYER},
}


def name_of(role: str, caller: str) -> str:
    """The argument that the user passed this tensor as."""
    return _NAMES[caller].get(role, role)


def given(**tensors: Tensor | None) -> Tensors:
    return {role: tensor for role, tensor in tensors.items() if tensor is not None}


def longest(stated: int | Tensor | None, otherwise: int) -> int:
    """A stated maximum length only saves work, so a graph does without one that is a tensor."""
    if isinstance(stated, Tensor):
        return otherwise if torch.compiler.is_compiling() else int(stated)
    return otherwise if stated is None else stated


def window(window_size: Window, causal: bool) -> tuple[int, int]:
    """How far a query sees to its left and right. Causal is a right side of zero."""
    if isinstance(window_size, int):
        raise invalid("window_size", f"must be two sizes, left and right, not {window_size}")
    sides = [-1 if n is None else n for n in ((-1, -1) if window_size is None else window_size)]
    if len(sides) != 2 or sides[0] < -1 or sides[1] < -1:
        raise invalid("window_size", f"must be two sizes of -1 or more, not {window_size}")
    return sides[0], 0 if causal else sides[1]


def dropout_seed(
    name: str, rate: float, device: torch.device, generator: torch.Generator | None = None
) -> Tensor | None:
    if not 0 <= rate < 1:
        raise invalid(name, f"must be at least 0 and below 1, not {rate}")
    if rate == 0:
        return None
    if generator is None:
        return torch.randint(2**62, (), device=device)
    return torch.randint(2**62, (), device=generator.device, generator=generator).to(device)
