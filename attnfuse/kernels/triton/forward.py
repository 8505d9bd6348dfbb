"""The forward pass: its generated code, its grid, and how the keys are split."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from attnfuse.ir.build import given, load
from attnfuse.ir.expr import ONE, TRUE
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Tensors
from attnfuse.kernels.triton import autotune, runtime, tuning
from attnfuse.kernels.triton.device import forward
from attnfuse.kernels.triton.pointwise import Checks
from attnfuse.kernels.triton.printer import Point, supplied
from attnfuse.kernels.triton.runtime import Launch, SlotFiller, Static
from attnfuse.kernels.triton.site_code import SiteCode, run_first_that_fits, value_dtype
from attnfuse.kernels.triton.target import Target, fp32_precision
from attnfuse.kernels.triton.tuning import Tiles, padded

_DECODE_ROWS = 32  # up to here, a tile has few rows and many keys
_KEYS_PER_SPLIT, _MOST_SPLITS = 256, 64


class AttentionLauncher:
    def __init__(self, site: Site, geometry: Geometry, target: Target) -> None:
        self._target, self._checks = target, Checks(site, geometry, target)
        self.variant = cache(lambda summarised: Forward(site, geometry, target, summarised))
        # Preparing is the only time at which a lowering may turn out to be unavailable.
        self.variant(visibility(site).summary is not None)

    def __call__(
        self, tensors: Tensors, summary: Tensor | None, out: Tensor, stats: Tensor | None
    ) -> None:
        self._checks(tensors)
        self.variant(summary is not None).run([*tensors, summary, out, stats])


class Forward(SiteCode):
    """Its tensors are the operands, the summary, the result and the stats."""

    def __init__(self, site: Site, geometry: Geometry, target: Target, summarised: bool) -> None:
        super().__init__(site, geometry, target, summarised)
        dtype = value_dtype(site)
        self.define_scores()
        self.define_tile("value_tile", self.stored, site.feature, site.value, dtype)
        # A weight that is the same for every key, such as a cache's scale, multiplies the result.
        self._weighs_keys = site.key in site.weight.axes
        self.module.define(
            "row_weight", [self.b, self.r], ONE if self._weighs_keys else site.weight
        )
        self.module.define("keeps_nan", [self.b, self.r, self.k], site.keeps_nan)
        self._define_results()
        self.source = self.module.source()
        self._code, self._arguments = runtime.load(self.source), SlotFiller(self.module)
        self._static = cache(self._make_static)

        decode = self.rows <= _DECODE_ROWS or site.invariant
        dtypes = [dtype, *(product.dtype for product in self.products)]
        tiles = self.choose("decode" if decode else "prefill", dtypes)
        if not site.invariant and tiles.own >= 2 * padded(self.rows):
            tiles = replace(tiles, own=padded(self.rows), warps=max(tiles.warps // 2, 4))
        self.candidates = tuning.fallbacks(tiles)
        self._tuned = site.invariant

    def run(self, tensors: Sequence[Tensor | None]) -> None:
        if self.entries and self.rows:
            device = self.geometry.device
            if not self._tuned and autotune.enabled(device):
                self._tune(tensors)
            run_first_that_fits(self.candidates, lambda t: self.launches(tensors, t), device)

    def launches(self, tensors: Sequence[Tensor | None], tiles: Tiles) -> list[Launch]:
        a, (grid, row_tiles, width) = self._arguments(tensors), self._grid(tiles)
        static, splits = self._static(tiles, fp32_precision(self.module.target)), grid[2]
        if splits == 1:
            return [Launch(forward.attend, grid, (a, None, row_tiles, static), tiles.options)]
        size = math.prod(grid) * tiles.own * (width + 2)
        scratch = torch.empty(size, dtype=torch.float32, device=self.geometry.device)
        return [
            Launch(forward.attend, grid, (a, scratch, row_tiles, static), tiles.options),
            Launch(forward.merge, grid[:2], (a, scratch, row_tiles, splits, static), tiles.options),
        ]

    def _grid(self, tiles: Tiles) -> tuple[tuple[int, int, int], int, int]:
        """The grid, the row tiles of a batch entry, and the value features of a program."""
        size = self.geometry.size(self.site.feature)
        row_tiles, width = -(-self.rows // tiles.own), min(padded(size), tiles.width)
        programs, parts = self.entries * row_tiles, max(-(-size // width), 1)
        to_fill = 2 * self.module.target.processors // (programs * parts)
        splits = min(to_fill, self.keys // _KEYS_PER_SPLIT, _MOST_SPLITS)
        return (programs, parts, 1 if self.site.invariant else max(splits, 1)), row_tiles, width

    def _make_static(self, tiles: Tiles, precision: str) -> Static:
        site, (grid, _, width) = self.site, self._grid(tiles)
        numbers = range(len(self.products))
        return Static(
            self._code,
            products=tuple(self.product(self._code, n, "by_row", tiles) for n in numbers),
            ROWS=tiles.own,
            KEYS=tiles.other,
            WINDOW=tuning.WINDOW,
            VALUE_SIZE=self.geometry.size(site.feature),
            VALUE_WIDTH=width,
            SPLIT=grid[2] > 1,
            PRECISION=precision,
            HAS_SINK=site.sink is not None,
            HAS_STATS=site.stats is not None,
            EMPTY_IS_ZERO=site.empty_is_zero,
            CLEARS_NAN=site.keeps_nan is not TRUE,
            **self.flags() | {"WEIGHTED": self._weighs_keys},
        )

    def _tune(self, tensors: Sequence[Tensor | None]) -> None:
        device, first = self.geometry.device, self.candidates[0]
        sizes = [padded(size) for size in (self.entries, self.rows, self.keys)]
        static = self._static(first, fp32_precision(self.module.target))

        def time(tiles: Tiles) -> float:
            launches = self.launches(tensors, tiles)
            return autotune.milliseconds(lambda: runtime.run(launches, device), device)

        problem = f"{static} {sizes} {torch.cuda.get_device_name(device)}"
        self.candidates.insert(0, autotune.fastest(problem, tuning.neighbours(first), time))
        self._tuned = True

    def _define_results(self) -> None:
        site, module, ints = self.site, self.module, self.geometry.ints
        out, result = module.buffer("out", site.dtype, site.out.sizes(ints)), given("result")
        points = self.b, self.r, Point("features", (site.feature,)), supplied(result)
        module.function("store_result", *points).store(load(out, *site.out.index), result)
        if site.stats is not None:
            stats = module.buffer("stats", torch.float32, [2, *site.stats.sizes(ints)])
            halves = given("top"), given("total")
            function = module.function("store_stats", self.b, self.r, supplied(*halves))
            for n, half in enumerate(halves):
                function.store(load(stats, n, *site.stats.index), half)
