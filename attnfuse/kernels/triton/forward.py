"""The forward pass: its generated code, its grid, and how the keys are split."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor

from attnfuse.ir.build import convert, given, load
from attnfuse.ir.expr import ONE, TRUE, Expr, const
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.reductions import HIGHER, KEY, LABEL, SCORE, TOP
from attnfuse.ir.transforms.temperature import has_a_temperature, split_temperature
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import rewrite, substitute
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Tensors
from attnfuse.kernels.triton import autotune, runtime, tuning
from attnfuse.kernels.triton.device import forward
from attnfuse.kernels.triton.fallback import Fallbacks
from attnfuse.kernels.triton.pointwise import Checks
from attnfuse.kernels.triton.printer import Point, supplied
from attnfuse.kernels.triton.runtime import Launch, Static
from attnfuse.kernels.triton.schedule import Schedule, are_aligned, descriptors
from attnfuse.kernels.triton.site_code import Product, SiteCode, value_dtype
from attnfuse.kernels.triton.target import Target, fp32_precision
from attnfuse.kernels.triton.tuning import Tiles, padded

_DECODE_ROWS = 32  # up to here, a tile has few rows and many keys
_KEYS_PER_SPLIT, _MOST_SPLITS = 256, 64
_MERGES = Op.ADD, Op.MIN, Op.MAX  # as `device/totals.py` numbers them
_RATE = given("rate")  # log2(e), times any factor that the scores leave out


def _at_a_rate(x: Expr) -> Expr:
    """The difference comes first: one multiply-add would overflow on finfo.min, and would not give
    the top score a weight of exactly 1."""
    return rewrite(
        x, lambda n: Expr(Op.EXP2, "float", (n.args[0] * _RATE,)) if n.op == Op.EXP else None
    )


class AttentionLauncher:
    def __init__(self, site: Site, geometry: Geometry, target: Target) -> None:
        self.checks, self._make = (
            Checks(site, geometry, target),
            partial(Forward, geometry, site, target),
        )
        summarised = visibility(site).summary is not None
        self._variants = {summarised: self._make(summarised)}

    def __call__(
        self, tensors: Tensors, summary: Tensor | None, out: Tensor, stats: Tensor | None
    ) -> None:
        self.checks(tensors)
        self.attend(tensors, summary, out, stats)

    def attend(
        self, tensors: Tensors, summary: Tensor | None, out: Tensor, stats: Tensor | None
    ) -> None:
        summarised = summary is not None
        if summarised not in self._variants:
            self._variants[summarised] = self._make(summarised)
        self._variants[summarised].run([*tensors, summary, out, stats])


class ForwardCode(SiteCode):
    """Its tensors are the operands, the summary, the result and the stats."""

    def __init__(self, geometry: Geometry, site: Site, target: Target, summarised: bool) -> None:
        super().__init__(geometry, site, target, summarised)
        site, module = self.site, self.module
        score, unmasked_score, factor = self.score, self.seen.unmasked_score, 1.0
        if has_a_temperature(site):
            score, unmasked_score, factor = split_temperature(score, unmasked_score)
        self.define_scores(score, unmasked_score)
        module.define("factor", [self.b], const(factor))
        module.define("rate", [self.b], const(factor / math.log(2)))
        self.products.append(Product(site.feature, const(0.0), site.value, value_dtype(site)))
        self.define_products("by_row")
        # A weight that is the same for every key, such as a cache's scale, multiplies the result.
        self._weighs_keys = site.key in site.weight.axes
        module.define("row_weight", [self.b, self.r], ONE if self._weighs_keys else site.weight)
        module.define("keeps_nan", [self.b, self.r, self.k], site.keeps_nan)
        self._define_reductions()
        self._define_results()
        self.source = module.source()
        self._code, self.static = runtime.load(self.source), cache(self._make_static)

    def _make_static(self, tiles: Tiles, precision: str, split: bool, packed: bool) -> Static:
        site, code, totals = self.site, self._code, self.site.reducer.totals
        products = tuple(self.product(code, n, "by_row", tiles) for n in range(len(self.products)))
        return Static(
            code,
            products=products,
            PRODUCTS=len(site.products),
            VALUE_SIZE=self.sizes[-1],
            VALUE_WIDTH=min(padded(self.sizes[-1]), tiles.width),
            SPLIT=split,
            PACKED=packed,
            PRECISION=precision,
            TOTALS=len(totals),
            STARTS=tuple(total.start for total in totals),
            MERGES=tuple(_MERGES.index(total.merge) for total in totals),
            ABSENT=site.reducer.leader.absent,
            HAS_TOP=site.reducer.has_top,
            HAS_SINK=site.sink is not None,
            HAS_STATS=site.stats is not None,
            EMPTY_IS_ZERO=site.empty_is_zero,
            CLEARS_NAN=site.keeps_nan is not TRUE,
            **self.constants(code, "by_row", tiles) | {"WEIGHTED": self._weighs_keys},
        )

    def _define_reductions(self) -> None:
        site, reducer, module, b = self.site, self.site.reducer, self.module, self.b
        terms = [_at_a_rate(total.term) for total in reducer.totals]
        indices = {KEY: convert(site.key, "float"), LABEL: convert(site.label, "float")}
        by_key = [substitute(term, indices) for term in terms]
        module.define("terms", [b, self.r, self.k, supplied(SCORE, TOP, _RATE)], by_key)
        if site.sink is not None:
            of_sink = [substitute(term, {SCORE: site.sink}) for term in terms]
            module.define("sink_terms", [b, self.r, supplied(TOP, _RATE)], of_sink)
        rising = supplied(*reducer.running, TOP, HIGHER, _RATE)
        module.define("moved", [b, rising], [_at_a_rate(t.moved) for t in reducer.totals])
        for name, x, given_tiles in (
            ("factor_on_output", _at_a_rate(reducer.factor), rising),
            ("divisor", reducer.leader.divisor, supplied(*reducer.running, TOP)),
        ):
            function = module.function(name, b, given_tiles)
            function.returns(f"primitives.spread({function(x)}, tiles[0])")

    def _define_results(self) -> None:
        site, module = self.site, self.module
        out, result = self.buffer("out", site.result_dtype, site.out), given("result")
        points = self.b, self.r, Point("features", (site.feature,)), supplied(result)
        module.function("store_result", *points).store(load(out, *site.out.index), result)
        if site.stats is not None:
            reducer = site.reducer
            stats = self.buffer("stats", torch.float32, site.stats, len(reducer.stats))
            function = module.function(
                "store_stats", self.b, self.r, supplied(*reducer.running, TOP)
            )
            for n, stat in enumerate(reducer.stats.values()):
                function.store(load(stats, n, *site.stats.index), stat)


class Forward(Schedule):
    def __init__(self, geometry: Geometry, site: Site, target: Target, summarised: bool) -> None:
        self.code, facts = runtime.printed(ForwardCode, geometry, site, target, summarised)
        super().__init__(self.code, facts)
        self._site, self._target = site, target
        decodes = self.rows <= _DECODE_ROWS or site.invariant
        self._work: tuning.Work = "decode" if decodes else "prefill"
        self._tma_loads = self.tma_loads("by_row") if self._work == "prefill" else []
        self._fallbacks: dict[bool, Fallbacks] = {}  # by whether TMA can be used
        self._grids: dict[Tiles, tuple[tuple[int, int, int], int, bool]] = {}

    def run(self, tensors: Sequence[Tensor | None]) -> None:
        if self.entries and self.rows:
            tma, launches = are_aligned(self._tma_loads, tensors), partial(self.launches, tensors)
            if tma not in self._fallbacks:
                self._fallbacks[tma] = self.code.fallbacks(
                    self._best_tiles(tma, launches), "by_row"
                )
            self._fallbacks[tma].run(launches, self.device)

    def launches(self, tensors: Sequence[Tensor | None], tiles: Tiles) -> list[Launch]:
        if tiles not in self._grids:
            self._grids[tiles] = self._grid(tiles)
        grid, count, packed = self._grids[tiles]
        args, splits, scratch = self.arguments(tensors), grid[2], None
        static = self.code.static(tiles, fp32_precision(self._target), splits > 1, packed)
        if splits > 1:
            size = (
                math.prod(grid)
                * tiles.own
                * (
                    min(padded(self.code.sizes[-1]), tiles.width)
                    + 1
                    + len(self._site.reducer.totals)
                )
            )
            scratch = torch.empty(size, dtype=torch.float32, device=self.device)
        arguments = args, *descriptors(self._tma_loads, tensors, tiles), scratch, count
        found = [Launch(forward.attend, grid, (*arguments, static), tiles.options)]
        if splits > 1:
            found.append(
                Launch(forward.merge, grid[:2], (*arguments, splits, static), tiles.options)
            )
        return found

    def _grid(self, tiles: Tiles) -> tuple[tuple[int, int, int], int, bool]:
        (programs, count, packed), size = self.tiling("by_row", tiles.own), self.code.sizes[-1]
        parts = max(-(-size // min(padded(size), tiles.width)), 1)
        to_fill = 2 * self._target.processors // (programs * parts)
        # A whole prompt is not split: it would gain little, and wait for two more binaries.
        splits = min(to_fill, self.keys // max(_KEYS_PER_SPLIT, self.rows), _MOST_SPLITS)
        return (programs, parts, 1 if self._site.invariant else max(splits, 1)), count, packed

    def _best_tiles(self, tma: bool, launches: Callable[[Tiles], list[Launch]]) -> Tiles:
        site, device, tiles = self._site, self.device, self.code.choose(self._work, tma)
        if site.invariant:
            return tiles
        # A ragged batch has another longest query at every step, and each tile is a binary.
        if site.query_count is None and tiles.own >= 2 * padded(self.rows):
            tiles = self.code.choose(self._work, False)
            tiles = replace(
                tiles, own=min(tiles.own, padded(self.rows)), warps=max(tiles.warps // 2, 4)
            )
        if not autotune.enabled(device):
            return tiles

        def time(candidate: Tiles) -> float:
            return autotune.milliseconds(partial(runtime.run, launches(candidate), device), device)

        sizes = [padded(size) for size in (self.entries, self.rows, self.keys)]
        static = self.code.static(tiles, fp32_precision(self._target), False, False)
        problem = f"{static} {sizes} {torch.cuda.get_device_name(device)}"
        return autotune.fastest(problem, tuning.neighbours(tiles), time)
