"""How a value changes across the lanes of a vector, whose first lane is a multiple of its width."""

import math
from dataclasses import dataclass

from attnfuse.ir.expr import ZERO, Expr, apply, const
from attnfuse.ir.integers import is_size
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import walk
from attnfuse.kernels.cpu.arguments import Arguments

UNIT = const(1)


@dataclass(frozen=True)
class Pattern:
    """Within each aligned run of lanes, the value grows by `slope` from one lane to the next."""

    run: int
    slope: Expr = ZERO


VARYING = Pattern(1)


class Lanes:
    def __init__(self, axis: Expr | None, width: int, arguments: Arguments) -> None:
        self.axis, self.width, self._arguments = axis, width, arguments
        self._known: dict[Expr, Pattern] = {}

    def __getitem__(self, root: Expr) -> Pattern:
        for node in walk(root, stop=lambda n: n in self._known or not self._moves(n)):
            if node not in self._known:
                self._known[node] = self._find(node)
        return self._known[root]

    def is_scalar(self, x: Expr) -> bool:
        """Whether one scalar, with a slope, stands for all the lanes."""
        return self[x].run == self.width

    def is_uniform(self, x: Expr) -> bool:
        return self[x] == Pattern(self.width)

    def is_consecutive(self, x: Expr) -> bool:
        return self[x] == Pattern(self.width, UNIT)

    def _moves(self, x: Expr) -> bool:
        return self.axis in x.axes or Op.LOCAL in x.ops

    def _find(self, node: Expr) -> Pattern:
        if not self._moves(node):
            return Pattern(self.width)
        if node.op in (Op.AXIS, Op.LOCAL):
            return Pattern(self.width, UNIT) if node.op == Op.AXIS else VARYING
        parts = [self._known[arg] for arg in node.args]
        run, slopes = min(part.run for part in parts), [part.slope for part in parts]
        if run == 1 or all(slope is ZERO for slope in slopes):
            return Pattern(run)
        if node.op in (Op.ADD, Op.SUB, Op.NEG):
            return Pattern(run, apply(node.op, *slopes))
        if node.op == Op.MUL and not all(map(self._moves, node.args)):
            moving = int(self._moves(node.args[1]))
            return Pattern(run, slopes[moving] * node.args[1 - moving])
        if node.op in (Op.FLOORDIV, Op.MOD):
            run = self._run_of_quotient(*node.args)
            return Pattern(run, UNIT if node.op == Op.MOD and run > 1 else ZERO)
        return VARYING

    def _run_of_quotient(self, x: Expr, divisor: Expr) -> int:
        """(axis + shift) // divisor changes only at multiples of their common factor."""
        terms = list(x.args) if x.op == Op.ADD else [x]
        if terms.count(self.axis) != 1:  # type: ignore[arg-type]
            return 1
        shifts = [self._factor(term, 0) for term in terms if term is not self.axis]
        return min([self._factor(divisor, 1), *shifts])

    def _factor(self, x: Expr, least: int) -> int:
        """The greatest factor of the width that is known to divide x."""
        width = self.width

        def factor(number: int) -> int:
            return math.gcd(number, width) if number >= least else 1

        if x.op == Op.LITERAL:
            return factor(x.value)
        if x.op == Op.MUL and least == 0 and not self._moves(x):
            return max(self._factor(arg, 0) for arg in x.args)
        # A shift that is a parameter may be a length, and must not shape the source.
        known = is_size(x) and (least == 1 or x.is_const())
        return self._arguments.assume_of(x, factor) if known else 1
