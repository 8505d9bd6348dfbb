"""vLLM's CPU attention kernel, on a cache in its own layout and with its schedule made already."""

from collections.abc import Callable

import torch
from torch import Tensor
from vllm import _custom_ops as ops
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

from benchmarks.paged import Batch


def attention(batch: Batch) -> Callable[[], Tensor]:
    (pages, page, kv_heads, size), (_, heads, _), q = batch.k.shape, batch.q.shape, batch.q
    caches = q.new_empty(pages, kv_heads, 2 * page, size).chunk(2, dim=2)
    isa, out = _get_attn_isa(q.dtype, page, size), torch.empty_like(q)
    tokens = [x.flatten(0, 1) for x in (batch.k, batch.v)]
    ops.cpu_attn_reshape_and_cache(*tokens, *caches, torch.arange(pages * page), isa)
    common = {"query_start_loc": batch.starts, "seq_lens": batch.filled, "causal": True}
    schedule = ops.cpu_attn_get_scheduler_metadata(
        *(len(batch.keys), heads, kv_heads, size),
        **common,
        dtype=q.dtype,
        sliding_window_size=-1,
        isa=isa,
        enable_kv_split=True,
    )
    plain = {"alibi_slopes": None, "sliding_window": -1, "softcap": 0.0, "s_aux": None}
    given = {"scale": size**-0.5, "block_table": batch.table, "scheduler_metadata": schedule}

    def run() -> Tensor:
        ops.cpu_attention_with_kv_cache(q, *caches, out, **common, **plain, **given)
        return out

    return run
