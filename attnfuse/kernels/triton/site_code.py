"""The generated functions and constants that a site's forward and backward kernels share."""

import math
from dataclasses import dataclass
from functools import cache, cached_property
from types import ModuleType
from typing import Any, Literal

import torch

from attnfuse.ir.build import exact_in, load
from attnfuse.ir.expr import ONE, TRUE, ZERO, Expr, Operand, apply, const, where
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.program import KEY_TILE, SUMMARY_ROWS, Layout, Site, flat_index
from attnfuse.ir.transforms.packing import Packing, packing
from attnfuse.ir.transforms.temperature import merge_factors
from attnfuse.ir.transforms.visibility import MARGIN, visibility
from attnfuse.ir.traversal import find, substitute, walk
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.triton import lengths, tuning
from attnfuse.kernels.triton.descriptors import WIDEST, TmaLoad
from attnfuse.kernels.triton.facts import Facts
from attnfuse.kernels.triton.fallback import Fallbacks
from attnfuse.kernels.triton.printer import Module, Point, batch_entry, extent, supplied
from attnfuse.kernels.triton.runtime import Static
from attnfuse.kernels.triton.target import Target
from attnfuse.kernels.triton.tuning import Tiles, padded

Side = Literal["by_row", "by_key"]
OTHER: dict[Side, Side] = {"by_row": "by_key", "by_key": "by_row"}
HALVES = (torch.float16, torch.bfloat16)  # fp8 fits both, and converts directly to the first


@dataclass(frozen=True)
class Product:
    """A matrix product's two sides, and the type that holds both without rounding."""

    feature: Expr
    by_row: Expr
    by_key: Expr
    dtype: torch.dtype

    @staticmethod
    def of(dot: Expr, preferred: torch.dtype) -> "Product":
        feature, query, key = dot.args
        exact = [h for h in HALVES if exact_in(query, h) and exact_in(key, h)]
        dtype = preferred if preferred in exact else next(iter(exact), torch.float32)
        return Product(feature, query, key, dtype)


def value_dtype(site: Site) -> torch.dtype:
    """Probabilities are rounded to half precision only for a result that is, too. Times a scale
    for each key, or in a plain sum, they could leave float16's range."""
    if site.dtype == torch.float16 and not site.reducer.normalises:
        return torch.float32
    loads = find(Op.LOAD, site.weight) if site.dtype == torch.float16 else ()
    is_scaled = any(node.kind == "float" and site.key in node.axes for node in loads)
    is_half = site.dtype in HALVES and exact_in(site.value, site.dtype) and not is_scaled
    return site.dtype if is_half else torch.float32


def clamped(x: Expr, size: Expr) -> Expr:
    return x if x is size or x is ZERO else apply(Op.MAX, apply(Op.MIN, x, size), 0)


class SiteCode:
    """The summary is the first buffer after the operands, whether or not there is one."""

    def __init__(self, geometry: Geometry, site: Site, target: Target, summarised: bool) -> None:
        self.site = site = merge_factors(site)
        self.summarised, self.seen = summarised, visibility(site)
        self.score = _repeatable_score(site)
        self.module = module = Module(site.operands, geometry, target)
        lengths.hide(site, module)
        self.products = [Product.of(product, site.dtype) for product in site.products]
        # For a kernel that keeps this side: how it is packed, and what TMA can fetch of the other.
        self.packings: dict[Side, Packing | None] = {}
        self.tma_loads: dict[Side, list[TmaLoad]] = {}
        self.fallbacks = cache(lambda tiles, own: Fallbacks(tiles))

        self.b = b = batch_entry(site.batch)
        self.r, self.k = r, k = Point("rows", site.rows), Point("keys", (site.key,))
        lookups = _lookups(site)
        self.stored = Point("keys", (site.key, *lookups))
        module.define_entry(site.batch, *_counts(site))
        module.define_positions("rows", site.rows, b)
        module.define("lookups", [b, k], lookups or [ZERO])
        bounds = [clamped(x, site.key.size) for x in (self.seen.first, self.seen.stop)]
        module.define("bounds", [b, r], bounds)
        module.define("clearance", [b], const(self.seen.ceiling + MARGIN))
        module.define("sink", [b, r], const(-math.inf) if site.sink is None else site.sink)
        module.define("weight", [b, r, k], site.weight)
        self._define_summary()

    def size(self, feature: Expr) -> int:
        return self.module.ask(Facts.number, feature.size)

    def buffer(self, name: str, dtype: torch.dtype, layout: Layout, *outer: int) -> Operand:
        return self.module.buffer(name, dtype, lambda g: [*outer, *layout.sizes(g.ints)])

    def define_scores(self, score: Expr, unmasked_score: Expr) -> None:
        points = [self.b, self.r, self.k, supplied(*self.site.products)]
        self.module.define("score", points, score)
        self.module.define("unmasked_score", points, unmasked_score)

    def define_tile(self, name: str, point: Point, product: Product, x: Expr) -> None:
        function = self.module.function(name, self.b, point, Point("features", (product.feature,)))
        function.returns(function.tile(x, product.dtype))

    def define_products(self, *kept: Side) -> None:
        """Each product's two sides, for kernels that keep these. The last is that of the values."""
        self.sizes = [self.size(product.feature) for product in self.products]
        for n, product in enumerate(self.products):
            self.define_tile(f"by_row_{n}", self.r, product, product.by_row)
            self.define_tile(f"by_key_{n}", self.stored, product, product.by_key)
        for own in kept:
            self._define_packing(own)
            self._define_tma_loads(own)
        if any(self.packings.values()):
            self.module.define(
                "sequences", [], [self.site.batch[0].size, extent(self.site.batch[1:])]
            )

    def choose(self, work: tuning.Work, tma: bool) -> Tiles:
        name = tuning.entry_name(work, *self._widest_and_half)
        return tuning.choose(self.module.target.architecture, name, tma, self._has_extra_tiles)

    @cached_property
    def _widest_and_half(self) -> tuple[int, bool]:
        widest = max(sum(map(padded, self.sizes[:-1])), self.sizes[-1])
        return widest, all(self.tile_dtype(product) in HALVES for product in self.products)

    @cached_property
    def _has_extra_tiles(self) -> bool:
        site = self.site
        pointwise = walk(site.score, site.weight, stop=lambda node: node.op in (Op.DOT, Op.LOAD))
        return len(site.products) > 1 or any(
            node.op in (Op.LOAD, Op.RANDOM) and site.key in node.axes for node in pointwise
        )

    def tile_dtype(self, product: Product) -> torch.dtype:
        """The widest type in which the kernels multiply this product's sides."""
        return product.dtype

    def product(self, code: ModuleType, n: int, own: Side, tiles: Tiles, **more: Any) -> Static:
        """What the device code knows of a product, in a kernel that keeps the side `own`."""
        size, fetch = self.sizes[n], getattr(code, f"fetch_{OTHER[own]}_{n}", None)
        streamed = padded(size) > min(tiles.step, tiles.width)
        return Static(
            own=getattr(code, f"{own}_{n}"),
            other=getattr(code, f"{OTHER[own]}_{n}"),
            fetch=fetch,
            FETCHED=tiles.other
            * (tiles.tma and fetch is not None and not streamed),  # how many lanes
            SIZE=size,
            STREAMED=streamed,
            STEP=min(padded(size), tiles.step, tiles.width),
            WIDTH=min(padded(size), tiles.width),
            **more,
        )

    def constants(self, code: ModuleType, own: Side, tiles: Tiles) -> dict[str, Any]:
        rows, keys = (tiles.own, tiles.other) if own == "by_row" else (tiles.other, tiles.own)
        # A partial tile is not fetched by TMA, so its addresses take registers.
        slices = (2 if own == "by_row" else 4) if tiles.tma and tiles.other >= 64 else 1
        return {
            "earlier": getattr(code, f"earlier_{own}", None),
            "ROWS": rows,
            "KEYS": keys,
            "SLICE": tiles.other // slices,
            "WINDOW": tuning.WINDOW if own == "by_row" else min(tuning.WINDOW, 1024 // rows),
            "SUMMARISED": self.summarised,
            # Whether a tile is full depends on all its rows, so an invariant site has none.
            "HAS_FULL_TILES": (self.summarised or self.seen.summary is None)
            and not self.site.invariant,
            "GOES_BACK": self.seen.ceiling > -math.inf,
            "WEIGHTED": self.site.weight is not ONE,
        }

    def axes(self, side: Side) -> tuple[Expr, ...]:
        return self.site.rows if side == "by_row" else (self.site.key,)

    def _define_packing(self, own: Side) -> None:
        axes, batch = self.axes(own), self.site.batch
        self.packings[own] = packed = packing(self.site, axes[0]) if axes else None
        if packed is not None:
            function = self.module.function(f"earlier_{own}", "index")
            function.unflatten(batch[:1])
            lanes = clamped(packed.before, packed.total) * extent(axes[1:])
            function.returns(function(lanes))

    def _define_tma_loads(self, own: Side) -> None:
        """A kernel takes two descriptors, as the last of `args`: of the first product and the last.
        What lies past a ragged batch's count may be NaN, so that needs masked loads."""
        site, other, self.tma_loads[own] = self.site, OTHER[own], []
        if site.query_count is not None or site.key_count is not None or not self.axes(other):
            return
        axis, *inner = self.axes(other)
        if not all(self.module.ask(Facts.is_one, one.size) for one in inner):
            return
        loads = {}
        for n in (0, len(self.products) - 1):
            product = self.products[n]
            element = substitute(getattr(product, other), dict.fromkeys(inner, ZERO))
            load = TmaLoad.of(element, axis, product.feature)
            if (
                load is None
                or element.value.dtype != product.dtype
                or not 0 < self.sizes[n] <= WIDEST
            ):
                return
            loads[n] = load
        for slot, (n, load) in enumerate(loads.items(), -2):
            function = self.module.function(f"fetch_{other}_{n}", self.b, "start")
            at = [f"{function(load.element.args[dim])}.to(tl.int32)" for dim in load.outer]
            function.returns(f"args[{slot}].load([{', '.join([*at, 'start', '0'])}])")
        self.tma_loads[own] = list(loads.values())

    def _define_summary(self) -> None:
        summary = self.seen.summary
        buffer = self.module.buffer(
            "summary", torch.uint8, lambda g: [] if summary is None else summary.shape(g.ints)
        )
        self.module.varying_strides.add(buffer)
        if summary is not None and self.summarised:
            share = (extent(summary.rows) + (SUMMARY_ROWS - 1)) // SUMMARY_ROWS
            block = flat_index(summary.rows) // share
            entry = load(buffer, flat_index(summary.batch), block, summary.key // KEY_TILE)
            self.module.define("summary", [self.b, self.r, self.k], entry)


def _repeatable_score(site: Site) -> Expr:
    """The score of a partial tile. A full tile leaves out the rounding after an added mask, and
    backward may take it as partial, so an unmasked key must get the same number in both."""

    def roundings(x: Expr) -> int:
        return sum(node.op in ROUNDINGS and Op.DOT in node.ops for node in walk(x))

    seen = visibility(site)
    if site.stats is None or roundings(site.score) == roundings(seen.unmasked_score):
        return site.score
    unmasked = TRUE if seen.summary is None else seen.summary.unmasked
    in_range = (site.key >= seen.first) & (site.key < seen.stop)
    return where(in_range & unmasked, seen.unmasked_score, site.score)


def _counts(site: Site) -> list[Expr]:
    sizes = [one.size for one in site.rows]
    if site.query_count is not None:
        sizes[0] = clamped(site.query_count, sizes[0])
    keys = site.key.size if site.key_count is None else clamped(site.key_count, site.key.size)
    return [math.prod(sizes, start=const(1)), keys]


def _lookups(site: Site) -> list[Expr]:
    """The integers, such as page ids, that are loaded for each key to find its K and V."""
    sides = [site.value, *(dot.args[2] for dot in site.products)]
    indices = [index for node in find(Op.LOAD, *sides) for index in node.args]
    outermost = walk(*indices, stop=lambda node: node.op == Op.LOAD)
    loads = [node for node in outermost if node.op == Op.LOAD and node.kind == "int"]
    return [node for node in loads if node.axes - set(site.batch) == {site.key}]
