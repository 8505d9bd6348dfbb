"""Gradients, recomputed from the stats. `ir/transforms/derivative.py` gives the formulas.

One kernel keeps a tile of rows and the other a tile of keys, so each sums in registers. In both,
the last product is d_out . value, and the second grid axis picks a part of the features. The
first also finds each row's `stats`, the `row_values` of `ir/reducer.py`, and leaves them for the
second.

A tile counts as full only if all its rows are *ordinary*, as their reductions define it.
The tests for the other rows are then left out with the mask.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from attnfuse.kernels.triton.device import traversal
from attnfuse.kernels.triton.device.parts import Positions, Resident, TileRange
from attnfuse.kernels.triton.device.traversal import (
    HIDDEN,
    PARTIAL,
    along,
    features,
    needs_hidden_keys,
    page_ids,
)


@triton.jit(do_not_specialize=["tiles"])
def row_gradients(
    args: tl.tuple, key_boxes: tensor, value_boxes: tensor, tiles: tensor, P: constexpr
) -> None:
    """The gradients of what the queries, the sink, the score and the weight load."""
    entry, tile = traversal.own_tile(args + (key_boxes, value_boxes), tiles, P.ROWS, True, P)
    if tile * P.ROWS >= entry.row_count:
        return
    row = tile * P.ROWS + tl.arange(0, P.ROWS)
    own = traversal.keep(entry, P.rows(entry, row[:, None]), P)
    stats = _row_stats(own, P.products[P.PRODUCTS - 1], P)
    if tl.program_id(1) == 0:
        P.store_stats(entry, own.lanes, stats)
        if P.SINK_TERMS:
            P.add_sink_terms(entry, own.lanes, (P.d_sink(entry, own.lanes, stats),))
    if P.VISITS_KEYS:
        _deliver(own, _over_all_keys(own, P.rows(entry, row), stats, P), P)


@triton.jit
def _row_stats(own: Resident, X: constexpr, P: constexpr) -> tl.tuple:
    of_result, size = tl.zeros((P.ROWS, 1), tl.float32), tl.zeros((P.ROWS, 1), tl.float32)
    for start in tl.static_range(0, X.SIZE if P.READS_RESULT else 0, X.STEP):
        part = features(start, X.SIZE, X.STEP)
        d_out = X.own(own.entry, own.lanes, part).to(tl.float32)
        terms = d_out * P.result(own.entry, own.lanes, part)
        of_result += tl.sum(terms, 1, keep_dims=True)
        size += tl.sum(tl.abs(terms), 1, keep_dims=True)
    return P.row_values(own.entry, own.lanes, (of_result, size * P.NOISE))


@triton.jit
def _over_all_keys(own: Resident, rows: Positions, stats: tl.tuple, P: constexpr) -> tl.tuple:
    entry = own.entry
    is_ordinary = tl.min((~own.lanes.exists | P.is_ordinary(entry, stats)).to(tl.int32)) != 0
    left, unmasked = traversal.key_tiles(entry, rows, P)
    sees_hidden = needs_hidden_keys(entry, own.lanes, stats[0], P)
    if P.GOES_BACK and tl.max(sees_hidden.to(tl.int32)) != 0:
        left = TileRange(0, tl.cdiv(entry.key_count, P.KEYS))
    sums = _zeros(P.ROWS, P)
    while left.start < left.stop:
        full, partial = traversal.next_key_run(own, left, unmasked, sees_hidden, P)
        if P.HAS_FULL_TILES:
            partial = TileRange(tl.where(is_ordinary, full.stop, full.start), partial.stop)
            sums = _over_keys(own, stats, sums, TileRange(full.start, partial.start), True, P)
        sums = _over_keys(own, stats, sums, partial, False, P)
        left = TileRange(partial.stop, left.stop)
    return sums


@triton.jit(do_not_specialize=["tiles"])
def key_gradients(
    args: tl.tuple, query_boxes: tensor, d_out_boxes: tensor, tiles: tensor, P: constexpr
) -> None:
    """The gradients of what the keys and values load. Its tiles are [keys, rows]."""
    entry, tile = traversal.own_tile(args + (query_boxes, d_out_boxes), tiles, P.KEYS, False, P)
    if tile * P.KEYS >= entry.key_count:
        return
    key = tile * P.KEYS + tl.arange(0, P.KEYS)[:, None]
    own = traversal.keep(
        entry, along(key, entry.key_count, False, page_ids(entry, tile, P.KEYS, P)), P
    )

    sums, left = _zeros(P.KEYS, P), TileRange(0, tl.cdiv(entry.row_count, P.ROWS))
    while left.start < left.stop:
        window = left.start + tl.arange(0, P.WINDOW)[None, :]
        rows = P.rows(entry, window * P.ROWS + tl.arange(0, P.ROWS)[:, None])
        stats = P.stats(entry, rows)
        kinds = traversal.classify(
            entry, rows, tile, needs_hidden_keys(entry, rows, stats[0], P), P
        )
        is_ordinary = tl.min((rows.exists & P.is_ordinary(entry, stats)).to(tl.int32), 0) != 0
        kinds = tl.where((kinds == HIDDEN) | is_ordinary, kinds, PARTIAL)
        full, partial = traversal.first_run(kinds, left, P)
        if P.HAS_FULL_TILES:
            sums = _over_rows(own, sums, full, True, P)
        sums = _over_rows(own, sums, partial, False, P)
        left = TileRange(partial.stop, left.stop)
    _deliver(own, sums, P)


@triton.jit
def _over_keys(
    own: Resident, stats: tl.tuple, sums: tl.tuple, tiles: TileRange, FULL: constexpr, P: constexpr
) -> tl.tuple:
    entry = own.entry
    WIDTH: constexpr = P.KEYS if FULL else P.SLICE
    pages = page_ids(entry, tiles.start * (P.KEYS // WIDTH), WIDTH, P)
    for tile in range(tiles.start * (P.KEYS // WIDTH), tiles.stop * (P.KEYS // WIDTH)):
        key = tile * WIDTH + tl.arange(0, WIDTH)
        keys = along(key[None, :], entry.key_count, FULL, ())
        stored = along(key[:, None], entry.key_count, FULL, pages)
        pages = page_ids(entry, tile + 1, WIDTH, P)
        products, sides = traversal.multiply(own, stored, tile * WIDTH, P)
        d_products, seeds = _cotangents(
            (entry, own.lanes, keys, keys.exists), products, stats, FULL, P
        )
        if P.SCORE_TERMS and tl.program_id(1) == 0:
            P.add_score_terms(entry, own.lanes, keys, seeds)
        sums = _accumulated(sums, d_products, sides, P)
    return sums


@triton.jit
def _over_rows(
    own: Resident, sums: tl.tuple, tiles: TileRange, FULL: constexpr, P: constexpr
) -> tl.tuple:
    HEIGHT: constexpr = P.ROWS if FULL else P.SLICE
    for tile in range(tiles.start * (P.ROWS // HEIGHT), tiles.stop * (P.ROWS // HEIGHT)):
        row = tile * HEIGHT + tl.arange(0, HEIGHT)
        rows, stored = P.rows(own.entry, row[None, :]), P.rows(own.entry, row[:, None])
        if FULL:
            rows = Positions(tl.full((1, P.ROWS), 1, tl.int1), rows.at)
            stored = Positions(tl.full((P.ROWS, 1), 1, tl.int1), stored.at)
        products, sides = traversal.multiply(own, stored, tile * HEIGHT, P)
        stats = P.stats(own.entry, rows)
        d_products, _ = _cotangents(
            (own.entry, rows, own.lanes, rows.exists), products, stats, FULL, P
        )
        sums = _accumulated(sums, d_products, sides, P)
    return sums


@triton.jit
def _cotangents(
    tile: tl.tuple, products: tl.tuple, stats: tl.tuple, FULL: constexpr, P: constexpr
) -> tl.tuple:
    """The cotangent of each product, and what the terms of the score and weight start from.
    `summed` says which of the looped-over lanes exist. What the others hold is never stored."""
    entry, rows, keys, summed = tile
    scores = (P.unmasked_score if FULL else P.score)(entry, rows, keys, products)
    weight = P.weight(entry, rows, keys) if P.WEIGHTED else 1.0
    d_weights = products[P.PRODUCTS - 1]
    given = stats + (scores, d_weights * weight if P.WEIGHTED else d_weights)
    probabilities, d_scores = (P.ordinary if FULL else P.careful)(entry, keys, given)
    if not FULL:
        probabilities = tl.where(summed, probabilities, 0.0)
        if P.WEIGHTED:
            weight = tl.where(summed & P.has_keys(entry, stats), weight, 0.0)
    weights = probabilities * weight if P.WEIGHTED else probabilities
    seeds = products + (d_scores, probabilities * d_weights)
    d_dots = (P.unmasked_d_dots if FULL else P.d_dots)(entry, rows, keys, seeds)
    d_products = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS - 1):
        d_products = d_products + (tl.where(summed, d_dots[n], 0.0),)
    return d_products + (weights,), seeds


@triton.jit
def _zeros(LANES: constexpr, P: constexpr) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS):
        sums = sums + (tl.zeros((LANES, P.products[n].WIDTH), tl.float32),)
    return sums


@triton.jit
def _accumulated(sums: tl.tuple, d_products: tl.tuple, sides: tl.tuple, P: constexpr) -> tl.tuple:
    updated = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS):
        updated = updated + (_added(sums[n], d_products[n], sides[n], P.products[n], P),)
    return updated


@triton.jit
def _added(total: tensor, d_product: tensor, side: tensor, X: constexpr, P: constexpr) -> tensor:
    left, right = d_product.to(X.GRADIENT_DTYPE), side.to(X.GRADIENT_DTYPE)
    return tl.dot(left, right, total, input_precision=P.PRECISION) if X.WANTED else total


@triton.jit
def _deliver(own: Resident, sums: tl.tuple, P: constexpr) -> None:
    factors = P.factors(own.entry)
    for n in tl.static_range(P.PRODUCTS):
        if P.products[n].WANTED:
            part = traversal.own_features(P.products[n])
            P.products[n].add_terms(own.entry, own.lanes, part, (sums[n] * factors[n],))
