"""The backward pass: its generated code and its two launches."""

import math
from collections.abc import Sequence
from functools import cache, partial

import torch
import triton.language as tl
from torch import Tensor

from attnfuse.ir.build import convert, given, load
from attnfuse.ir.expr import ONE, Expr, Operand, const
from attnfuse.ir.integers import are_disjoint
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.reductions import KEY, NOISE, OF_RESULT, SCORE, WEIGHED
from attnfuse.ir.transforms import derivative as d
from attnfuse.ir.transforms.derivative import Term
from attnfuse.ir.transforms.temperature import split_temperature
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import substitute
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Seeds, Tensors, relative_noise
from attnfuse.kernels.triton import runtime
from attnfuse.kernels.triton.aliasing import is_one_to_one
from attnfuse.kernels.triton.device import backward
from attnfuse.kernels.triton.facts import Facts
from attnfuse.kernels.triton.printer import Function, Point, supplied
from attnfuse.kernels.triton.runtime import Launch, Static
from attnfuse.kernels.triton.schedule import Schedule, are_aligned, descriptors
from attnfuse.kernels.triton.site_code import HALVES, Product, Side, SiteCode, value_dtype
from attnfuse.kernels.triton.target import Target, fp32_precision
from attnfuse.kernels.triton.tuning import Tiles, padded

_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_TF32_NOISE = 2.0**-9
_LONG_SUM = 256  # addends to an element, from which their rounding in float32 would show


class GradientLauncher:
    """The forward pass has verified the indices, and they are clamped here all the same."""

    def __init__(
        self, site: Site, geometry: Geometry, target: Target, wanted: tuple[Operand, ...]
    ) -> None:
        self._variant = cache(partial(Backward, geometry, site, target, wanted))
        self.uses_atomics = bool(self._variant(visibility(site).summary is not None).code.shared)

    def __call__(self, tensors: Tensors, summary: Tensor | None, seeds: Seeds) -> list[Tensor]:
        return self._variant(summary is not None).run(tensors, summary, seeds)


class Backward(Schedule):
    def __init__(
        self,
        geometry: Geometry,
        site: Site,
        target: Target,
        wanted: tuple[Operand, ...],
        summarised: bool,
    ) -> None:
        self.code, facts = runtime.printed(BackwardCode, geometry, site, target, wanted, summarised)
        super().__init__(self.code, facts)
        self._target, self._wanted = target, wanted
        sides: list[Side] = (
            ["by_row", "by_key"] if self.keys and any(self.code.terms["by_key"]) else ["by_row"]
        )
        self._tma_loads = (
            {own: self.tma_loads(own) for own in sides} if self.entries and self.rows else {}
        )
        self._allocators = []
        for operand, buffer in self.code.gradients.items():
            shape = facts.layout(operand)[0]
            is_covered = (
                self._tma_loads and self.keys and self.code.covers(operand, geometry, shape)
            )
            allocate = torch.empty if is_covered else torch.zeros
            self._allocators.append(
                partial(allocate, shape, dtype=buffer.dtype, device=self.device)
            )

    def run(self, operands: Tensors, summary: Tensor | None, seeds: Seeds) -> list[Tensor]:
        out, stats, d_out, d_stats = seeds
        gradients = [allocate() for allocate in self._allocators]
        rows = stats.new_empty(len(self.code.site.reducer.slopes.row_values), *stats.shape[1:])
        tensors = [*operands, summary, out, stats, d_out, d_stats, rows, *gradients]
        for own, loads in self._tma_loads.items():
            tiles = self.code.choose("backward", are_aligned(loads, tensors))
            launches = partial(self.launches, tensors, own)
            self.code.fallbacks(tiles, own).run(launches, self.device)
        return [gradient.to(operand.dtype) for gradient, operand in zip(gradients, self._wanted)]

    def launches(self, tensors: Sequence[Tensor | None], own: Side, tiles: Tiles) -> list[Launch]:
        programs, count, packed = self.tiling(own, tiles.own)
        sizes = [size for size, terms in zip(self.code.sizes, self.code.terms[own]) if terms]
        parts = max([1, *(-(-size // min(padded(size), tiles.width)) for size in sizes)])
        static = self.code.static(own, tiles, fp32_precision(self._target), packed)
        kernel = backward.row_gradients if own == "by_row" else backward.key_gradients
        fetched = descriptors(self._tma_loads[own], tensors, tiles)
        return [
            Launch(
                kernel,
                (programs, parts),
                (self.arguments(tensors), *fetched, count, static),
                tiles.options,
            )
        ]


class BackwardCode(SiteCode):
    """Its tensors: the operands, the summary, the four seeds, the rows' values, the gradients."""

    def __init__(
        self,
        geometry: Geometry,
        site: Site,
        target: Target,
        wanted: tuple[Operand, ...],
        summarised: bool,
    ) -> None:
        super().__init__(geometry, site, target, summarised)
        self._derivative = found = d.derivative(self.site, frozenset(wanted))
        # For each kernel, the terms that start from its sum for each product.
        self.terms = {"by_row": (*found.queries, ()), "by_key": (*found.keys, found.value)}
        self._define_inputs()
        self._define_slopes()
        self._define_cotangents()
        groups = self._groups()
        # Each term's element, and the axes of the points that add to it.
        self._places = [
            (
                term.load,
                tuple(x for p in (self.b, *points) if p.field for x in p.nodes if x.op == Op.AXIS),
            )
            for _, terms, points in groups
            for term in terms
        ]
        # The operands some element of which has several addends.
        self.shared = {
            place[0].value for place in self._places if not self.module.ask(self._is_alone, place)
        }
        self.gradients = {operand: self._define_gradient(operand) for operand in wanted}
        for name, terms, points in groups:
            if terms:
                function = self.module.function(name, self.b, *points)
                for term in terms:
                    self._add(function, term, [point for point in points if point.masked])
        self.source = self.module.source()
        self._code, self.static = runtime.load(self.source), cache(self._make_static)

    def covers(self, operand: Operand, geometry: Geometry, shape: Sequence[int]) -> bool:
        """Whether every element of a gradient is stored. Ragged and hidden tiles are skipped."""
        is_ragged = self.site.query_count is not None or self.site.key_count is not None
        if is_ragged or operand in self.shared or self._is_scored(operand):
            return False
        stored = [
            math.prod(map(geometry.size, axes)) for x, axes in self._places if x.value == operand
        ]
        return sum(stored) == math.prod(shape)

    def tile_dtype(self, product: Product) -> torch.dtype:
        return product.dtype if product.dtype == self.site.dtype else torch.float32

    def _is_scored(self, operand: Operand) -> bool:
        return any(term.load.value == operand for term in self._derivative.score)

    def _is_alone(self, facts: Facts, place: tuple[Expr, tuple[Expr, ...]]) -> bool:
        (element, axes), ints = place, facts.geometry.ints
        meetings = sum(not are_disjoint(element, other, ints) for other, _ in self._places)
        tokens = [packed.token for packed in self.packings.values() if packed is not None]
        return meetings == 1 and is_one_to_one(element, axes, facts.geometry, tokens)

    def _sums_many(self, facts: Facts, operand: Operand) -> bool:
        """An entry of a small table, such as a relative bias, sums too many terms for float32."""
        scores = math.prod(
            map(facts.geometry.size, (*self.site.batch, *self.site.rows, self.site.key))
        )
        return scores >= _LONG_SUM * math.prod(facts.layout(operand)[0])

    def _define_gradient(self, operand: Operand) -> Operand:
        dtype, position = torch.float32, self.site.operands.index(operand)
        if operand not in self.shared and operand.dtype in HALVES:
            dtype = operand.dtype
        elif self._is_scored(operand) and self.module.ask(self._sums_many, operand):
            dtype = torch.float64
        return self.module.buffer(f"d {operand.name}", dtype, lambda g: g.shapes[position])

    def _make_static(self, own: Side, tiles: Tiles, precision: str, packed: bool) -> Static:
        code, found = self._code, self._derivative
        products = tuple(
            self.product(
                code,
                n,
                own,
                tiles,
                WANTED=bool(terms),
                GRADIENT_DTYPE=_DTYPES[self.tile_dtype(product)],
                add_terms=getattr(code, f"add_{own}_{n}", None),
            )
            for n, (product, terms) in enumerate(zip(self.products, self.terms[own]))
        )
        return Static(
            code,
            products=products,
            PRODUCTS=len(products),
            PACKED=packed,
            PRECISION=precision,
            NOISE=max(relative_noise(self.site), _TF32_NOISE * (precision == "tf32")),
            READS_RESULT=self.site.reducer.reads_result,
            SINK_TERMS=bool(found.sink),
            SCORE_TERMS=bool(found.score),
            VISITS_KEYS=any((*found.queries, found.score)),
            **self.constants(code, own, tiles),
        )

    def _define_inputs(self) -> None:
        site, module, b, r, single = self.site, self.module, self.b, self.r, torch.float32
        assert site.stats is not None
        out = load(self.buffer("out", site.result_dtype, site.out), *site.out.index)
        reducer, slopes, index = site.reducer, site.reducer.slopes, site.stats.index

        def stacked(name: str, nodes: Sequence[Expr]) -> dict[Expr, Expr]:
            assert site.stats is not None
            buffer = self.buffer(name, single, site.stats, len(nodes))
            return {node: load(buffer, n, *index) for n, node in enumerate(nodes)}

        seeds = stacked("stats", reducer.stored)
        d_out = load(self.buffer("d_out", site.dtype, site.out), *site.out.index)
        seeds |= stacked("d_stats", reducer.d_stored)
        kept = stacked("rows", slopes.row_names)
        for function, numbers in (
            (
                module.function("row_values", b, r, supplied(OF_RESULT, NOISE)),
                [substitute(x, seeds) for x in slopes.row_values],
            ),
            (module.function("stats", b, r), list(kept.values())),
        ):
            function.returns([f"primitives.spread({function(x)}, rows.exists)" for x in numbers])
        function = module.function("store_stats", b, r, supplied(*kept))
        for number, place in kept.items():
            function.store(place, number)
        self.define_tile("result", r, Product(site.feature, out, site.value, single), out)
        self.define_scores(self.score, self.seen.unmasked_score)
        self.products.append(Product(site.feature, d_out, site.value, value_dtype(site)))
        self.define_products("by_row", "by_key")

    def _define_slopes(self) -> None:
        site, slopes, module, b = self.site, self.site.reducer.slopes, self.module, self.b
        row, key = supplied(*slopes.row_names), {KEY: convert(site.key, "float")}
        module.define("is_ordinary", [b, row], slopes.is_ordinary)
        module.define("has_keys", [b, row], slopes.has_keys)
        for name, formulas in (("ordinary", slopes.ordinary), ("careful", slopes.careful)):
            function = module.function(name, b, self.k, supplied(*row.nodes, SCORE, WEIGHED))
            found = (function(substitute(x, key)) for x in formulas)
            function.returns([f"primitives.spread({x}, tiles[-1])" for x in found])
        if site.sink is not None:  # one more key, with no value
            d_sink = substitute(slopes.careful[1], {SCORE: site.sink, WEIGHED: const(0.0)})
            module.define("d_sink", [b, self.r, row], d_sink)

    def _define_cotangents(self) -> None:
        """A constant factor on a product's cotangent waits for the sum over the tiles."""
        found, module, points = self._derivative, self.module, (self.b, self.r, self.k, self._seeds)
        masked, unmasked, factors = zip(
            *map(split_temperature, found.d_dots, found.unmasked_d_dots)
        )
        if self.site.dtype == torch.float16:  # without its factor, a cotangent could overflow
            masked, unmasked, factors = found.d_dots, found.unmasked_d_dots, (1.0,) * len(factors)
        for name, d_dots in (("d_dots", masked), ("unmasked_d_dots", unmasked)):
            function = module.function(name, *points)
            function.returns([f"primitives.spread({function(x)}, tiles[0])" for x in d_dots])
        module.define("factors", [self.b], [*map(const, factors), ONE])

    @property
    def _seeds(self) -> Point:
        return supplied(*self.site.products, given("d_weights"), d.D_SCORE, d.D_WEIGHT)

    def _groups(self) -> list[tuple[str, Sequence[Term], list[Point]]]:
        """The functions that add terms. The masked points are a tile's dimensions, in order."""
        found, r = self._derivative, self.r
        groups: list[tuple[str, Sequence[Term], list[Point]]] = [
            ("add_score_terms", found.score, [r, self.k, self._seeds]),
            ("add_sink_terms", found.sink, [r, supplied(d.D_SINK)]),
        ]
        for n, (product, by_row, by_key) in enumerate(zip(self.products, *self.terms.values())):
            f = Point("features", (product.feature,))
            seed = d.D_VALUE if n == len(self.site.products) else d.D_KEY
            groups.append((f"add_by_row_{n}", by_row, [r, f, supplied(d.D_QUERY)]))
            groups.append((f"add_by_key_{n}", by_key, [self.stored, f, supplied(seed)]))
        return groups

    def _add(self, function: Function, term: Term, dimensions: Sequence[Point]) -> None:
        place = load(self.gradients[term.load.value], *term.load.args)
        mask = function.exists()
        amount = function.let(f"tl.where({mask}, {function(term.amount)}, 0.0)")
        for dim, point in enumerate(dimensions):
            if place.axes.isdisjoint(point.nodes):  # one element for all these lanes
                amount = function.let(f"tl.sum({amount}, {dim}, keep_dims=True)")
                mask = function.let(f"tl.max({mask}.to(tl.int32), {dim}, keep_dims=True) != 0")
        address = f"primitives.spread({function.address(place)}, {mask})"
        if term.load.value in self.shared:
            function.do(f'tl.atomic_add({address}, {amount}, {mask}, sem="relaxed")')
        else:
            function.do(f"tl.store({address}, {amount}, {mask})")
