"""Checking a batch's lengths and pages ahead of a write, and finding each token's slot.

The attention kernels make the same checks, but only after the cache has changed.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse.ops import define
from attnfuse.serving import ragged
from attnfuse.serving.calls import SCHEMA, Settings, Tensors, name_of
from attnfuse.serving.checks import require
from attnfuse.serving.shapes import Sizes


def check_contents(tensors: Tensors, sizes: Sizes, caller: str) -> None:
    """For a call that reads a cache."""

    def check(holds: Tensor, role: str, problem: str) -> None:
        require(holds, name_of(role, caller), problem)

    def inside(x: Tensor, most: int) -> Tensor:
        return (x >= 0) & (x <= most)

    masked = " and attn_mask" if "attn_mask" in tensors else ""
    if (starts := tensors.get("cu_seqlens_q")) is not None:
        check(inside(starts, sizes.tokens), "cu_seqlens_q", f"must lie in 0 to {sizes.tokens}")
        problem = f"must rise by 0 to {sizes.queries} a sequence, to fit the queries{masked}"
        check(inside(starts.diff(), sizes.queries), "cu_seqlens_q", problem)
    lengths = tensors["seqused_k"]
    problem = f"must give lengths of 0 to {sizes.keys}, to fit the cache or its table{masked}"
    check(inside(lengths, sizes.keys), "seqused_k", problem)
    if (pad := tensors.get("cache_leftpad")) is not None:
        check((pad >= 0) & (pad <= lengths), "cache_leftpad", "must lie within each sequence")
    if (rows := tensors.get("cache_batch_idx")) is not None:
        check(inside(rows, sizes.rows - 1), "cache_batch_idx", f"must be below {sizes.rows}")
    if (table := tensors.get("block_table")) is not None:
        page = tensors["k"].shape[1]
        table = (table[: sizes.batch] if rows is None else table[rows])[:, : -(-sizes.keys // page)]
        unused = torch.arange(table.shape[1], device=table.device) * page >= lengths[:, None]
        problem = f"holds a page that is out of range for size {sizes.pool}"
        check(unused | inside(table, sizes.pool - 1), "block_table", problem)


def locate(starts: Tensor, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's sequence, its index in that sequence, and whether it belongs to one at all."""
    token = torch.arange(tokens, device=starts.device)
    sequence = torch.searchsorted(starts.contiguous(), token, right=True) - 1
    owner = sequence.clamp(0, len(starts) - 2)
    return owner, token - starts[owner], owner == sequence


def slots_of(table: Tensor, row: Tensor, position: Tensor, page_size: int) -> Tensor:
    return table[row, position // page_size].long() * page_size + position % page_size


def _append_slots(
    before: Tensor, count: int, rotary_rows: int, *call: Any
) -> tuple[Tensor, Tensor]:
    tensors, max_q, max_k, settings = ragged.unpack(*call)
    sizes = ragged.prepare(tensors, max_q, max_k, settings)[1]
    require(before >= 0, "cache_seqlens", "cannot be negative")
    check_contents(tensors, sizes, settings.caller)
    if sizes.batch == 0 or sizes.capacity == 0:
        nothing = _fake_slots(before, count, rotary_rows, *call)
        return nothing[0].fill_(-1), nothing[1].zero_()
    live = None
    if "cu_seqlens_q" in tensors:
        row, index, live = locate(tensors["cu_seqlens_q"], sizes.tokens)
        position = torch.where(live, before[row] + index, 0)
    else:
        row = torch.arange(sizes.batch, device=before.device)[:, None]
        position = before[:, None] + torch.arange(count, device=before.device)
    if rotary_rows >= 0:
        table = "cos_sin_cache" if settings.caller == "append" else "rotary_cos"
        require(position < rotary_rows, table, "has too few rows for cache_seqlens")
    if "cache_batch_idx" in tensors:
        row = tensors["cache_batch_idx"][row].long()
    if "block_table" in tensors:
        slots = slots_of(tensors["block_table"], row, position, tensors["k"].shape[1])
    else:
        slots = row * sizes.capacity + position
    return (slots if live is None else torch.where(live, slots, -1)).flatten(), position.flatten()


def _fake_slots(before: Tensor, count: int, rotary_rows: int, *call: Any) -> tuple[Tensor, Tensor]:
    tensors = ragged.unpack(*call)[0]
    tokens = tensors["q"].shape[0] if "cu_seqlens_q" in tensors else before.shape[0] * count
    return before.new_empty(tokens, dtype=torch.int64), before.new_empty(tokens, dtype=torch.int64)


_append_slots_op = define(
    f"append_slots(Tensor before, SymInt count, SymInt rotary_rows, {SCHEMA}) -> (Tensor, Tensor)",
    _append_slots,
    _fake_slots,
)


def append_slots(
    before: Tensor,  # each sequence's length
    count: int,  # its new tokens, unless the call has cu_seqlens_q
    rotary_rows: int,  # a bound on the positions, or -1
    tensors: Tensors,
    max_q: int,
    max_k: int,
    settings: Settings,
) -> tuple[Tensor, Tensor]:
    """The slot and position of each new token, once the attention that follows is known to work."""
    detached = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors.values()]
    return _append_slots_op(
        before, count, rotary_rows, detached, " ".join(tensors), max_q, max_k, *settings
    )
