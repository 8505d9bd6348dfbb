"""Indices as linear forms, which stay simple through any chain of views.

A form sums terms `coefficient * variable`. A variable is an axis, or an expression that has to
stay whole, such as `j // 16` or a page number; each runs over [0, its extent).
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from attnfuse.compat.symints import floor_divide
from attnfuse.ir import build, expr
from attnfuse.ir.expr import Expr
from attnfuse.ir.integers import intervals
from attnfuse.ir.primitives import Op
from attnfuse.passes.indexing.sizes import Size, Sizes, tidy
from attnfuse.passes.reasons import Decline, Reason


@dataclass(frozen=True)
class Index:
    terms: frozenset[tuple[Expr, Size]] = frozenset()
    offset: Size = 0

    @staticmethod
    def of(terms: Iterable[tuple[Expr, Size]], offset: Size = 0) -> Index:
        totals: dict[Expr, Size] = {}
        for variable, coefficient in terms:
            totals[variable] = tidy(totals.get(variable, 0) + coefficient)
        return Index(frozenset(pair for pair in totals.items() if pair[1] != 0), tidy(offset))

    def __add__(self, other: Index | Size) -> Index:
        if isinstance(other, Index):
            return Index.of([*self.terms, *other.terms], self.offset + other.offset)
        return Index(self.terms, tidy(self.offset + other))

    def __mul__(self, factor: Size) -> Index:
        return Index.of([(v, c * factor) for v, c in self.terms], self.offset * factor)

    @property
    def axes(self) -> frozenset[Expr]:
        return frozenset().union(*(variable.axes for variable, _ in self.terms))


Point = tuple[Index, ...]  # one index for each dimension of a tensor
ORIGIN = Index()


def axes_of(point: Sequence[Index]) -> frozenset[Expr]:
    return frozenset().union(*(index.axes for index in point))


class Split(Exception):
    """Start again with this axis cut in two: a view takes it apart, as repeat_kv does heads."""

    def __init__(self, axis: Expr, outer: Size, inner: Size) -> None:
        self.axis, self.outer, self.inner = axis, outer, inner


class Space:
    """The variables and symbolic sizes of one program."""

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes
        self.params: list[Size] = []
        self.extents: dict[Expr, Size] = {}  # in order of creation
        self.splittable: set[Expr] = set()
        # remainder: (its quotient, the divisor, what was divided)
        self._divisions: dict[Expr, tuple[Expr, Size, Index]] = {}

    def scalar(self, size: Size) -> Expr:
        if isinstance(size, int):
            return expr.const(size)
        if size not in self.params:
            self.params.append(size)
        return build.param(self.params.index(size))

    def axis(self, name: str, size: Size) -> Expr:
        axis = build.axis(name, self.scalar(size))
        self.extents[axis] = size
        return axis

    def along(self, variable: Expr, extent: Size | None = None) -> Index:
        """The index that is just this variable."""
        if variable.is_const():
            return Index(offset=variable.value)
        extent = self.extents.setdefault(variable, extent)
        return (
            ORIGIN if extent == 1 and variable.op == Op.AXIS else Index(frozenset([(variable, 1)]))
        )

    def expr(self, index: Index) -> Expr:
        order = list(self.extents)
        total = expr.ZERO
        for variable, coefficient in sorted(index.terms, key=lambda term: order.index(term[0])):
            total = total + variable * self.scalar(coefficient)
        if isinstance(index.offset, int) and index.offset < 0:
            return total - -index.offset
        return total + self.scalar(index.offset)

    def linear(self, x: Expr) -> Index | None:
        """The inverse of `expr`."""
        if x in self.extents:
            return self.along(x)
        if x.op in (Op.CONST, Op.PARAM):
            return Index(offset=x.value if x.op == Op.CONST else self.params[x.value])
        if x.op not in (Op.ADD, Op.SUB, Op.MUL):
            return None
        left, right = map(self.linear, x.args)
        if left is None or right is None:
            return None
        if x.op != Op.MUL:
            return left + right * (1 if x.op == Op.ADD else -1)
        return (
            left * right.offset if not right.terms else None if left.terms else right * left.offset
        )

    def bounds(self, index: Index) -> tuple[Size, Size]:
        low = high = index.offset
        for variable, coefficient in index.terms:
            reach = coefficient * (self.extents[variable] - 1)
            if self.sizes.is_negative(coefficient):
                low += reach
            else:
                high += reach
        return tidy(low), tidy(high)

    def at_least(self, index: Index, bound: Size) -> bool:
        return self.sizes.never_negative(self.bounds(index)[0] - bound)

    def below(self, index: Index, bound: Size) -> bool:
        stop = self.bounds(index)[1] + 1
        return self.sizes.never_negative(bound - stop) or (
            bool(index.terms) and self.sizes.same(stop, bound)
        )

    def within(self, index: Index, size: Size) -> bool:
        return self.at_least(index, 0) and self.below(index, size)

    def inside(self, index: Index, size: Size) -> Expr:
        """The condition that 0 <= index < size, without the parts that always hold."""
        low, high = self.bounds(index)
        if self.sizes.never_negative(low - size) or self.sizes.never_negative(-high - 1):
            return expr.FALSE
        x = self.expr(index)
        above = expr.TRUE if self.at_least(index, 0) else x >= 0
        return above & (expr.TRUE if self.below(index, size) else x < self.scalar(size))

    def clamp(self, index: Index, size: Size) -> Index:
        if self.within(index, size):
            return index
        x = self.expr(index)
        x = x if self.at_least(index, 0) else expr.apply(Op.MAX, x, 0)
        x = x if self.below(index, size) else expr.apply(Op.MIN, x, self.scalar(tidy(size - 1)))
        return self.along(x, size)

    def nearest(self, index: Index, size: Size) -> Index:
        """An index into one piece of a tensor, which is read even where another piece is taken."""
        if not self.sizes.is_positive(size):
            raise Decline(Reason.EMPTY_PIECE)
        return self.clamp(index, size)

    def checked(self, x: Expr, size: Size, wraps: bool) -> Index:
        """An index that a tensor holds. `wraps` lets a negative one count from the end."""
        index = self.linear(x)
        if index is not None and self.within(index, size):
            return index
        bound = self.scalar(size)
        is_natural = self.at_least(index, 0) if index is not None else intervals([x])[x][0] >= 0
        if wraps and not is_natural:
            x = expr.where((x < 0) & (x >= -bound), x + bound, x)
        return self.along(expr.apply(Op.CHECKED, x, bound), size)

    def flatten(self, point: Sequence[Index], shape: Sequence[Size]) -> Index:
        flat = ORIGIN
        for index, size in zip(point, shape):
            flat = flat * size + index
        return self._rejoin(flat)

    def unflatten(self, flat: Index, shape: Sequence[Size]) -> Point:
        point: list[Index] = []
        for dim in reversed(range(len(shape))):
            if all(size == 1 for size in shape[:dim]):
                flat, index = ORIGIN, ORIGIN if shape[dim] == 1 else flat
            else:
                flat, index = self.divide(flat, shape[dim])
            point.insert(0, index)
        return tuple(point)

    def divide(self, index: Index, divisor: Size) -> tuple[Index, Index]:
        """The quotient and the remainder."""
        if divisor == 1:
            return index, ORIGIN
        multiples = {
            v: q for v, c in index.terms if (q := self.sizes.quotient(c, divisor)) is not None
        }
        whole = self._whole_part(index.offset, divisor)
        rest = Index.of(
            [t for t in index.terms if t[0] not in multiples], index.offset - whole * divisor
        )
        quotient = Index.of(multiples.items(), whole)
        if self.within(rest, divisor):
            return quotient, rest
        self._request_split(rest, divisor)
        x, n = self.expr(rest), self.scalar(divisor)
        if not self.at_least(rest, 0):  # keep every variable non-negative
            x, quotient = self.expr(index), ORIGIN
            rest = index
        stop = tidy(self.bounds(rest)[1] + 1)
        count = self.sizes.quotient(stop, divisor)
        if count is None:
            count = tidy(floor_divide(stop - 1, divisor) + 1)
        high = self.along(x // n, count)
        self._divisions[x % n] = (x // n, divisor, rest)
        return quotient + high, self.along(x % n, divisor)

    def _whole_part(self, offset: Size, divisor: Size) -> Size:
        if isinstance(offset, int) and isinstance(divisor, int):
            return offset // divisor
        parts = offset.args if getattr(offset, "is_Add", False) else [offset]
        whole = self.sizes.quotient(offset, divisor)
        return (
            sum(self.sizes.quotient(tidy(p), divisor) or 0 for p in parts)
            if whole is None
            else whole
        )

    def _request_split(self, rest: Index, divisor: Size) -> None:
        coefficients = dict(rest.terms)
        for axis in self.extents:
            if axis in self.splittable and axis in coefficients:
                inner = self.sizes.quotient(divisor, coefficients[axis])
                outer = inner and self.sizes.quotient(self.extents[axis], inner)
                if inner and outer and outer != 1 and self.sizes.never_negative(inner - 2):
                    raise Split(axis, outer, inner)

    def _rejoin(self, flat: Index) -> Index:
        """(x // n) * n + x % n = x"""
        coefficients = dict(flat.terms)
        for remainder, (quotient, divisor, whole) in self._divisions.items():
            factor = coefficients.get(remainder)
            if factor is not None and coefficients.get(quotient) == tidy(factor * divisor):
                others = [t for t in flat.terms if t[0] is not remainder and t[0] is not quotient]
                return self._rejoin(Index.of(others, flat.offset) + whole * factor)
        return flat


class Grid:
    """The axes that cover a shape: one for each dimension, until a view asks for a split."""

    def __init__(self, shape: Sequence[Size]) -> None:
        self.pieces = [[] if size == 1 else [size] for size in shape]
        self.axes: list[list[Expr]] = []

    def lay_out(self, space: Space, stem: str = "a") -> Point:
        self.axes = [
            [space.axis(f"{stem}_{dim}_{n}", size) for n, size in enumerate(pieces)]
            for dim, pieces in enumerate(self.pieces)
        ]
        space.splittable.update(*self.axes)
        return tuple(
            space.flatten([space.along(axis) for axis in axes], pieces)
            for axes, pieces in zip(self.axes, self.pieces)
        )

    def split(self, request: Split) -> None:
        for axes, pieces in zip(self.axes, self.pieces):
            if request.axis in axes:
                position = axes.index(request.axis)
                pieces[position : position + 1] = [request.outer, request.inner]
