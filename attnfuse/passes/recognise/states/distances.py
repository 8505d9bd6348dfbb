"""Expressions of the distance from a key to a query, and what a triangular mask says of them."""

import math
from typing import NamedTuple

from attnfuse.ir.expr import FALSE, TRUE, Expr, const
from attnfuse.ir.intervals import NUMERIC, Interval
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.transforms.zeros import is_zero
from attnfuse.ir.traversal import rewrite, walk


class Affine(NamedTuple):
    of_query: float
    of_key: float
    constant: float


class Distance(NamedTuple):
    """query - key"""

    query: Expr
    key: Expr

    def affine(self, x: Expr) -> Affine | None:
        if x is self.query or x is self.key:
            return Affine(x is self.query, x is self.key, 0)
        if x.is_const():
            return Affine(0, 0, x.value) if math.isfinite(x.value) else None
        if x.op not in (Op.TO_FLOAT, Op.NEG, Op.ADD, Op.SUB, Op.MUL):
            return None
        if x.tree_size > 64 or None in (parts := list(map(self.affine, x.args))):
            return None
        first, last = parts[0] or (), parts[-1] or ()
        if x.op in (Op.ADD, Op.SUB):
            sign = 1 if x.op == Op.ADD else -1
            return Affine(*(a + sign * b for a, b in zip(first, last)))
        if x.op != Op.MUL:
            return Affine(*(-a if x.op == Op.NEG else a for a in first))
        for fixed, other in ((first, last), (last, first)):
            if not any(fixed[:2]):
                return Affine(*(fixed[2] * a for a in other))  # type: ignore[misc]
        return None

    def line(self, x: Expr) -> tuple[float, float] | None:
        """`(slope, constant)` such that x = slope * distance + constant."""
        found = self.affine(x)
        is_one = found is not None and found.of_query == -found.of_key != 0
        return (found.of_query, found.constant) if found and is_one else None

    def within(self, x: Expr, span: Interval) -> Expr:
        """`x`, simplified for distances in this span."""

        def bounds(y: Expr) -> Interval | None:
            if (line := self.line(y)) is None:
                return None
            ends = [line[0] * end + line[1] for end in span]
            return min(ends), max(ends)

        def rule(node: Expr) -> Expr | None:
            if not {self.query, self.key} <= node.axes:
                return None
            if node.op in ROUNDINGS:
                return node.args[0]
            if node.op == Op.ABS and (known := bounds(node.args[0])):
                return node.args[0] if known[0] >= 0 else -node.args[0] if known[1] <= 0 else None
            is_choice = node.op in (Op.LT, Op.LE, Op.EQ, Op.MAX, Op.MIN)
            if not is_choice or node.args[0].kind == "bool":
                return None
            left, right = node.args
            if (gap := bounds(left - right)) is None:
                return None
            if node.op in (Op.MAX, Op.MIN):
                larger, smaller = (left, right) if gap[0] >= 0 else (right, left)
                is_known = gap[0] >= 0 or gap[1] <= 0
                return (larger if node.op == Op.MAX else smaller) if is_known else None
            must, may = NUMERIC[node.op](gap, (0, 0))
            return TRUE if must else None if may else FALSE

        return rewrite(x, rule)

    def seen(self, weight: Expr) -> Interval | None:
        """The half-line of distances outside which the weight is zero, if there is one."""
        for span in ((1, math.inf), (0, math.inf), (-math.inf, -1), (-math.inf, 0)):
            rest = (-math.inf, span[0] - 1) if span[1] > 0 else (span[1] + 1, math.inf)
            tests = (n for n in walk(weight) if n.op in (Op.LT, Op.LE) and self.key in n.axes)
            known = {test: self.within(test, rest) for test in tests}
            assumed = {test: (x.value, x.value) for test, x in known.items() if x.is_const()}
            if assumed and is_zero(weight, assumed):
                return span
        return None


def is_one_on_the_diagonal(x: Expr, distance: Distance) -> bool:
    return distance.within(x, (0, 0)) is const(1.0)
