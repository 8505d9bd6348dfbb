"""What the forward and backward kernels share: tiles, their products, and which ones to visit.

A tile is hidden, full (no mask applies) or partial. Kernels visit *runs*: some full tiles, then
some partial ones. Each kind has a counted loop with no branch in it, which Triton can pipeline.
"""

import triton
import triton.language as tl

from attnfuse.ir import program

HIDDEN, FULL, PARTIAL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
KEY_TILE = tl.constexpr(program.KEY_TILE)
SOME_VISIBLE, SOME_MASKED = tl.constexpr(program.SOME_VISIBLE), tl.constexpr(program.SOME_MASKED)


@triton.jit
def own_rows(a: tl.tuple, row_tiles: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """This program's batch entry and first row. Late rows go first: they see the most keys."""
    first_row = (row_tiles - 1 - tl.program_id(0) % row_tiles) * P.ROWS
    return P.entry(a, tl.program_id(0) // row_tiles), first_row


@triton.jit
def lanes(index: tl.tensor, count: tl.tensor, WHOLE: tl.constexpr) -> tl.tuple:
    """Positions on one axis. If they are known to exist, their loads compile without a mask."""
    if WHOLE:  # noqa: SIM108
        exists = tl.full(index.shape, 1, tl.int1)
    else:
        exists = index < count
    return exists, index


@triton.jit
def features(
    start: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr, WHOLE: tl.constexpr
) -> tl.tuple:
    return lanes(start + tl.arange(0, WIDTH)[None, :], SIZE, WHOLE)


@triton.jit
def look_up(
    a: tl.tuple, b: tl.tuple, tile: tl.tensor, key_count: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """A tile's page ids. Loops fetch them a tile early, so K and V wait for no other load."""
    key = tile * P.KEYS + tl.arange(0, P.KEYS)[:, None]
    return P.lookups(a, b, lanes(key, key_count, False))


@triton.jit
def _hold(a: tl.tuple, b: tl.tuple, own: tl.tuple, P: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    X: tl.constexpr = P.products[N]
    if X.STREAMED:
        tile = tl.program_id(0)  # a placeholder
    else:
        tile = X.own(a, b, own, features(0, X.SIZE, X.STEP, X.SIZE == X.STEP))
    return tile


@triton.jit
def hold(a: tl.tuple, b: tl.tuple, own: tl.tuple, P: tl.constexpr) -> tl.tuple:
    """This program's side of each product, which stays on chip unless it is too wide."""
    held = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS):
        held = held + (_hold(a, b, own, P, n),)
    return held


@triton.jit
def _multiply(
    a: tl.tuple,
    b: tl.tuple,
    own: tl.tuple,
    other: tl.tuple,
    held: tl.tensor,
    P: tl.constexpr,
    N: tl.constexpr,
) -> tl.tuple:
    X: tl.constexpr = P.products[N]
    if X.STREAMED:
        product = tl.zeros((own[0].shape[0], other[0].shape[0]), tl.float32)
        for start in range(0, X.SIZE, X.STEP):
            f = features(start, X.SIZE, X.STEP, X.SIZE % X.STEP == 0)
            left, right = X.own(a, b, own, f), X.other(a, b, other, f)
            product = tl.dot(left, tl.trans(right), product, input_precision=P.PRECISION)
        tile = X.other(a, b, other, features(tl.program_id(1) * X.WIDTH, X.SIZE, X.WIDTH, False))
    else:
        tile = X.other(a, b, other, features(0, X.SIZE, X.STEP, X.SIZE == X.STEP))
        product = tl.dot(held, tl.trans(tile), input_precision=P.PRECISION)
    return product, tile


@triton.jit
def multiply(
    a: tl.tuple, b: tl.tuple, own: tl.tuple, other: tl.tuple, held: tl.tuple, P: tl.constexpr
) -> tl.tuple:
    """Each product as [own, other], and for gradients its other side as [other, features]."""
    products = ()  # type: tl.tuple
    tiles = ()  # type: tl.tuple
    for n in tl.static_range(P.PRODUCTS):
        pair = _multiply(a, b, own, other, held[n], P, n)
        products = products + (pair[0],)
        tiles = tiles + (pair[1],)
    return products, tiles


@triton.jit
def needs_hidden_keys(a: tl.tuple, r: tl.tuple, top: tl.tensor, P: tl.constexpr) -> tl.tensor:
    """The rows whose maximum is too low to make hidden keys vanish."""
    return r[0] & (top <= P.clearance(a))


@triton.jit
def _bounds(
    a: tl.tuple, b: tl.tuple, r: tl.tuple, key_count: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    first, stop = P.bounds(a, b, r)
    shape: tl.constexpr = r[0].shape
    return tl.broadcast_to(first, shape), tl.broadcast_to(tl.minimum(stop, key_count), shape)


@triton.jit
def classify(
    a: tl.tuple,
    b: tl.tuple,
    r: tl.tuple,
    tile: tl.tensor,
    key_count: tl.tensor,
    sees_hidden: tl.tensor,
    P: tl.constexpr,
) -> tl.tensor:
    """The kind of each of P.WINDOW tiles. Dimension 0 of `r` runs over a tile's rows, and
    dimension 1 of either `r` or `tile` over the tiles. `sees_hidden` rows see every key."""
    start = tile * P.KEYS
    first, stop = _bounds(a, b, r, key_count, P)
    visible = (tl.maximum(first, start) < stop) & (first < start + P.KEYS)
    masked = (start < first) | (stop < start + P.KEYS)
    if P.SUMMARISED:
        bits = P.summary(a, b, r, lanes(start, key_count, False))
        for offset in tl.static_range(KEY_TILE, P.KEYS, KEY_TILE):
            bits = bits | P.summary(a, b, r, lanes(start + offset, key_count, False))
        visible = visible & ((bits & SOME_VISIBLE) != 0)
        masked = masked | ((bits & SOME_MASKED) != 0)
    if P.GOES_BACK:
        visible = visible | sees_hidden
    some_visible = tl.max((r[0] & visible).to(tl.int32), 0)
    if P.HAS_FULL_TILES:  # noqa: SIM108
        kind = FULL + tl.max((r[0] & masked).to(tl.int32), 0)
    else:
        kind = PARTIAL
    return some_visible * kind


@triton.jit
def first_run(kinds: tl.tensor, base: tl.tensor, end: tl.tensor, P: tl.constexpr) -> tl.tuple:
    """Full tiles [start, middle) and partial ones [middle, stop) in the window at `base`."""
    lane = tl.arange(0, P.WINDOW)
    kinds = tl.where(base + lane < end, kinds, HIDDEN)
    start = tl.min(tl.where(kinds != HIDDEN, lane, P.WINDOW), 0)
    middle = tl.min(tl.where((lane >= start) & (kinds != FULL), lane, P.WINDOW), 0)
    stop = tl.min(tl.where((lane >= middle) & (kinds != PARTIAL), lane, P.WINDOW), 0)
    return base + start, base + middle, base + stop


@triton.jit
def key_tiles(
    a: tl.tuple, b: tl.tuple, r: tl.tuple, key_count: tl.tensor, P: tl.constexpr
) -> tl.tuple:
    """By the key ranges alone: the tiles that some row sees, and those that all see whole."""
    first, stop = _bounds(a, b, r, key_count, P)
    sees = r[0] & (first < stop)
    start = tl.min(tl.where(sees, first, key_count), 0) // P.KEYS
    end = tl.cdiv(tl.max(tl.where(sees, stop, 0), 0), P.KEYS)
    open_start = tl.cdiv(tl.max(tl.where(r[0], first, 0), 0), P.KEYS)
    open_end = tl.min(tl.where(r[0], stop, key_count), 0) // P.KEYS
    return start, end, (open_start, open_end)


@triton.jit
def next_key_run(
    a: tl.tuple,
    b: tl.tuple,
    r: tl.tuple,
    tile: tl.tensor,
    end: tl.tensor,
    whole: tl.tuple,
    key_count: tl.tensor,
    sees_hidden: tl.tensor,
    P: tl.constexpr,
) -> tl.tuple:
    """The first run of key tiles in [tile, end). `whole` comes from `key_tiles`."""
    if P.SUMMARISED:
        window = tile + tl.arange(0, P.WINDOW)[None, :]
        run = first_run(classify(a, b, r, window, key_count, sees_hidden, P), tile, end, P)
    elif P.HAS_FULL_TILES:
        early = tile < whole[0]
        middle = tl.where(early, tile, tl.minimum(tl.maximum(whole[1], tile), end))
        run = (tile, middle, tl.where(early, tl.minimum(whole[0], end), end))
    else:
        run = (tile, tile, end)
    return run
