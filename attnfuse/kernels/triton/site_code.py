"""The generated functions and constants that a site's forward and backward kernels share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from triton.runtime.errors import OutOfResources

from attnfuse.ir.build import exact_in, load
from attnfuse.ir.expr import ONE, ZERO, Expr, apply, const
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import KEY_TILE, SUMMARY_ROWS, Site, flat_index
from attnfuse.ir.transforms.visibility import MARGIN, visibility
from attnfuse.ir.traversal import find, walk
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Unavailable
from attnfuse.kernels.triton import runtime, tuning
from attnfuse.kernels.triton.printer import NARROW, Module, Point, batch_entry, extent, supplied
from attnfuse.kernels.triton.runtime import Launch, Static
from attnfuse.kernels.triton.target import Target
from attnfuse.kernels.triton.tuning import Tiles, padded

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
    for each key, they could leave float16's range."""
    loads = find(Op.LOAD, site.weight) if site.dtype == torch.float16 else ()
    is_scaled = any(node.kind == "float" and site.key in node.axes for node in loads)
    is_half = site.dtype in HALVES and exact_in(site.value, site.dtype) and not is_scaled
    return site.dtype if is_half else torch.float32


def clamped(x: Expr, size: Expr) -> Expr:
    return x if x is size or x is ZERO else apply(Op.MAX, apply(Op.MIN, x, size), 0)


class SiteCode:
    """The summary is the first buffer after the operands, whether or not there is one."""

    def __init__(self, site: Site, geometry: Geometry, target: Target, summarised: bool) -> None:
        self.site, self.geometry, self.summarised = site, geometry, summarised
        self.module = module = Module(site.operands, geometry, target)
        self.seen = seen = visibility(site)
        self.entries, self.rows, self.keys = (
            math.prod(map(geometry.size, axes)) for axes in (site.batch, site.rows, [site.key])
        )
        if max(self.entries, self.rows, self.keys) >= NARROW:
            raise Unavailable("an axis of this attention is too long for the Triton kernels")
        self.products: list[Product] = []

        self.b = b = batch_entry(site.batch)
        self.r, self.k = r, k = Point("rows", site.rows), Point("keys", (site.key,))
        lookups = _lookups(site)
        self.stored = Point("keys", (site.key, *lookups))
        module.define_entry(site.batch, *_counts(site))
        module.define_positions("rows", site.rows, b)
        module.define("lookups", [b, k], lookups or [ZERO])
        module.define(
            "bounds", [b, r], [clamped(x, site.key.size) for x in (seen.first, seen.stop)]
        )
        module.define("clearance", [b], const(seen.ceiling + MARGIN))
        module.define("sink", [b, r], const(-math.inf) if site.sink is None else site.sink)
        module.define("weight", [b, r, k], site.weight)
        self._define_summary()

    def define_scores(self) -> None:
        for product in self.site.products:
            self.define_product(Product.of(product, self.site.dtype))
        points = [self.b, self.r, self.k, supplied(*self.site.products)]
        for name, score in (
            ("score", self.site.score),
            ("unmasked_score", self.seen.unmasked_score),
        ):
            self.module.define(name, points, score)

    def define_tile(
        self, name: str, point: Point, feature: Expr, x: Expr, dtype: torch.dtype
    ) -> None:
        function = self.module.function(name, self.b, point, Point("features", (feature,)))
        function.returns(function.tile(x, dtype))

    def define_product(self, product: Product) -> None:
        n, feature, dtype = len(self.products), product.feature, product.dtype
        self.define_tile(f"by_row_{n}", self.r, feature, product.by_row, dtype)
        self.define_tile(f"by_key_{n}", self.stored, feature, product.by_key, dtype)
        self.products.append(product)

    def choose(self, work: tuning.Work, dtypes: Sequence[torch.dtype]) -> Tiles:
        site, size = self.site, self.geometry.size
        widths = [sum(padded(size(dot.args[0])) for dot in site.products), size(site.feature)]
        pointwise = walk(site.score, site.weight, stop=lambda node: node.op in (Op.DOT, Op.LOAD))
        extra_tiles = len(site.products) > 1 or any(
            node.op in (Op.LOAD, Op.RANDOM) and site.key in node.axes for node in pointwise
        )
        half = torch.float32 not in dtypes
        return tuning.choose(self.module.target.architecture, work, max(widths), half, extra_tiles)

    def product(self, code: ModuleType, n: int, own: str, tiles: Tiles, **more: Any) -> Static:
        """What the device code knows of a product, in a kernel that keeps the side `own`."""
        size = self.geometry.size(self.products[n].feature)
        other = "by_key" if own == "by_row" else "by_row"
        return Static(
            own=getattr(code, f"{own}_{n}"),
            other=getattr(code, f"{other}_{n}"),
            SIZE=size,
            STREAMED=padded(size) > min(tiles.step, tiles.width),
            STEP=min(padded(size), tiles.step, tiles.width),
            WIDTH=min(padded(size), tiles.width),
            **more,
        )

    def flags(self) -> dict[str, Any]:
        return {
            "PRODUCTS": len(self.products),
            "SUMMARISED": self.summarised,
            # Whether a tile is full depends on all its rows, so an invariant site has none.
            "HAS_FULL_TILES": (self.summarised or self.seen.summary is None)
            and not self.site.invariant,
            "GOES_BACK": self.seen.ceiling > -math.inf,
            "WEIGHTED": self.site.weight is not ONE,
        }

    def _define_summary(self) -> None:
        summary = self.seen.summary
        shape = [] if summary is None else summary.shape(self.geometry.ints)
        buffer = self.module.buffer("summary", torch.uint8, shape)
        if summary is not None and self.summarised:
            rows = extent(summary.rows)
            block = flat_index(summary.rows) // ((rows + (SUMMARY_ROWS - 1)) // SUMMARY_ROWS)
            entry = load(buffer, flat_index(summary.batch), block, summary.key // KEY_TILE)
            self.module.define("summary", [self.b, self.r, self.k], entry)


def run_first_that_fits(
    candidates: list[Tiles], launches: Callable[[Tiles], Sequence[Launch]], device: torch.device
) -> None:
    """Tiles that want too much shared memory fail before they run, and leave the list."""
    while True:
        left = candidates.copy()  # another thread may be doing the same
        try:
            return runtime.run(launches(left[0]), device)
        except OutOfResources:
            if len(left) == 1:
                raise
            candidates[:] = left[1:]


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
