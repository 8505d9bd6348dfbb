"""Flash attention: a program takes a tile of rows through their keys, reducing as it goes.

The grid is (batch entries x row tiles, parts of the value's features, splits of the keys).
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from attnfuse.kernels.triton.device import traversal
from attnfuse.kernels.triton.device.parts import Positions, Resident, RowState, TileRange
from attnfuse.kernels.triton.device.primitives import LOG2_E
from attnfuse.kernels.triton.device.totals import along_keys, empty_state, level, merged, raised
from attnfuse.kernels.triton.device.traversal import HIDDEN, along, features, page_ids


@triton.jit(do_not_specialize=["tiles"])
def attend(
    args: tl.tuple,
    key_boxes: tensor,
    value_boxes: tensor,
    scratch: tensor,
    tiles: tensor,
    P: constexpr,
) -> None:
    entry, tile = traversal.own_tile(args + (key_boxes, value_boxes), tiles, P.ROWS, True, P)
    if tile * P.ROWS >= entry.row_count:
        return
    row = tile * P.ROWS + tl.arange(0, P.ROWS)
    rows, own = P.rows(entry, row), traversal.keep(entry, P.rows(entry, row[:, None]), P)

    left, unmasked = traversal.key_tiles(entry, rows, P)
    if P.SPLIT:
        left = _own_split(own, left, P)
    state = empty_state(P)
    while left.start < left.stop:
        full, partial = traversal.next_key_run(own, left, unmasked, False, P)
        if P.HAS_FULL_TILES:
            state = _fold(own, state, full, True, P)
        state = _fold(own, state, partial, False, P)
        left = TileRange(partial.stop, left.stop)
    state = _in_score_units(own, state, P)

    if P.SPLIT:
        places = _scratch_places(scratch, tl.program_id(2), tl.num_programs(2), P)
        tl.store(places.top, state.top, rows.exists)
        for n in tl.static_range(P.TOTALS):
            tl.store(places.totals[n], state.totals[n], rows.exists)
        tl.store(places.output, state.output, own.lanes.exists)
    else:
        _finish(own, rows, state, P)


@triton.jit(do_not_specialize=["tiles", "splits"])
def merge(
    args: tl.tuple,
    key_boxes: tensor,
    value_boxes: tensor,
    scratch: tensor,
    tiles: tensor,
    splits: tensor,
    P: constexpr,
) -> None:
    """Join the states that the splits left, in a fixed order."""
    entry, tile = traversal.own_tile(args + (key_boxes, value_boxes), tiles, P.ROWS, True, P)
    if tile * P.ROWS >= entry.row_count:
        return
    row = tile * P.ROWS + tl.arange(0, P.ROWS)
    rows, own = P.rows(entry, row), Resident(entry, P.rows(entry, row[:, None]), ())
    state, rate = empty_state(P), tl.full((), LOG2_E, tl.float32)
    for split in range(splits):
        places = _scratch_places(scratch, split, splits, P)
        totals = ()  # type: tl.tuple
        for n in tl.static_range(P.TOTALS):
            totals = totals + (tl.load(places.totals[n], rows.exists, 0.0),)
        output = tl.load(places.output, own.lanes.exists, 0.0)
        other = RowState(tl.load(places.top, rows.exists, 0.0), totals, output)
        top, ours, factor = raised(entry, state, other.top, rate, P)
        _, theirs, share = raised(entry, other, top, rate, P)
        output = state.output * factor[:, None] + output * share[:, None]
        state = RowState(top, merged(ours, theirs, P), output)
    _finish(own, rows, state, P)


@triton.jit
def _in_score_units(own: Resident, state: RowState, P: constexpr) -> RowState:
    return RowState(state.top * P.factor(own.entry), state.totals, state.output)


@triton.jit
def _value_features(P: constexpr) -> Positions:
    return features(tl.program_id(1) * P.VALUE_WIDTH, P.VALUE_SIZE, P.VALUE_WIDTH)


@triton.jit
def _fold(
    own: Resident, state: RowState, tiles: TileRange, FULL: constexpr, P: constexpr
) -> RowState:
    """Take these key tiles into the state. Its maximum and the generated scores leave out a
    constant factor, which joins log2(e) in `rate`."""
    entry, rows = own.entry, own.lanes
    top, totals, output = state
    rate = P.rate(entry)
    WIDTH: constexpr = P.KEYS if FULL else P.SLICE
    pages = page_ids(entry, tiles.start * (P.KEYS // WIDTH), WIDTH, P)
    for tile in range(tiles.start * (P.KEYS // WIDTH), tiles.stop * (P.KEYS // WIDTH)):
        key = tile * WIDTH + tl.arange(0, WIDTH)
        keys = along(key[None, :], entry.key_count, FULL, ())
        stored = along(key[:, None], entry.key_count, FULL, pages)
        pages = page_ids(entry, tile + 1, WIDTH, P)

        products, _ = traversal.multiply(own, stored, tile * WIDTH, P)
        if FULL:
            scores = P.unmasked_score(entry, rows, keys, products)
        else:
            scores = P.score(entry, rows, keys, products)
            scores = tl.where(keys.exists, scores, P.ABSENT)
        if P.HAS_TOP:
            top, totals, decay = raised(
                entry, RowState(top, totals, output), tl.max(scores, 1), rate, P
            )
        terms = P.terms(entry, rows, keys, (scores, level(top)[:, None], rate))
        totals, weights = merged(totals, along_keys(terms, P), P), terms[0]
        if P.WEIGHTED:
            weights = tl.where(keys.exists, weights * P.weight(entry, rows, keys), 0.0)
        if P.VALUE_SIZE > 0:
            part = _value_features(P)
            value = traversal.other_side(entry, stored, tile * WIDTH, part, P.products[P.PRODUCTS])
            if P.HAS_TOP:
                output = output * decay[:, None]
            output = tl.dot(weights.to(value.dtype), value, output, input_precision=P.PRECISION)
    return RowState(top, totals, output)


@triton.jit
def _own_split(own: Resident, tiles: TileRange, P: constexpr) -> TileRange:
    """An even share of the tiles in use, so that a mostly empty cache keeps every split busy."""
    start, stop = tiles
    if P.SUMMARISED:
        lowest, highest = tl.zeros((P.WINDOW,), tl.int32) + stop, tl.zeros((P.WINDOW,), tl.int32)
        for base in range(start, stop, P.WINDOW):
            window = base + tl.arange(0, P.WINDOW)
            used = traversal.classify(own.entry, own.lanes, window[None, :], False, P) != HIDDEN
            lowest = tl.where(used, tl.minimum(lowest, window), lowest)
            highest = tl.where(used, window + 1, highest)
        start, stop = tl.min(lowest, 0), tl.max(highest, 0)
    share = tl.cdiv(tl.maximum(stop - start, 0), tl.num_programs(2))
    start += share * tl.program_id(2)
    return TileRange(start, tl.minimum(start + share, stop))


@triton.jit
def _scratch_places(scratch: tensor, split: tensor, splits: tensor, P: constexpr) -> RowState:
    """Where one split's state lies."""
    slot = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * splits + split
    base = scratch + slot * (P.ROWS * (1 + P.TOTALS + P.VALUE_WIDTH))
    row, feature = tl.arange(0, P.ROWS), tl.arange(0, P.VALUE_WIDTH)
    totals = ()  # type: tl.tuple
    for n in tl.static_range(P.TOTALS):
        totals = totals + (base + (1 + n) * P.ROWS + row,)
    output = base + (1 + P.TOTALS) * P.ROWS + row[:, None] * P.VALUE_WIDTH + feature[None, :]
    return RowState(base + row, totals, output)


@triton.jit
def _finish(own: Resident, rows: Positions, state: RowState, P: constexpr) -> None:
    """Go back for hidden keys if they matter, normalise and write."""
    entry = own.entry
    if P.GOES_BACK:
        highest = tl.maximum(state.top, P.sink(entry, rows))
        if tl.max(traversal.needs_hidden_keys(entry, rows, highest, P).to(tl.int32), 0) != 0:
            every = TileRange(0, tl.cdiv(entry.key_count, P.KEYS))
            state = _fold(traversal.keep(entry, own.lanes, P), empty_state(P), every, False, P)
            state = _in_score_units(own, state, P)
    top, totals, output = state
    scale = tl.full((P.ROWS,), 1.0, tl.float32)
    if P.HAS_SINK:  # one more key, with no value
        rate = tl.full((), LOG2_E, tl.float32)
        top, totals, scale = raised(entry, state, P.sink(entry, rows), rate, P)
        totals = merged(totals, P.sink_terms(entry, rows, (level(top), rate)), P)

    divisor = P.divisor(entry, totals + (top,))
    result = output * tl.div_rn(scale, divisor)[:, None] * P.row_weight(entry, own.lanes)
    nan = rows.exists & (divisor != divisor)
    if not P.EMPTY_IS_ZERO:
        nan = nan | (rows.exists & (divisor == 0))
    fill = tl.where(nan & _keeps_nan(own, nan, P), float("nan"), 0.0)
    result = tl.where((divisor > 0)[:, None], result, fill[:, None])
    P.store_result(entry, own.lanes, _value_features(P), (result,))
    if P.HAS_STATS and tl.program_id(1) == 0:
        P.store_stats(entry, rows, totals + (top,))


@triton.jit
def _keeps_nan(own: Resident, nan: tensor, P: constexpr) -> tensor:
    """Whether some key of each row lets a NaN probability through."""
    found = tl.zeros((P.ROWS,), tl.int32)
    if P.CLEARS_NAN:
        for start in range(0, own.entry.key_count * tl.max(nan.to(tl.int32), 0), P.KEYS):
            keys = along(start + tl.arange(0, P.KEYS)[None, :], own.entry.key_count, False, ())
            kept = own.lanes.exists & keys.exists & P.keeps_nan(own.entry, own.lanes, keys)
            found = found | tl.max(kept.to(tl.int32), 1)
    return found != 0 if P.CLEARS_NAN else own.entry.key_count > 0
