"""The backward pass: its generated code and its two launches."""

import math
from collections.abc import Sequence
from functools import cache, partial

import torch
import triton.language as tl
from torch import Tensor

from attnfuse.ir.build import given, load
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.integers import are_disjoint
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.transforms import derivative as d
from attnfuse.ir.transforms.derivative import Term
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import DOMINANT_WEIGHT, Tensors
from attnfuse.kernels.triton import runtime, tuning
from attnfuse.kernels.triton.aliasing import is_one_to_one
from attnfuse.kernels.triton.device import backward
from attnfuse.kernels.triton.printer import Function, Point, supplied
from attnfuse.kernels.triton.runtime import Launch, SlotFiller, Static
from attnfuse.kernels.triton.site_code import Product, SiteCode, run_first_that_fits, value_dtype
from attnfuse.kernels.triton.target import Target, fp32_precision
from attnfuse.kernels.triton.tuning import Tiles, padded

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_LONG_SUM = 256  # addends to an element, from which their rounding in float32 would show


class GradientLauncher:
    """The forward pass has verified the indices, and they are clamped here all the same."""

    def __init__(
        self, site: Site, geometry: Geometry, target: Target, wanted: tuple[Operand, ...]
    ) -> None:
        self.variant = cache(partial(Backward, site, geometry, target, wanted))
        self.uses_atomics = self.variant(visibility(site).summary is not None).uses_atomics

    def __call__(
        self,
        tensors: Tensors,
        summary: Tensor | None,
        stats: Tensor,
        d_out: Tensor,
        delta: Tensor,
        results: Tensors,
    ) -> None:
        variant = self.variant(summary is not None)
        sums = [result.to(dtype) for result, dtype in zip(results, variant.sum_dtypes)]
        variant.run([*tensors, summary, stats, d_out, delta, *sums])
        for result, total in zip(results, sums):
            if total is not result:
                result.copy_(total)


class Backward(SiteCode):
    """Its tensors are the operands, the summary, stats, d_out, delta and the gradients."""

    def __init__(
        self,
        site: Site,
        geometry: Geometry,
        target: Target,
        wanted: tuple[Operand, ...],
        summarised: bool,
    ) -> None:
        super().__init__(site, geometry, target, summarised)
        self._derivative = found = d.derivative(site, frozenset(wanted))
        # For each kernel, the terms that start from its sum for each product.
        self._sides = {"by_row": (*found.queries, ()), "by_key": (*found.keys, found.value)}
        groups = (found.score, found.sink, *self._sides["by_row"], *self._sides["by_key"])
        self._loads = [term.load for group in groups for term in group]
        self.uses_atomics = False
        self._define_inputs()
        shapes = dict(zip(site.operands, geometry.shapes))
        self.sum_dtypes = [self._sum_dtype(operand, shapes[operand]) for operand in wanted]
        self._gradients = {
            operand: self.module.buffer(f"d {operand.name}", dtype, shapes[operand])
            for operand, dtype in zip(wanted, self.sum_dtypes)
        }
        self._define_cotangents()
        self.source = self.module.source()
        self._code, self._arguments = runtime.load(self.source), SlotFiller(self.module)
        self._static = cache(self._make_static)

        tiles = self.choose("backward", [self._gradient_dtype(p) for p in self.products])
        due = {"by_row": any((*found.queries, found.score, found.sink))}
        due["by_key"] = self.keys > 0 and any(self._sides["by_key"])
        self.candidates = {own: tuning.fallbacks(tiles) for own in due if due[own]}

    def run(self, tensors: Sequence[Tensor | None]) -> None:
        if self.entries and self.rows:
            for own, candidates in self.candidates.items():
                launches = partial(self.launches, tensors, own)
                run_first_that_fits(candidates, launches, self.geometry.device)

    def launches(self, tensors: Sequence[Tensor | None], own: str, tiles: Tiles) -> list[Launch]:
        by_row = own == "by_row"
        count = -(-(self.rows if by_row else self.keys) // tiles.own)
        wanted = [p for p, terms in zip(self.products, self._sides[own]) if terms]
        sizes = [self.geometry.size(product.feature) for product in wanted]
        parts = max([1, *(-(-size // min(padded(size), tiles.width)) for size in sizes)])
        static = self._static(own, tiles, fp32_precision(self.module.target))
        kernel = backward.row_gradients if by_row else backward.key_gradients
        arguments = (self._arguments(tensors), count, static)
        return [Launch(kernel, (self.entries * count, parts), arguments, tiles.options)]

    def _sum_dtype(self, operand: Operand, shape: Sequence[int]) -> torch.dtype:
        """An entry of a small table, such as a relative bias, sums too many terms for float32."""
        scored = any(term.load.value == operand for term in self._derivative.score)
        long = self.entries * self.rows * self.keys >= _LONG_SUM * math.prod(shape)
        return torch.float64 if scored and long else torch.float32

    def _gradient_dtype(self, product: Product) -> torch.dtype:
        return product.dtype if product.dtype == self.site.dtype else torch.float32

    def _make_static(self, own: str, tiles: Tiles, precision: str) -> Static:
        products = tuple(
            self.product(
                self._code,
                n,
                own,
                tiles,
                WANTED=bool(terms),
                GRADIENT_DTYPE=_DTYPES[self._gradient_dtype(product)],
                add_terms=getattr(self._code, f"add_{own}_{n}", None),
            )
            for n, (product, terms) in enumerate(zip(self.products, self._sides[own]))
        )
        rows, keys = (tiles.own, tiles.other) if own == "by_row" else (tiles.other, tiles.own)
        return Static(
            self._code,
            products=products,
            ROWS=rows,
            KEYS=keys,
            WINDOW=tuning.WINDOW,
            PRECISION=precision,
            DOMINANT_WEIGHT=DOMINANT_WEIGHT,
            SINK_TERMS=bool(self._derivative.sink),
            SCORE_TERMS=bool(self._derivative.score),
            **self.flags(),
        )

    def _define_inputs(self) -> None:
        site, module, ints = self.site, self.module, self.geometry.ints
        assert site.stats is not None
        shape, index = site.stats.sizes(ints), site.stats.index
        stats = module.buffer("stats", torch.float32, [2, *shape])
        d_out = load(module.buffer("d_out", site.dtype, site.out.sizes(ints)), *site.out.index)
        delta = module.buffer("delta", torch.float32, [2, *shape])
        function = module.function("stats", self.b, self.r)
        numbers = [load(buffer, half, *index) for buffer in (stats, delta) for half in (0, 1)]
        spread = [f"primitives.spread({function(x)}, rows.exists)" for x in numbers]
        function.returns(f"RowStats({', '.join(spread)})")
        self.define_scores()
        self.define_product(Product(site.feature, d_out, site.value, value_dtype(site)))

    def _define_cotangents(self) -> None:
        found, b, r, k = self._derivative, self.b, self.r, self.k
        seeds = supplied(*self.site.products, given("d_weights"), d.D_SCORE, d.D_WEIGHT)
        for name, d_dots in (("d_dots", found.d_dots), ("unmasked_d_dots", found.unmasked_d_dots)):
            function = self.module.function(name, b, r, k, seeds)
            function.returns([function.tile(x, torch.float32) for x in d_dots])
        self._define_terms("add_score_terms", found.score, r, k, seeds)
        self._define_terms("add_sink_terms", found.sink, r, supplied(d.D_SINK))
        for n, product in enumerate(self.products):
            f, is_value = Point("features", (product.feature,)), n == len(self.site.products)
            by_row, by_key = (self._sides[own][n] for own in ("by_row", "by_key"))
            seed = d.D_VALUE if is_value else d.D_KEY
            self._define_terms(f"add_by_row_{n}", by_row, r, f, supplied(d.D_QUERY))
            self._define_terms(f"add_by_key_{n}", by_key, self.stored, f, supplied(seed))

    def _define_terms(self, name: str, terms: Sequence[Term], *points: Point) -> None:
        """The masked points are the dimensions of the tile, in order."""
        if terms:
            function = self.module.function(name, self.b, *points)
            for term in terms:
                self._add(function, term, [point for point in points if point.masked])

    def _add(self, function: Function, term: Term, dimensions: Sequence[Point]) -> None:
        place = load(self._gradients[term.load.value], *term.load.args)
        mask = function.exists()
        amount = function.let(f"tl.where({mask}, {function(term.amount)}, 0.0)")
        for dim, point in enumerate(dimensions):
            if place.axes.isdisjoint(point.nodes):  # one element for all these lanes
                amount = function.let(f"tl.sum({amount}, {dim}, keep_dims=True)")
                mask = function.let(f"tl.max({mask}.to(tl.int32), {dim}, keep_dims=True) != 0")
        address = f"primitives.spread({function.address(place)}, {mask})"
        axes = [x for point in (self.b, *dimensions) for x in point.nodes if x.op == Op.AXIS]
        if self._is_alone(term.load, axes):
            function.do(f"tl.store({address}, {amount}, {mask})")
        else:
            self.uses_atomics = True
            function.do(f'tl.atomic_add({address}, {amount}, {mask}, sem="relaxed")')

    def _is_alone(self, element: Expr, axes: Sequence[Expr]) -> bool:
        geometry = self.module.geometry
        meetings = sum(not are_disjoint(element, other, geometry.ints) for other in self._loads)
        return meetings == 1 and is_one_to_one(element, axes, geometry)
