"""The kernels with no matrix product: index checks, cache writes and mask summaries.

A *job* covers a box of axes with blocks of [outer axes flattened, last axis]. A launch holds
several jobs, and program n does block n of each one that has so many.
"""

import triton
import triton.language as tl

from attnfuse.kernels.triton.device.traversal import KEY_TILE, SOME_MASKED, SOME_VISIBLE, lanes


@triton.jit
def verify(a: tl.tuple, report: tl.tensor, P: tl.constexpr) -> None:
    """A failed assertion stops the stream, so the kernel that would use the index never runs."""
    for n in tl.static_range(P.JOBS):
        due, r, f = _block(a, P, n)
        if due:
            outside, index = P.jobs[n].run(a, r, f)
            outside = outside & r[0] & f[0]
            if P.ASSERTS:
                tl.device_assert(~outside, P.jobs[n].MESSAGE)
            else:
                place = tl.broadcast_to(report + 2 * n, outside.shape)
                tl.store(place, 1, outside)
                tl.store(place + 1, index, outside)


@triton.jit
def write(a: tl.tuple, P: tl.constexpr) -> None:
    for n in tl.static_range(P.JOBS):
        due, r, f = _block(a, P, n)
        if due:
            P.jobs[n].run(a, r, f)


@triton.jit
def _block(a: tl.tuple, P: tl.constexpr, N: tl.constexpr) -> tl.tuple:
    X: tl.constexpr = P.jobs[N]
    outer_count, inner_count = X.counts(a)
    across = tl.cdiv(inner_count, X.INNER)
    program = tl.program_id(0).to(P.INDEX_DTYPE)
    first = program // across * X.OUTER
    outer = first + tl.arange(0, X.OUTER)[:, None]
    inner = program % across * X.INNER + tl.arange(0, X.INNER)[None, :]
    return first < outer_count, X.outer(a, outer, outer_count), X.inner(a, inner, inner_count)


@triton.jit(do_not_specialize=["blocks", "rows_each", "tiles"])
def summarise(
    a: tl.tuple,
    result: tl.tensor,
    blocks: tl.tensor,
    rows_each: tl.tensor,
    tiles: tl.tensor,
    P: tl.constexpr,
) -> None:
    """A program fills one key tile's entries for P.BLOCKS row blocks."""
    tile, group = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    groups = tl.cdiv(blocks, P.BLOCKS)
    b = P.entry(a, group // groups)
    block = group % groups * P.BLOCKS + tl.arange(0, P.BLOCKS)
    row_count, key_count = P.counts(a)
    k = lanes(tile * KEY_TILE + tl.arange(0, KEY_TILE)[None, :], key_count, False)
    visible = tl.zeros((P.BLOCKS, KEY_TILE), tl.int1)
    masked = tl.zeros((P.BLOCKS, KEY_TILE), tl.int1)
    for offset in range(rows_each):
        r = P.rows(a, block[:, None] * rows_each + offset, row_count)
        conditions = P.conditions(a, b, r, k)
        visible = visible | (r[0] & k[0] & conditions[0])
        masked = masked | (r[0] & k[0] & conditions[1])
    bits = tl.max(visible.to(tl.int32), 1) * SOME_VISIBLE
    bits += tl.max(masked.to(tl.int32), 1) * SOME_MASKED
    place = (b[0].to(tl.int64) * blocks + block) * tiles + tile
    tl.store(result + place, bits.to(tl.uint8), block < blocks)
