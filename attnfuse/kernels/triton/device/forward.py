"""Flash attention: a program takes a tile of rows through their keys with an online softmax.

The grid is (batch entries x row tiles, parts of the value's features, splits of the keys).
A *state* is each row's largest score, its sum of exp(score - largest), and its sum of values
weighted likewise.
"""

import triton
import triton.language as tl

from attnfuse.kernels.triton.device.primitives import exp
from attnfuse.kernels.triton.device.traversal import (
    HIDDEN,
    classify,
    features,
    hold,
    key_tiles,
    lanes,
    look_up,
    multiply,
    needs_hidden_keys,
    next_key_run,
    own_rows,
)


@triton.jit(do_not_specialize=["row_tiles"])
def attend(a: tl.tuple, scratch: tl.tensor, row_tiles: tl.tensor, P: tl.constexpr) -> None:
    b, first_row = own_rows(a, row_tiles, P)
    row_count, key_count = P.counts(a, b)
    if first_row >= row_count:
        return
    row = first_row + tl.arange(0, P.ROWS)
    rows, r = P.rows(a, row, row_count), P.rows(a, row[:, None], row_count)
    queries = hold(a, b, r, P)

    tile, end, whole = key_tiles(a, b, rows, key_count, P)
    if P.SPLIT:
        tile, end = _own_split(a, b, r, tile, end, key_count, P)
    state = _empty_state(P)
    while tile < end:
        start, middle, tile = next_key_run(a, b, r, tile, end, whole, key_count, False, P)
        if P.HAS_FULL_TILES:
            state = _fold(a, b, r, queries, state, start, middle, key_count, True, P)
        state = _fold(a, b, r, queries, state, middle, tile, key_count, False, P)

    if P.SPLIT:
        places = _scratch_places(scratch, tl.program_id(2), tl.num_programs(2), P)
        tl.store(places[0], state[0], rows[0])
        tl.store(places[1], state[1], rows[0])
        tl.store(places[2], state[2], r[0])
    else:
        _finish(a, b, rows, r, state, key_count, P)


@triton.jit(do_not_specialize=["row_tiles", "splits"])
def merge(
    a: tl.tuple, scratch: tl.tensor, row_tiles: tl.tensor, splits: tl.tensor, P: tl.constexpr
) -> None:
    """Join the states that the splits left, in a fixed order."""
    b, first_row = own_rows(a, row_tiles, P)
    row_count, key_count = P.counts(a, b)
    if first_row >= row_count:
        return
    row = first_row + tl.arange(0, P.ROWS)
    rows, r = P.rows(a, row, row_count), P.rows(a, row[:, None], row_count)
    top, total, values = _empty_state(P)
    for split in range(splits):
        places = _scratch_places(scratch, split, splits, P)
        its_top = tl.load(places[0], rows[0], 0.0)
        top, shift, decay = _raised(top, its_top)
        share = exp(its_top - shift)
        total = total * decay + tl.load(places[1], rows[0], 0.0) * share
        values = values * decay[:, None] + tl.load(places[2], r[0], 0.0) * share[:, None]
    _finish(a, b, rows, r, (top, total, values), key_count, P)


@triton.jit
def _empty_state(P: tl.constexpr) -> tl.tuple:
    top = tl.full((P.ROWS,), float("-inf"), tl.float32)
    return top, tl.zeros((P.ROWS,), tl.float32), tl.zeros((P.ROWS, P.VALUE_WIDTH), tl.float32)


@triton.jit
def _raised(top: tl.tensor, candidate: tl.tensor) -> tl.tuple:
    """The new maximum, what to subtract from scores, and the factor on the sums so far."""
    higher = tl.maximum(top, candidate)
    shift = tl.where(higher == float("-inf"), 0.0, higher)
    return higher, shift, exp(top - shift)


@triton.jit
def _own_features(P: tl.constexpr) -> tl.tuple:
    start = tl.program_id(1) * P.VALUE_WIDTH
    return features(start, P.VALUE_SIZE, P.VALUE_WIDTH, P.VALUE_SIZE % P.VALUE_WIDTH == 0)


@triton.jit
def _fold(
    a: tl.tuple,
    b: tl.tuple,
    r: tl.tuple,
    queries: tl.tuple,
    state: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    key_count: tl.tensor,
    FULL: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """Take the key tiles [start, stop) into the state."""
    top, total, values = state
    pages = look_up(a, b, start, key_count, P)
    for tile in range(start, stop):
        key = tile * P.KEYS + tl.arange(0, P.KEYS)
        k, stored = lanes(key[None, :], key_count, FULL), lanes(key[:, None], key_count, FULL)
        stored = stored + pages
        pages = look_up(a, b, tile + 1, key_count, P)

        products = multiply(a, b, r, stored, queries, P)[0]
        if FULL:
            scores = P.unmasked_score(a, b, r, k, products)
        else:
            scores = tl.where(k[0], P.score(a, b, r, k, products), float("-inf"))
        top, shift, decay = _raised(top, tl.max(scores, 1))
        # Subtract, then change base: the other way round, finfo.min would overflow.
        weights = exp(scores - shift[:, None])
        total = total * decay + tl.sum(weights, 1)
        if P.WEIGHTED:
            weights = tl.where(k[0], weights * P.weight(a, b, r, k), 0.0)
        value = P.value_tile(a, b, stored, _own_features(P))
        values = values * decay[:, None]
        values = tl.dot(weights.to(value.dtype), value, values, input_precision=P.PRECISION)
    return top, total, values


@triton.jit
def _own_split(
    a: tl.tuple,
    b: tl.tuple,
    r: tl.tuple,
    start: tl.tensor,
    end: tl.tensor,
    key_count: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """An even share of the tiles in use, so that a mostly empty cache keeps every split busy."""
    if P.SUMMARISED:
        lowest = tl.zeros((P.WINDOW,), tl.int32) + end
        highest = tl.zeros((P.WINDOW,), tl.int32)
        for base in range(start, end, P.WINDOW):
            window = base + tl.arange(0, P.WINDOW)
            used = classify(a, b, r, window[None, :], key_count, False, P) != HIDDEN
            lowest = tl.where(used, tl.minimum(lowest, window), lowest)
            highest = tl.where(used, window + 1, highest)
        start, end = tl.min(lowest, 0), tl.max(highest, 0)
    share = tl.cdiv(tl.maximum(end - start, 0), tl.num_programs(2))
    start += share * tl.program_id(2)
    return start, tl.minimum(start + share, end)


@triton.jit
def _scratch_places(
    scratch: tl.tensor, split: tl.tensor, splits: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    slot = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * splits + split
    base = scratch + slot * (P.ROWS * (P.VALUE_WIDTH + 2))
    row, feature = tl.arange(0, P.ROWS), tl.arange(0, P.VALUE_WIDTH)
    values = base + 2 * P.ROWS + row[:, None] * P.VALUE_WIDTH + feature[None, :]
    return base + row, base + P.ROWS + row, values


@triton.jit
def _finish(
    a: tl.tuple,
    b: tl.tuple,
    rows: tl.tuple,
    r: tl.tuple,
    state: tl.tuple,
    key_count: tl.tensor,
    P: tl.constexpr,
) -> None:
    """Go back for hidden keys if they matter, add the sink, normalise and write."""
    if P.GOES_BACK:
        sees_hidden = needs_hidden_keys(a, rows, tl.maximum(state[0], P.sink(a, b, rows)), P)
        if tl.max(sees_hidden.to(tl.int32), 0) != 0:
            tiles = tl.cdiv(key_count, P.KEYS)
            state = _fold(a, b, r, hold(a, b, r, P), _empty_state(P), 0, tiles, key_count, False, P)
    top, total, values = state
    scale = tl.full((P.ROWS,), 1.0, tl.float32)
    if P.HAS_SINK:
        sink = P.sink(a, b, rows)
        top, shift, scale = _raised(top, sink)
        total = total * scale + exp(sink - shift)

    f = _own_features(P)
    result = values * tl.div_rn(scale, total)[:, None] * P.row_weight(a, b, r)
    nan = rows[0] & (total != total)
    if not P.EMPTY_IS_ZERO:
        nan = nan | (rows[0] & (total == 0))
    fill = tl.where(nan & _keeps_nan(a, b, r, nan, key_count, P), float("nan"), 0.0)
    P.store_result(a, b, r, f, (tl.where((total > 0)[:, None], result, fill[:, None]),))
    if P.HAS_STATS:  # noqa: SIM102
        if tl.program_id(1) == 0:
            P.store_stats(a, b, rows, (top, total))


@triton.jit
def _keeps_nan(
    a: tl.tuple, b: tl.tuple, r: tl.tuple, nan: tl.tensor, key_count: tl.tensor, P: tl.constexpr
) -> tl.tensor:
    """Whether some key of each row lets a NaN probability through."""
    if P.CLEARS_NAN:
        found = tl.zeros((P.ROWS,), tl.int32)
        for start in range(0, key_count * tl.max(nan.to(tl.int32), 0), P.KEYS):
            k = lanes(start + tl.arange(0, P.KEYS)[None, :], key_count, False)
            kept = r[0] & k[0] & P.keeps_nan(a, b, r, k)
            found = found | tl.max(kept.to(tl.int32), 1)
        keeps = found != 0
    else:
        keeps = key_count > 0
    return keeps
