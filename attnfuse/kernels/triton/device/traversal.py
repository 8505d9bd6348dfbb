"""What the forward and backward kernels share: tiles, their products, and which ones to visit.

A tile is hidden, full (no mask applies) or partial. Kernels visit *runs*: some full tiles, then
some partial ones. Each kind has a counted loop with no branch in it, which Triton can pipeline.
A mask takes registers, so a partial tile may be taken in slices of P.SLICE.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from attnfuse.ir import program
from attnfuse.kernels.triton.device.parts import BatchEntry, Positions, Resident, TileRange

HIDDEN, FULL, PARTIAL = constexpr(0), constexpr(1), constexpr(2)
KEY_TILE = constexpr(program.KEY_TILE)
SOME_VISIBLE, SOME_MASKED = constexpr(program.SOME_VISIBLE), constexpr(program.SOME_MASKED)


@triton.jit
def own_tile(
    args: tl.tuple, tiles: tensor, SIZE: constexpr, LAST_FIRST: constexpr, P: constexpr
) -> tl.tuple:
    """This program's batch entry and tile. Each entry has `tiles` of them, but the sequences of a
    packed batch share them: sequence s starts at tile (the lanes before it) // SIZE + s."""
    index, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    if LAST_FIRST:  # late rows see the most keys
        tile = tiles - 1 - tile
    if P.PACKED and tiles > 1:
        sequence, first = tl.zeros_like(tile), tl.zeros_like(tile)
        beyond, entries_each = P.sequences(args)
        while beyond - sequence > 1:
            middle = sequence + (beyond - sequence) // 2
            start = (P.earlier(args, middle) // SIZE + middle).to(tl.int32)
            if start <= tile:
                sequence, first = middle, start
            else:
                beyond = middle
        index, tile = sequence * entries_each + index, tile - first
    return P.entry(args, index), tile


@triton.jit
def along(index: tensor, count: tensor, ALL_EXIST: constexpr, pages: tl.tuple) -> Positions:
    """Positions on one axis. If they are known to exist, their loads compile without a mask."""
    return Positions(
        tl.full(index.shape, 1, tl.int1) if ALL_EXIST else index < count, (index,) + pages
    )


@triton.jit
def features(start: tensor, SIZE: constexpr, WIDTH: constexpr) -> Positions:
    return along(start + tl.arange(0, WIDTH)[None, :], SIZE, SIZE % WIDTH == 0 and SIZE > 0, ())


@triton.jit
def page_ids(entry: BatchEntry, tile: tensor, WIDTH: constexpr, P: constexpr) -> tl.tuple:
    """Loops fetch these a tile early, so that the loads of K and V wait for no other load."""
    key = tile * WIDTH + tl.arange(0, WIDTH)[:, None]
    return P.lookups(entry, along(key, entry.key_count, False, ()))


@triton.jit
def keep(entry: BatchEntry, lanes: Positions, P: constexpr) -> Resident:
    """Load this program's side of each product, unless it is too wide to stay on chip."""
    sides = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS):
        sides = sides + (_kept_side(entry, lanes, P.products[n]),)
    return Resident(entry, lanes, sides)


@triton.jit
def _kept_side(entry: BatchEntry, lanes: Positions, X: constexpr) -> tensor:
    return lanes.exists if X.STREAMED else X.own(entry, lanes, features(0, X.SIZE, X.STEP))


@triton.jit
def multiply(own: Resident, other: Positions, start: tensor, P: constexpr) -> tl.tuple:
    """Each product as [own, other], and its other side, whose first lane is `start`."""
    products, sides = (), ()  # type: tuple[tl.tuple, tl.tuple]
    for n in tl.static_range(P.PRODUCTS):
        product, side = _multiply(own, other, start, own.sides[n], P.products[n], P)
        products, sides = products + (product,), sides + (side,)
    return products, sides


@triton.jit
def _multiply(
    own: Resident, other: Positions, start: tensor, kept: tensor, X: constexpr, P: constexpr
) -> tl.tuple:
    if X.STREAMED:
        product = tl.zeros((own.lanes.exists.shape[0], other.exists.shape[0]), tl.float32)
        for offset in range(0, X.SIZE, X.STEP):
            part = features(offset, X.SIZE, X.STEP)
            left, right = X.own(own.entry, own.lanes, part), X.other(own.entry, other, part)
            if left.dtype == tl.float32:
                # One long sum would be less exact than eager's. Triton would fold a `+` into it.
                stretch = tl.dot(left, tl.trans(right), input_precision=P.PRECISION)
                product = tl.fma(stretch, 1.0, product)
            else:
                product = tl.dot(left, tl.trans(right), product)
        side = X.other(own.entry, other, own_features(X))
    else:
        side = other_side(own.entry, other, start, features(0, X.SIZE, X.STEP), X)
        product = tl.dot(kept, tl.trans(side), input_precision=P.PRECISION)
    return product, side


@triton.jit
def other_side(
    entry: BatchEntry, lanes: Positions, start: tensor, part: Positions, X: constexpr
) -> tensor:
    """A tile [lanes, features] of the side that a kernel loops over."""
    if lanes.exists.shape[0] == X.FETCHED:
        tile = X.fetch(entry, start).reshape(lanes.exists.shape[0], X.STEP)
    else:
        tile = X.other(entry, lanes, part)
    return tile


@triton.jit
def own_features(X: constexpr) -> Positions:
    """This program's part of a product's features. A narrower product may have none left."""
    return along(tl.program_id(1) * X.WIDTH + tl.arange(0, X.WIDTH)[None, :], X.SIZE, False, ())


@triton.jit
def needs_hidden_keys(entry: BatchEntry, rows: Positions, top: tensor, P: constexpr) -> tensor:
    """The rows whose maximum is too low to make hidden keys vanish."""
    return rows.exists & (top <= P.clearance(entry))


@triton.jit
def _key_range(entry: BatchEntry, rows: Positions, P: constexpr) -> tl.tuple:
    first, stop = P.bounds(entry, rows)
    shape: constexpr = rows.exists.shape
    return tl.broadcast_to(first, shape), tl.broadcast_to(tl.minimum(stop, entry.key_count), shape)


@triton.jit
def classify(
    entry: BatchEntry, rows: Positions, tile: tensor, sees_hidden: tensor, P: constexpr
) -> tensor:
    """The kind of each of P.WINDOW tiles. Dimension 0 of `rows` runs over a tile's rows, and
    dimension 1 of either `rows` or `tile` over the tiles. `sees_hidden` rows see every key."""
    start = tile * P.KEYS
    first, stop = _key_range(entry, rows, P)
    visible = (tl.maximum(first, start) < stop) & (first < start + P.KEYS)
    masked = (start < first) | (stop < start + P.KEYS)
    if P.SUMMARISED:
        bits = P.summary(entry, rows, along(start, entry.key_count, False, ()))
        for offset in tl.static_range(KEY_TILE, P.KEYS, KEY_TILE):
            bits = bits | P.summary(entry, rows, along(start + offset, entry.key_count, False, ()))
        visible = visible & ((bits & SOME_VISIBLE) != 0)
        masked = masked | ((bits & SOME_MASKED) != 0)
    if P.GOES_BACK:
        visible = visible | sees_hidden
    kind = FULL + tl.max((rows.exists & masked).to(tl.int32), 0) if P.HAS_FULL_TILES else PARTIAL
    return tl.max((rows.exists & visible).to(tl.int32), 0) * kind


@triton.jit
def first_run(kinds: tensor, left: TileRange, P: constexpr) -> tl.tuple:
    """The first full tiles among those that are `left`, and the partial ones that follow."""
    lane = tl.arange(0, P.WINDOW)
    kinds = tl.where(left.start + lane < left.stop, kinds, HIDDEN)
    start = tl.min(tl.where(kinds != HIDDEN, lane, P.WINDOW), 0)
    middle = tl.min(tl.where((lane >= start) & (kinds != FULL), lane, P.WINDOW), 0)
    stop = tl.min(tl.where((lane >= middle) & (kinds != PARTIAL), lane, P.WINDOW), 0)
    start, middle, stop = left.start + start, left.start + middle, left.start + stop
    return TileRange(start, middle), TileRange(middle, stop)


@triton.jit
def key_tiles(entry: BatchEntry, rows: Positions, P: constexpr) -> tl.tuple:
    """By the key ranges alone: the tiles that some row sees, and those that are full."""
    first, stop = _key_range(entry, rows, P)
    sees = rows.exists & (first < stop)
    start = tl.min(tl.where(sees, first, entry.key_count), 0) // P.KEYS
    end = tl.cdiv(tl.max(tl.where(sees, stop, 0), 0), P.KEYS)
    full_start = tl.cdiv(tl.max(tl.where(rows.exists, first, 0), 0), P.KEYS)
    full_stop = tl.min(tl.where(rows.exists, stop, entry.key_count), 0) // P.KEYS
    return TileRange(start, end), TileRange(full_start, full_stop)


@triton.jit
def next_key_run(
    own: Resident, left: TileRange, unmasked: TileRange, sees_hidden: tensor, P: constexpr
) -> tl.tuple:
    """The first run among the key tiles that are `left`. `unmasked` comes from `key_tiles`."""
    if P.SUMMARISED:
        window = left.start + tl.arange(0, P.WINDOW)[None, :]
        run = first_run(classify(own.entry, own.lanes, window, sees_hidden, P), left, P)
    elif P.HAS_FULL_TILES:
        early = left.start < unmasked.start
        middle = tl.minimum(tl.maximum(unmasked.stop, left.start), left.stop)
        middle = tl.where(early, left.start, middle)
        stop = tl.where(early, tl.minimum(unmasked.start, left.stop), left.stop)
        run = TileRange(left.start, middle), TileRange(middle, stop)
    else:
        run = TileRange(left.start, left.start), left
    return run
