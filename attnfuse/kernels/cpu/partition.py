"""Cutting a backward pass into parts that never add to the same memory.

A gradient's element may be reached from many batch entries and rows, through any index map. If
only one part can reach each element, all parts share the gradient. If not, each part adds to
a copy of its own, and the copies are summed in order. Either way the result is deterministic.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.integers import as_sum, intervals
from attnfuse.ir.program import Site
from attnfuse.kernels.geometry import Geometry

_COPY_COST = 50  # of one element, in multiply-adds
_FORK_COST = 200_000
_LEAST_ROWS = 48  # in a block
_MOST_AXES = 6  # whose subsets are tried


@dataclass(frozen=True)
class Partition:
    parts: int
    weights: tuple[int, ...]  # an entry's part is the sum of its coordinates times these
    splits_rows: bool = False
    copied: frozenset[Operand] = frozenset()


def partition(
    site: Site, geometry: Geometry, loads: Mapping[Operand, Sequence[Expr]], threads: int
) -> Partition:
    """The cheapest way to share the work. `loads` are the places that each gradient is added at."""
    size = geometry.size
    batch, rows = ([a for a in axes if size(a) > 1] for axes in (site.batch, site.rows))
    separating = {
        o: {a for a in batch + rows if _separates(at, a, geometry)} for o, at in loads.items()
    }
    elements = {o: math.prod(shape) for o, shape in zip(site.operands, geometry.shapes)}
    features = size(site.feature) + sum(size(product.args[0]) for product in site.products)
    work = 3 * features * math.prod(map(size, (*site.batch, *site.rows, site.key)))
    blocks = math.prod(map(size, rows)) // _LEAST_ROWS

    def options() -> Iterator[tuple[float, Partition]]:
        yield work, Partition(1, (0,) * len(site.batch))
        widest = sorted(batch, key=size)[-_MOST_AXES:]
        subsets = [c for n in range(len(widest) + 1) for c in itertools.combinations(widest, n)]
        for axes, splits_rows in itertools.product(subsets, (False, True)):
            units = math.prod(map(size, axes)) * (blocks if splits_rows else 1)
            if threads > 1 and units > 1:
                cut = {*axes, *(rows if splits_rows else ())}
                copied = frozenset(o for o, at in loads.items() if at and not cut <= separating[o])
                parts = min(units, threads if copied or splits_rows else 16 * threads)
                copying = _COPY_COST * (parts - 1) * sum(elements[o] for o in copied)
                cost = work * math.ceil(units / threads) / units + copying + _FORK_COST
                steps = {a: math.prod(map(size, axes[n + 1 :])) for n, a in enumerate(axes)}
                weights = tuple(steps.get(a, 0) for a in site.batch)
                yield cost, Partition(parts, weights, splits_rows, copied)

    # Of equal ways, the one that cuts the inner axes least gives each thread the longest stretches.
    return min(options(), key=lambda option: (option[0], option[1].weights[::-1]))[1]


def _separates(loads: Sequence[Expr], axis: Expr, geometry: Geometry) -> bool:
    """Whether one formula gives the axis's coordinate from an element that any load reaches."""
    formulas = [
        {(dim, step) for dim, x in enumerate(load.args) if (step := _digit(x, axis, geometry))}
        for load in loads
    ]
    return bool(formulas and set.intersection(*formulas))


def _digit(index: Expr, axis: Expr, geometry: Geometry) -> int | None:
    """A step for which index // step % size is the axis's coordinate, as for h in h * 64 + d."""
    terms = as_sum(index, geometry.ints)
    step = 0 if terms is None else terms.pop(axis, 0)
    if terms is None or step <= 0:
        return None
    period = step * geometry.size(axis)
    known = intervals([index], geometry.ints)
    spans = (n % period * (1 if digit is None else known[digit][1]) for digit, n in terms.items())
    return step if sum(spans) < step else None
