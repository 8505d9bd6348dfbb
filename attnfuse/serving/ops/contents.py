"""Checking a batch's lengths and pages in PyTorch.

The attention kernels make the same checks, but only after a write has changed the cache, and
they cannot tell a length that is too long from the stray page that it leads to.
"""

import torch
from torch import Tensor

from attnfuse.serving.checks import require
from attnfuse.serving.ops.calls import Tensors, name_of
from attnfuse.serving.ops.shapes import Extents


def check_contents(tensors: Tensors, sizes: Extents, caller: str) -> None:
    def check(x: Tensor, most: int | Tensor, role: str, problem: str) -> None:
        require((x >= 0) & (x <= most), name_of(role, caller), problem)

    keys, masked = tensors["k"], " and attn_mask" if "attn_mask" in tensors else ""
    fits = f"to fit the cache, its table{masked} and any stated maximum"
    if (starts := tensors.get("cu_seqlens_q")) is not None:
        check(starts, sizes.tokens, "cu_seqlens_q", f"must lie between 0 and {sizes.tokens}")
        masks = masked + (" and tree_mask" if "tree_mask" in tensors else "")
        problem = f"must rise by 0 to {sizes.queries} at each step, to fit the queries{masks}"
        check(starts.diff(), sizes.queries, "cu_seqlens_q", problem)
    if keys.ndim == 3:
        check(tensors["cu_seqlens_k"], sizes.pool, "cu_seqlens_k", f"must not pass {sizes.pool}")
    if (lengths := tensors.get("seqused_k")) is None:
        lengths = tensors["cu_seqlens_k"].diff()
        check(lengths, sizes.keys, "cu_seqlens_k", f"must rise by 0 to {sizes.keys}, {fits}")
    else:
        check(lengths, sizes.keys, "seqused_k", f"must give lengths of 0 to {sizes.keys}, {fits}")
    if (pad := tensors.get("cache_leftpad")) is not None:
        check(pad, lengths, "cache_leftpad", "must lie within each sequence")
    if (rows := tensors.get("cache_batch_idx")) is not None:
        check(rows, sizes.rows - 1, "cache_batch_idx", f"must lie between 0 and {sizes.rows - 1}")
    if (table := tensors.get("block_table")) is not None:
        page = keys.shape[1 if keys.ndim == 4 else 3]
        table = (table[: sizes.batch] if rows is None else table[rows])[:, : -(-sizes.keys // page)]
        used = torch.arange(table.shape[1], device=table.device) * page < lengths[:, None]
        problem = f"holds a page that is out of range for size {sizes.pool}"
        check(table * used, max(sizes.pool - 1, 0), "block_table", problem)
