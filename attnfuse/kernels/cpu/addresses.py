"""Expressions brought closer to the machine: a load becomes a fetch at one offset."""

from collections.abc import Iterator, Mapping
from functools import reduce

import torch

from attnfuse.ir.expr import ZERO, Expr, const
from attnfuse.ir.integers import is_size
from attnfuse.ir.primitives import Op
from attnfuse.ir.transforms.nibbles import nibbles
from attnfuse.ir.traversal import find, substitute, walk
from attnfuse.kernels.cpu.arguments import Arguments

# How deep in the loops an axis changes.
ENTRY, ROW, LANE, FEATURE = range(4)


def literal(number: int) -> Expr:
    return Expr(Op.LITERAL, "int", value=number)


def local(name: str) -> Expr:
    return Expr(Op.LOCAL, "float", value=name)


def integer(op: Op, *args: Expr) -> Expr:
    """Arithmetic that is not folded, so that a size of one gives the same source as any other."""
    return Expr(op, "int", args)


class Addresses:
    def __init__(
        self,
        arguments: Arguments,
        width: int,
        depths: Mapping[Expr, int],
        supplied: Mapping[Expr, Expr],
    ) -> None:
        self._arguments, self._width, self._depths, self._done = (
            arguments,
            width,
            depths,
            dict(supplied),
        )

    def __call__(self, root: Expr) -> Expr:
        for node in walk(
            root, stop=lambda n: n in self._done or n.op == Op.AXIS or self._unpacks(n)
        ):
            if node not in self._done:
                self._done[node] = node if node.op == Op.AXIS else self._lower(node)
        return self._done[root]

    def _unpacks(self, x: Expr) -> bool:
        """Whether `x` is 4-bit numbers that can be read a vector at a time. It is then lowered."""
        features = [axis for axis in x.axes if self._depths[axis] == FEATURE]
        if x.kind != "float" or len(features) != 1 or not {Op.TO_FLOAT, Op.MOD} <= x.ops:
            return False
        loads = [node for node in find(Op.LOAD, x) if features[0] in node.axes]
        if not loads or any(node.value.dtype not in (torch.uint8, torch.int8) for node in loads):
            return False
        size = self._arguments.assume_of(features[0].size, int)
        rest = substitute(x, {node: node.args[-1] for node in loads})
        used = [] if Op.LOAD in rest.ops else find(Op.PARAM, rest)
        ints = tuple((parameter, self._arguments.assume_of(parameter, int)) for parameter in used)
        is_whole = size > 0 and size % (2 * self._width) == 0 and Op.LOAD not in rest.ops
        found = nibbles(x, features[0], size, ints) if is_whole else None
        if found is None or not self._arguments.has_unit_stride(loads[0].value, -1):
            return False
        self._done[x] = Expr(Op.UNPACK, "float", (self(found.first), features[0]), (found, size))
        return True

    def _depth(self, x: Expr) -> int:
        return max((self._depths[axis] for axis in x.axes), default=-1)

    def _lower(self, node: Expr) -> Expr:
        args = tuple(self._done[arg] for arg in node.args)
        if node.op == Op.LOAD:
            return Expr(Op.FETCH, node.kind, (self._offset(node, args),), node.value)
        if node.op == Op.DETACH:
            return args[0]
        if node.op == Op.GIVEN:
            return local(node.value)
        if node.op in (Op.FLOORDIV, Op.MOD) and self._depth(node) == FEATURE and is_size(args[1]):
            return integer(node.op, args[0], literal(self._arguments.assume_of(args[1], int)))
        if node.op == Op.DIV and Op.LOCAL in args[0].ops and _invertible(args[1]):
            return Expr(Op.MUL, "float", (args[0], const(1 / args[1].value)))
        return Expr(node.op, node.kind, args, node.value)

    def _offset(self, load: Expr, index: tuple[Expr, ...]) -> Expr:
        """A sum from the outermost term inwards, so that each partial sum can be hoisted."""
        terms, innermost = [], max(self._depth(load), LANE)
        for dim, entry in enumerate(index):
            along_lanes = self._depth(entry) == innermost
            unit = along_lanes and self._arguments.has_unit_stride(load.value, dim)
            stride = Expr(Op.STRIDE, "int", value=(load.value, dim))
            terms += [part if unit else integer(Op.MUL, part, stride) for part in _summands(entry)]
        terms.sort(key=self._depth)
        return reduce(lambda total, term: integer(Op.ADD, total, term), terms) if terms else ZERO


def _summands(x: Expr) -> Iterator[Expr]:
    if x.op == Op.ADD and x.args[0].axes != x.args[1].axes:
        for arg in x.args:
            yield from _summands(arg)
    elif x is not ZERO:
        yield x


def _invertible(divisor: Expr) -> bool:
    """A product's own rounding error is far above that of multiplying it by a reciprocal."""
    return divisor.is_const() and 2.0**-100 < abs(divisor.value) < 2.0**100
