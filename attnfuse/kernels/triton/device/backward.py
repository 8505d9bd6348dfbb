"""Gradients, recomputed from the stats. `attnfuse.ir.derivative` gives the formulas.

One kernel owns a tile of rows and the other a tile of keys, so each sums in registers. In both,
the last product is d_out . value, and the second grid axis picks a part of the features.
"""

import triton
import triton.language as tl

from attnfuse.kernels.triton.device.primitives import exp
from attnfuse.kernels.triton.device.traversal import (
    classify,
    features,
    first_run,
    hold,
    key_tiles,
    lanes,
    look_up,
    multiply,
    needs_hidden_keys,
    next_key_run,
    own_rows,
)


@triton.jit(do_not_specialize=["tiles"])
def row_gradients(a: tl.tuple, tiles: tl.tensor, P: tl.constexpr) -> None:
    """The gradients of what the queries, the sink, the score and the weight load."""
    b, first_row = own_rows(a, tiles, P)
    row_count, key_count = P.counts(a, b)
    if first_row >= row_count:
        return
    row = first_row + tl.arange(0, P.ROWS)
    rows, r = P.rows(a, row, row_count), P.rows(a, row[:, None], row_count)
    held, stats = hold(a, b, r, P), P.stats(a, b, r)
    if P.SINK_TERMS:  # noqa: SIM102
        if tl.program_id(1) == 0:
            top, total, delta, _ = P.stats(a, b, rows)
            share = tl.where(total > 0, tl.div_rn(exp(P.sink(a, b, rows) - top), total), 0.0)
            P.add_sink_terms(a, b, rows, (-share * delta,))

    tile, end, whole = key_tiles(a, b, rows, key_count, P)
    sees_hidden = needs_hidden_keys(a, r, stats[0], P)
    if P.GOES_BACK:
        goes_back = tl.max(sees_hidden.to(tl.int32)) != 0
        tile = tl.where(goes_back, 0, tile)
        end = tl.where(goes_back, tl.cdiv(key_count, P.KEYS), end)
    sums = _zeros(P.ROWS, P)
    while tile < end:
        start, middle, tile = next_key_run(a, b, r, tile, end, whole, key_count, sees_hidden, P)
        if P.HAS_FULL_TILES:
            sums = _over_keys(a, b, r, held, stats, sums, start, middle, key_count, True, P)
        sums = _over_keys(a, b, r, held, stats, sums, middle, tile, key_count, False, P)
    for n in tl.static_range(P.PRODUCTS):
        _deliver(a, b, r, sums[n], P, n)


@triton.jit(do_not_specialize=["tiles"])
def key_gradients(a: tl.tuple, tiles: tl.tensor, P: tl.constexpr) -> None:
    """The gradients of what the keys and values load. Its tiles are [keys, rows]."""
    b, own = P.entry(a, tl.program_id(0) // tiles), tl.program_id(0) % tiles
    row_count, key_count = P.counts(a, b)
    if own * P.KEYS >= key_count:
        return
    key = own * P.KEYS + tl.arange(0, P.KEYS)
    k = lanes(key[:, None], key_count, False) + look_up(a, b, own, key_count, P)
    held = hold(a, b, k, P)

    sums = _zeros(P.KEYS, P)
    tile, end = tl.zeros_like(own), tl.cdiv(row_count, P.ROWS)
    while tile < end:
        window = tile + tl.arange(0, P.WINDOW)[None, :]
        r = P.rows(a, window * P.ROWS + tl.arange(0, P.ROWS)[:, None], row_count)
        sees_hidden = needs_hidden_keys(a, r, P.stats(a, b, r)[0], P)
        start, middle, tile = first_run(
            classify(a, b, r, own, key_count, sees_hidden, P), tile, end, P
        )
        if P.HAS_FULL_TILES:
            sums = _over_rows(a, b, k, held, sums, start, middle, row_count, True, P)
        sums = _over_rows(a, b, k, held, sums, middle, tile, row_count, False, P)
    for n in tl.static_range(P.PRODUCTS):
        _deliver(a, b, k, sums[n], P, n)


@triton.jit
def _over_keys(
    a: tl.tuple,
    b: tl.tuple,
    r: tl.tuple,
    held: tl.tuple,
    stats: tl.tuple,
    sums: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    key_count: tl.tensor,
    FULL: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    pages = look_up(a, b, start, key_count, P)
    for tile in range(start, stop):
        key = tile * P.KEYS + tl.arange(0, P.KEYS)
        k, stored = lanes(key[None, :], key_count, FULL), lanes(key[:, None], key_count, FULL)
        stored = stored + pages
        pages = look_up(a, b, tile + 1, key_count, P)
        products, sides = multiply(a, b, r, stored, held, P)
        d_products, seeds = _cotangents(a, b, r, k, products, stats, FULL, P)
        if P.SCORE_TERMS:  # noqa: SIM102
            if tl.program_id(1) == 0:
                P.add_score_terms(a, b, r, k, seeds)
        sums = _accumulated(sums, d_products, sides, P)
    return sums


@triton.jit
def _over_rows(
    a: tl.tuple,
    b: tl.tuple,
    k: tl.tuple,
    held: tl.tuple,
    sums: tl.tuple,
    start: tl.tensor,
    stop: tl.tensor,
    row_count: tl.tensor,
    FULL: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    for tile in range(start, stop):
        row = tile * P.ROWS + tl.arange(0, P.ROWS)
        r = P.rows(a, row[None, :], row_count)
        products, sides = multiply(a, b, k, P.rows(a, row[:, None], row_count), held, P)
        d_products = _cotangents(a, b, r, k, products, P.stats(a, b, r), FULL, P)[0]
        sums = _accumulated(sums, d_products, sides, P)
    return sums


@triton.jit
def _cotangents(
    a: tl.tuple,
    b: tl.tuple,
    r: tl.tuple,
    k: tl.tuple,
    products: tl.tuple,
    stats: tl.tuple,
    FULL: tl.constexpr,
    P: tl.constexpr,
) -> tl.tuple:
    """The cotangent of each product, and what the terms of the score and weight start from."""
    top, total, delta, dominant_delta = stats
    if FULL:  # noqa: SIM108
        scores = P.unmasked_score(a, b, r, k, products)
    else:
        scores = P.score(a, b, r, k, products)
    live = r[0] & k[0] & (total > 0)
    # A huge score may be rounded otherwise than in the forward pass. None exceeds the maximum,
    # and a saturated row has no other within 16 of it, or its sum would not be 1.
    exponent = scores - top
    exponent = tl.where(exponent > tl.where(total == 1, -8.0, 0.0), 0.0, exponent)
    probabilities = tl.where(live, exp(exponent) * (1.0 / total), 0.0)
    d_weights = products[P.PRODUCTS - 1]
    weights, d_probabilities = probabilities, d_weights
    dominates = (total == 1) & (probabilities > 0.5)  # see kernels/lowering.py
    if P.WEIGHTED:
        weight = tl.where(live, P.weight(a, b, r, k), 0.0)
        weights, d_probabilities = probabilities * weight, d_probabilities * weight
        dominates = dominates & (tl.abs(weight) >= P.DOMINANT_WEIGHT)
    slopes = tl.where(dominates, -dominant_delta, d_probabilities - delta)
    seeds = products + (probabilities * slopes, probabilities * d_weights)
    if FULL:  # noqa: SIM108
        d_dots = P.unmasked_d_dots(a, b, r, k, seeds)
    else:
        d_dots = P.d_dots(a, b, r, k, seeds)
    return d_dots + (weights,), seeds


@triton.jit
def _zeros(LANES: tl.constexpr, P: tl.constexpr) -> tl.tuple:
    sums = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS):
        sums = sums + (tl.zeros((LANES, P.products[n].WIDTH), tl.float32),)
    return sums


@triton.jit
def _accumulated(
    sums: tl.tuple, d_products: tl.tuple, sides: tl.tuple, P: tl.constexpr
) -> tl.tuple:
    updated = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS):
        total = sums[n]
        if P.products[n].WANTED:
            total = tl.dot(
                d_products[n].to(P.products[n].GRADIENT_DTYPE),
                sides[n].to(P.products[n].GRADIENT_DTYPE),
                total,
                input_precision=P.PRECISION,
            )
        updated = updated + (total,)
    return updated


@triton.jit
def _deliver(
    a: tl.tuple, b: tl.tuple, own: tl.tuple, total: tl.tensor, P: tl.constexpr, N: tl.constexpr
) -> None:
    X: tl.constexpr = P.products[N]
    if X.WANTED:
        f = features(tl.program_id(1) * X.WIDTH, X.SIZE, X.WIDTH, False)
        X.add_terms(a, b, own, f, (total,))
