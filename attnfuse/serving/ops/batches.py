"""Finding the sequence, position and slot of each token in a batch."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.runtime.library import define
from attnfuse.serving.checks import refuse_tangents, require
from attnfuse.serving.ops import ragged
from attnfuse.serving.ops.calls import SCHEMA, Settings, Tensors
from attnfuse.serving.ops.contents import check_contents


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
    sizes = ragged.program_for(tensors, max_q, max_k, settings)[1]
    may_pad = settings.caller == "kvcache" and "block_table" in tensors and sizes.capacity > 0
    require(before >= (-1 if may_pad else 0), "cache_seqlens", "cannot be negative")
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
        if may_pad:
            live = before[:, None] >= 0
            position = position * live
    if rotary_rows >= 0:
        table = "cos_sin_cache" if settings.caller == "append" else "rotary_cos"
        require(position < rotary_rows, table, "has too few rows for cache_seqlens")
    if "cache_batch_idx" in tensors:
        row = tensors["cache_batch_idx"][row].long()
    if "block_table" in tensors:
        slots = slots_of(tensors["block_table"], row, position, tensors["k"].shape[1])
        if may_pad and live is not None:
            require(live | (slots < 0), "cache_seqlens", "cannot be -1 in a row that has pages")
    else:
        slots = row * sizes.capacity + position
    return (slots if live is None else torch.where(live, slots, -1)).flatten(), position.flatten()


def _fake_slots(before: Tensor, count: int, rotary_rows: int, *call: Any) -> tuple[Tensor, Tensor]:
    tensors, _, _, settings = ragged.unpack(*call)
    ragged.check_devices(tensors, settings.caller)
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
    refuse_tangents(**tensors)
    detached = [tensor.detach() if tensor.requires_grad else tensor for tensor in tensors.values()]
    return _append_slots_op(
        before, count, rotary_rows, detached, " ".join(tensors), max_q, max_k, *settings
    )
