"""The kernels with no matrix product: index checks, cache writes and mask summaries.

A *job* covers a grid of axes with blocks of [outer axes flattened, last axis]. A launch holds
several jobs, and program n does block n of each one that has so many.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from attnfuse.kernels.triton.device.traversal import KEY_TILE, SOME_MASKED, SOME_VISIBLE, along


@triton.jit
def verify(args: tl.tuple, report: tensor, P: constexpr) -> None:
    """A failed assertion stops the stream, so the kernel that would use the index never runs."""
    for n in tl.static_range(P.JOBS):
        due, outer, inner = _block(args, P.jobs[n], P)
        if due:
            outside, index = P.jobs[n].run(args, outer, inner)
            outside = outside & outer.exists & inner.exists
            if P.ASSERTS:
                tl.device_assert(~outside, P.jobs[n].MESSAGE)
            else:
                place = tl.broadcast_to(report + 2 * n, outside.shape)
                tl.store(place, 1, outside)
                tl.store(place + 1, index, outside)


@triton.jit
def write(args: tl.tuple, P: constexpr) -> None:
    for n in tl.static_range(P.JOBS):
        due, outer, inner = _block(args, P.jobs[n], P)
        if due:
            P.jobs[n].run(args, outer, inner)


@triton.jit
def _block(args: tl.tuple, X: constexpr, P: constexpr) -> tl.tuple:
    """Whether the job has a block for this program, and the two sides of that block."""
    outer_count, inner_count = X.counts(args)
    across = tl.cdiv(inner_count, X.INNER)
    program = tl.program_id(0).to(P.INDEX_DTYPE)
    first = program // across * X.OUTER
    outer = first + tl.arange(0, X.OUTER)[:, None]
    inner = program % across * X.INNER + tl.arange(0, X.INNER)[None, :]
    return first < outer_count, X.outer(args, outer), X.inner(args, inner)


@triton.jit(do_not_specialize=["blocks", "rows_each", "tiles"])
def summarise(
    args: tl.tuple, result: tensor, blocks: tensor, rows_each: tensor, tiles: tensor, P: constexpr
) -> None:
    """A program fills one key tile's entries for P.BLOCKS row blocks."""
    tile, group = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    groups = tl.cdiv(blocks, P.BLOCKS)
    entry = P.entry(args, group // groups)
    block = group % groups * P.BLOCKS + tl.arange(0, P.BLOCKS)
    keys = along(tile * KEY_TILE + tl.arange(0, KEY_TILE)[None, :], entry.key_count, False, ())
    visible, masked = (
        tl.zeros((P.BLOCKS, KEY_TILE), tl.int1),
        tl.zeros((P.BLOCKS, KEY_TILE), tl.int1),
    )
    for offset in range(rows_each):
        rows = P.rows(entry, block[:, None] * rows_each + offset)
        is_visible, is_masked = P.conditions(entry, rows, keys)
        visible = visible | (rows.exists & keys.exists & is_visible)
        masked = masked | (rows.exists & keys.exists & is_masked)
    bits = tl.max(visible.to(tl.int32), 1) * SOME_VISIBLE
    bits += tl.max(masked.to(tl.int32), 1) * SOME_MASKED
    place = ((group // groups).to(tl.int64) * blocks + block) * tiles + tile
    tl.store(result + place, bits.to(tl.uint8), block < blocks)
