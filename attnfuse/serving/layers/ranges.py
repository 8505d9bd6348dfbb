"""Ranges of a prompt, such as images, whose tokens attend to each other both ways."""

from typing import Any

import torch
from torch import Tensor

from attnfuse.serving.checks import INDICES, expect, invalid
from attnfuse.serving.layers.context import ForwardContext, required
from attnfuse.serving.ops.batches import locate
from attnfuse.serving.ops.calls import UNBOUNDED


def prefix_ranges(metadata: Any) -> Tensor | None:
    """[sequences, ranges, 2], or None if the batch has none."""
    ranges = getattr(metadata, "mm_prefix_range_tensor", None)
    listed = getattr(metadata, "mm_prefix_range", None)
    if ranges is None and not listed:
        return None
    lengths = required(metadata, "seq_lens")
    if ranges is None and listed:
        if not all(0 <= sequence < len(lengths) for sequence in listed):
            raise invalid("mm_prefix_range", "names a sequence that is not in the batch")
        most = max(1, *map(len, listed.values()))
        rows = [[*listed.get(n, []), *[(0, 0)] * most][:most] for n in range(len(lengths))]
        return torch.tensor(rows, device="cpu").to(lengths.device, non_blocking=True)
    assert ranges is not None
    expect("mm_prefix_range_tensor", ranges, (len(lengths), None, 2), INDICES, lengths.device)
    return ranges if ranges.numel() else None


def has_prefix_ranges(metadata: Any) -> bool:
    ranges = getattr(metadata, "mm_prefix_range_tensor", None)
    return bool(getattr(metadata, "mm_prefix_range", None) if ranges is None else ranges.numel())


def key_ranges(
    context: ForwardContext, metadata: Any, tokens: int, left: int, right: int
) -> Tensor | None:
    if not has_prefix_ranges(metadata):
        return None
    sources = [required(metadata, "query_start_loc"), required(metadata, "seq_lens")]
    ranges = getattr(metadata, "mm_prefix_range_tensor", None)
    listed = repr(metadata.mm_prefix_range) if ranges is None else None
    return context.remembered(
        ("ranges", id(metadata), tokens, left, right, listed),
        sources if ranges is None else [*sources, ranges],
        lambda: _key_ranges(metadata, tokens, left, right),
    )


def _key_ranges(metadata: Any, tokens: int, left: int, right: int) -> Tensor | None:
    """Each token's first key and one past its last, as `mask_offset` holds them.

    A token's window and the ranges around it all hold its own position, so together they are
    one range, and the kernels skip whatever lies outside.
    """
    ranges = prefix_ranges(metadata)
    if ranges is None:
        return None
    starts, lengths = required(metadata, "query_start_loc"), required(metadata, "seq_lens")
    if len(lengths) == 0:
        return None
    sequence, index, _ = locate(starts, tokens)
    position = (index + (lengths - starts.diff())[sequence])[:, None]
    low, high = ranges[sequence].long().unbind(2)
    inside = (low <= position) & (position <= high)
    first = torch.where(inside, low, position).minimum(
        position - (left if left >= 0 else UNBOUNDED)
    )
    last = torch.where(inside, high, position).maximum(
        position + (right if right >= 0 else UNBOUNDED)
    )
    return torch.stack([first.amin(1), last.amax(1) + 1], 1)
