"""Gradients, recomputed from the stats. `ir/transforms/derivative.py` gives the formulas.

One kernel keeps a tile of rows and the other a tile of keys, so each sums in registers. In both,
the last product is d_out . value, and the second grid axis picks a part of the features.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from attnfuse.kernels.triton.device import traversal
from attnfuse.kernels.triton.device.parts import Resident, RowStats, TileRange
from attnfuse.kernels.triton.device.primitives import exp
from attnfuse.kernels.triton.device.traversal import along, needs_hidden_keys, page_ids


@triton.jit(do_not_specialize=["tiles"])
def row_gradients(args: tl.tuple, tiles: tensor, P: constexpr) -> None:
    """The gradients of what the queries, the sink, the score and the weight load."""
    entry, first_row = traversal.own_rows(args, tiles, P)
    if first_row >= entry.row_count:
        return
    row = first_row + tl.arange(0, P.ROWS)
    rows, own = P.rows(entry, row), traversal.keep(entry, P.rows(entry, row[:, None]), P)
    stats = P.stats(entry, own.lanes)
    if P.SINK_TERMS and tl.program_id(1) == 0:
        top, total, delta, _ = P.stats(entry, rows)
        share = tl.where(total > 0, tl.div_rn(exp(P.sink(entry, rows) - top), total), 0.0)
        P.add_sink_terms(entry, rows, (-share * delta,))

    left, unmasked = traversal.key_tiles(entry, rows, P)
    sees_hidden = needs_hidden_keys(entry, own.lanes, stats.top, P)
    if P.GOES_BACK and tl.max(sees_hidden.to(tl.int32)) != 0:
        left = TileRange(0, tl.cdiv(entry.key_count, P.KEYS))
    sums = _zeros(P.ROWS, P)
    while left.start < left.stop:
        full, partial = traversal.next_key_run(own, left, unmasked, sees_hidden, P)
        if P.HAS_FULL_TILES:
            sums = _over_keys(own, stats, sums, full, True, P)
        sums = _over_keys(own, stats, sums, partial, False, P)
        left = TileRange(partial.stop, left.stop)
    _deliver(own, sums, P)


@triton.jit(do_not_specialize=["tiles"])
def key_gradients(args: tl.tuple, tiles: tensor, P: constexpr) -> None:
    """The gradients of what the keys and values load. Its tiles are [keys, rows]."""
    entry, tile = P.entry(args, tl.program_id(0) // tiles), tl.program_id(0) % tiles
    if tile * P.KEYS >= entry.key_count:
        return
    key = tile * P.KEYS + tl.arange(0, P.KEYS)[:, None]
    own = traversal.keep(entry, along(key, entry.key_count, False, page_ids(entry, tile, P)), P)

    sums, left = _zeros(P.KEYS, P), TileRange(0, tl.cdiv(entry.row_count, P.ROWS))
    while left.start < left.stop:
        window = left.start + tl.arange(0, P.WINDOW)[None, :]
        rows = P.rows(entry, window * P.ROWS + tl.arange(0, P.ROWS)[:, None])
        sees_hidden = needs_hidden_keys(entry, rows, P.stats(entry, rows).top, P)
        kinds = traversal.classify(entry, rows, tile, sees_hidden, P)
        full, partial = traversal.first_run(kinds, left, P)
        if P.HAS_FULL_TILES:
            sums = _over_rows(own, sums, full, True, P)
        sums = _over_rows(own, sums, partial, False, P)
        left = TileRange(partial.stop, left.stop)
    _deliver(own, sums, P)


@triton.jit
def _over_keys(
    own: Resident, stats: RowStats, sums: tl.tuple, tiles: TileRange, FULL: constexpr, P: constexpr
) -> tl.tuple:
    entry = own.entry
    pages = page_ids(entry, tiles.start, P)
    for tile in range(tiles.start, tiles.stop):
        key = tile * P.KEYS + tl.arange(0, P.KEYS)
        keys = along(key[None, :], entry.key_count, FULL, ())
        stored = along(key[:, None], entry.key_count, FULL, pages)
        pages = page_ids(entry, tile + 1, P)
        products, sides = traversal.multiply(own, stored, P)
        d_products, seeds = _cotangents((entry, own.lanes, keys), products, stats, FULL, P)
        if P.SCORE_TERMS and tl.program_id(1) == 0:
            P.add_score_terms(entry, own.lanes, keys, seeds)
        sums = _accumulated(sums, d_products, sides, P)
    return sums


@triton.jit
def _over_rows(
    own: Resident, sums: tl.tuple, tiles: TileRange, FULL: constexpr, P: constexpr
) -> tl.tuple:
    for tile in range(tiles.start, tiles.stop):
        row = tile * P.ROWS + tl.arange(0, P.ROWS)
        rows = P.rows(own.entry, row[None, :])
        products, sides = traversal.multiply(own, P.rows(own.entry, row[:, None]), P)
        stats = P.stats(own.entry, rows)
        d_products, _ = _cotangents((own.entry, rows, own.lanes), products, stats, FULL, P)
        sums = _accumulated(sums, d_products, sides, P)
    return sums


@triton.jit
def _cotangents(
    tile: tl.tuple, products: tl.tuple, stats: RowStats, FULL: constexpr, P: constexpr
) -> tl.tuple:
    """The cotangent of each product, and what the terms of the score and weight start from."""
    entry, rows, keys = tile
    scores = (P.unmasked_score if FULL else P.score)(entry, rows, keys, products)
    live = rows.exists & keys.exists & (stats.total > 0)
    # A huge score may be rounded otherwise than in the forward pass. None exceeds the maximum,
    # and a saturated row has no other within 16 of it, or its sum would not be 1.
    exponent = scores - stats.top
    exponent = tl.where(exponent > tl.where(stats.total == 1, -8.0, 0.0), 0.0, exponent)
    probabilities = tl.where(live, exp(exponent) * (1.0 / stats.total), 0.0)
    d_weights = products[P.PRODUCTS - 1]
    weights, d_probabilities = probabilities, d_weights
    dominates = (stats.total == 1) & (probabilities > 0.5)  # see kernels/lowering.py
    if P.WEIGHTED:
        weight = tl.where(live, P.weight(entry, rows, keys), 0.0)
        weights, d_probabilities = probabilities * weight, d_probabilities * weight
        dominates = dominates & (tl.abs(weight) >= P.DOMINANT_WEIGHT)
    slopes = tl.where(dominates, -stats.dominant_delta, d_probabilities - stats.delta)
    seeds = products + (probabilities * slopes, probabilities * d_weights)
    return (P.unmasked_d_dots if FULL else P.d_dots)(entry, rows, keys, seeds) + (weights,), seeds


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
    for n in tl.static_range(P.PRODUCTS):
        if P.products[n].WANTED:
            part = traversal.own_features(P.products[n])
            P.products[n].add_terms(own.entry, own.lanes, part, (sums[n],))
