"""Leaving out the keys whose weights a bound proves to be zero: see `ir/transforms/ceilings.py`.

Before a long call, a few PyTorch operators find each row's range of keys. The kernel takes those as
one more mask, so every lowering skips them, forward and backward.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import COMPUTE_DTYPES, Expr, Operand
from attnfuse.ir.integers import as_sum
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import KEY_TILE, Site
from attnfuse.ir.transforms.ceilings import SAMPLED_KEY, SAMPLED_ROW, WITNESS, Bounds, bounds
from attnfuse.ir.transforms.visibility import MARGIN, visibility
from attnfuse.ir.traversal import find
from attnfuse.kernels.geometry import Geometry, contiguous
from attnfuse.kernels.lowering import Seeds, Tensors, Unavailable

Kernel = Callable[..., Any]

# Multiply-adds. A CPU's are for each thread, and keep the sampling under 2% of the time.
LEAST_WORK = {"cpu": 2**30, "cuda": 2**41}
LEAST_ROWS = 64  # that skip each key, on average: finding its norm costs about half that
_LEAST_SHARE = 0.03
_MOST_TILES = 128  # to a side, so that the bounds take memory that does not grow
# Margins for the roundings of a product and of the norms, and for squares that underflow.
_NORM_FACTOR, _NORM_TERM, _FLOOR_ERROR = 1.01, 1e-18, 1e-5


def narrowing(
    site: Site, geometry: Geometry, plain: Kernel, make: Callable[[Site, Geometry], Kernel]
) -> Kernel:
    """A forward or backward kernel that does what `plain` does. `make` builds such a kernel."""
    device, rows = geometry.device, math.prod(map(geometry.size, site.rows))
    if rows < LEAST_ROWS:
        return plain
    features = [site.feature, *(product.args[0] for product in site.products)]
    work = rows * math.prod(map(geometry.size, (*site.batch, site.key)))
    work *= sum(map(geometry.size, features))
    least = LEAST_WORK[device.type] * (torch.get_num_threads() if device.type == "cpu" else 1)
    # The other rows are taken one by one, so the longest is the one to cut into tiles.
    found = bounds(site, max(site.rows, key=geometry.size)) if work > least else None
    if found is None or work * _share_in_range(site, geometry) < least:
        return plain
    return _Narrowing(site, found, geometry, plain, make)


def _share_in_range(site: Site, geometry: Geometry) -> float:
    """Of the scores, as far as the sizes alone tell."""
    seen, keys = visibility(site), geometry.size(site.key)
    if Op.LOAD in seen.first.ops | seen.stop.ops:
        return 1.0
    at = Evaluator((*site.batch, *site.rows), {}, geometry.ints, torch.device("cpu"))
    lengths = at(seen.stop).clamp(0, keys) - at(seen.first).clamp(0, keys)
    return float(lengths.clamp(min=0).float().mean()) / keys


class _Narrowing:
    def __init__(
        self,
        site: Site,
        found: Bounds,
        geometry: Geometry,
        plain: Kernel,
        make: Callable[[Site, Geometry], Kernel],
    ) -> None:
        self._site, self._bounds, self._geometry = site, found, geometry
        self._plain, self._make = plain, make
        self._narrowed: Kernel | None = None
        self._verdict: bool | None = None  # if it is to hold for every later call

    def __call__(self, tensors: Tensors, summary: Tensor | None, *rest: Any) -> Any:
        operands = dict(zip(self._site.operands, tensors))
        with torch.no_grad():
            if not self._pays(operands):
                return self._plain(tensors, summary, *rest)
            seeds = rest[0][2:] if isinstance(rest[0], Seeds) else []
            ranges = key_ranges(self._site, self._bounds, self._geometry, operands, seeds)
        try:
            self._narrowed = self._narrowed or self._build(tuple(ranges.shape))
            return self._narrowed([*tensors, ranges], summary, *rest)
        except Unavailable:
            self._verdict = False
            return self._plain(tensors, summary, *rest)

    def _build(self, shape: tuple[int, ...]) -> Kernel:
        old = self._geometry
        new = replace(old, shapes=(*old.shapes, shape), strides=(*old.strides, contiguous(shape)))
        return self._make(self._bounds.narrowed, new)

    def _pays(self, operands: Mapping[Operand, Tensor]) -> bool:
        """Whether the bias alone makes enough weights zero, in a sample of the scores. Reading the
        answer would wait for a GPU, so there the first call's answer is kept."""
        site, geometry = self._site, self._geometry
        is_gpu = geometry.device.type == "cuda"
        if self._verdict is not None or (is_gpu and torch.cuda.is_current_stream_capturing()):
            return bool(self._verdict)
        others = (row for row in site.rows if row is not self._bounds.query)
        axes = (*site.batch, SAMPLED_ROW, *others, SAMPLED_KEY)
        scores = Evaluator(axes, operands, geometry.ints, geometry.device)(self._bounds.samples)
        negligible = (scores < scores.amax(-1, keepdim=True) - MARGIN) & (
            scores > visibility(site).ceiling
        )
        share = int(negligible.sum()) / negligible.numel()
        pays = share >= max(_LEAST_SHARE, LEAST_ROWS / math.prod(map(geometry.size, site.rows)))
        self._verdict = pays if is_gpu else None
        return pays


class _StridedEvaluator(Evaluator):
    """Sizes are plain numbers here, so any load with linear indices is a view."""

    def view(self, node: Expr) -> Tensor | None:
        tensor, steps = self.tensors[node.value], dict.fromkeys((*self.axes, None), 0)
        for index, stride in zip(node.args, tensor.stride()):
            terms = as_sum(index, self.ints)
            if terms is None or not terms.keys() <= steps.keys() or min(terms.values()) < 0:
                return None
            for digit, coefficient in terms.items():
                steps[digit] += coefficient * stride
        start = tensor.storage_offset() + steps.pop(None)
        shape = self.shape([one for one in self.axes if steps[one]])
        return tensor.as_strided(shape, list(steps.values()), start)

    def element(self, node: Expr) -> Tensor:
        return super().element(node) if (view := self.view(node)) is None else view


def key_ranges(
    site: Site,
    found: Bounds,
    geometry: Geometry,
    operands: Mapping[Operand, Tensor],
    seeds: Tensors = (),
) -> Tensor:
    """The tensor RANGES. No key is left out where a value or a seed is not finite."""
    query, key = found.query, site.key
    features = dict.fromkeys([site.feature, *(product.args[0] for product in site.products)])
    axes = (*site.batch, *site.rows, key, WITNESS, *features)
    at, on_tiles, on_rows = (
        _StridedEvaluator(axes, operands, geometry.ints, geometry.device) for _ in range(3)
    )
    row_dim, key_dim = axes.index(query), axes.index(key)
    height, width = (
        -(-geometry.size(one) // (KEY_TILE * _MOST_TILES)) * KEY_TILE for one in (query, key)
    )

    def tiled(x: Tensor, upper: bool = True) -> Tensor:
        return _reduced(_reduced(x, row_dim, height, upper), key_dim, width, upper)

    def norm(feature: Expr, x: Expr) -> Tensor:
        dim, sides = axes.index(feature), at(x)
        spread = sides.expand(*sides.shape[:dim], geometry.size(feature), *sides.shape[dim + 1 :])
        return torch.linalg.vector_norm(spread, dim=dim, keepdim=True) * _NORM_FACTOR + _NORM_TERM

    for leaf in find(Op.GIVEN, found.ceiling, found.floor):
        source, upper = leaf.value
        if source.op == Op.DOT:
            of_query, of_key = (norm(source.args[0], side) for side in source.args[1:])
            on_tiles.known[leaf] = tiled(of_query) * tiled(of_key)
            on_rows.known[leaf] = of_query * of_key.amax(key_dim, keepdim=True)
        elif {query, key} <= source.axes and at.view(source) is None:  # a table, taken whole
            table = operands[source.value].to(COMPUTE_DTYPES[source.kind])
            on_tiles.known[leaf] = (table.amax() if upper else table.amin()).view(at.shape([]))
        else:
            is_plain = source.op == Op.LOAD and source.value.dtype.itemsize > 1
            numbers = at.element(source) if is_plain else at(source)
            on_tiles.known[leaf] = tiled(numbers, upper).to(COMPUTE_DTYPES[source.kind])

    ceiling = on_tiles(found.ceiling)
    floor = tiled(on_rows(found.floor).amax(key_dim + 1, keepdim=True), upper=False)
    # If anything in this total is not finite, `total * 0` is NaN and every tile is kept.
    total = ceiling.amax(key_dim, keepdim=True).clamp(min=0)
    total = total + at(site.value).sum((key_dim, axes.index(site.feature)), keepdim=True)
    total = sum((seed.sum(dtype=torch.float32) for seed in seeds), total)
    kept = ~(ceiling < floor - floor.abs() * _FLOOR_ERROR - MARGIN + total * 0)
    starts = torch.arange(0, geometry.size(key), width, dtype=torch.int32, device=geometry.device)
    starts = starts.view([-1 if one is key else 1 for one in axes])
    first = torch.where(kept, starts, geometry.size(key)).amin(key_dim, keepdim=True)
    stop = torch.where(kept, starts + width, 0).amax(key_dim, keepdim=True)
    ranges = torch.stack([first, stop]).flatten(key_dim + 1)[..., 0]
    if ranges.shape[row_dim + 1] > 1:
        ranges = ranges.repeat_interleave(height, row_dim + 1)
        ranges = ranges.narrow(row_dim + 1, 0, geometry.size(query))
    return ranges.expand(2, *map(geometry.size, (*site.batch, *site.rows))).contiguous()


def _reduced(x: Tensor, dim: int, size: int, upper: bool) -> Tensor:
    """The most or the least of each run of `size` elements along a dimension."""
    if x.shape[dim] == 1:
        return x
    reduce, (runs, rest) = torch.amax if upper else torch.amin, divmod(x.shape[dim], size)
    whole, tail = x.split([runs * size, rest], dim)
    found = reduce(whole.unflatten(dim, (runs, size)), dim + 1)
    return torch.cat([found, reduce(tail, dim, keepdim=True)], dim) if rest else found
