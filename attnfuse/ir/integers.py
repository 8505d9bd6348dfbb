"""What can be said of an integer expression without reading a tensor."""

import math
from collections.abc import Sequence
from functools import lru_cache

from attnfuse.ir.expr import ZERO, Expr
from attnfuse.ir.intervals import MAY_HOLD, NUMERIC, ON_NUMBERS, Interval
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import walk

_ANYTHING = (-math.inf, math.inf)
_INT64 = 2**63


def split_linear(x: Expr, along: Expr) -> tuple[int, Expr] | None:
    """`(c, rest)` such that x = c * along + rest, with `rest` free of that axis."""
    if along not in x.axes:
        return 0, x
    if x is along:
        return 1, ZERO
    if x.kind != "int" or x.op not in (Op.ADD, Op.SUB, Op.NEG, Op.MUL):
        return None
    parts = [part for arg in x.args if (part := split_linear(arg, along)) is not None]
    if len(parts) != len(x.args):
        return None
    if x.op == Op.NEG:
        return -parts[0][0], -parts[0][1]
    (slope, rest), (other_slope, other) = parts
    if x.op != Op.MUL:
        combine = ON_NUMBERS[x.op]
        return combine(slope, other_slope), combine(rest, other)
    if other_slope == 0 and other.is_const():
        return slope * other.value, rest * other
    if slope == 0 and rest.is_const():
        return other_slope * rest.value, rest * other
    return None


def as_sum(index: Expr, ints: Sequence[int]) -> dict[Expr | None, int] | None:
    """The coefficient of each digit, with the constant under None. A digit is an axis, or its
    quotient or remainder by a size."""
    if index.op == Op.AXIS:
        return {index: 1}
    if is_size(index):
        return {None: value_of(index, ints)}
    if index.op in (Op.FLOORDIV, Op.MOD) and index.args[0].op == Op.AXIS:
        return {index: 1} if is_size(index.args[1]) and value_of(index.args[1], ints) > 0 else None
    if index.op not in (Op.ADD, Op.SUB, Op.MUL):
        return None
    left, right = (as_sum(arg, ints) for arg in index.args)
    if left is None or right is None:
        return None
    if index.op != Op.MUL:
        sign = 1 if index.op == Op.ADD else -1
        return {digit: left.get(digit, 0) + sign * right.get(digit, 0) for digit in left | right}
    for factor, terms in ((left, right), (right, left)):
        if set(factor) == {None}:
            return {digit: coefficient * factor[None] for digit, coefficient in terms.items()}
    return None


def are_disjoint(one: Expr, other: Expr, ints: Sequence[int] | None = None) -> bool:
    """Two loads never meet if they differ in tensor, or in the range of some index."""
    if one.value != other.value:
        return True
    known = intervals([*one.args, *other.args], ints)
    ranges = [(known[a], known[b]) for a, b in zip(one.args, other.args)]
    return any(a[1] < b[0] or b[1] < a[0] for a, b in ranges)


def is_size(x: Expr) -> bool:
    return x.kind == "int" and x.ops <= _SIZE_OPS


def value_of(x: Expr, ints: Sequence[int]) -> int:
    """The value of an expression of constants and parameters, such as an axis's size."""
    if x.op == Op.CONST:
        return x.value
    if x.op == Op.PARAM:
        return ints[x.value]
    return ON_NUMBERS[x.op](*(value_of(arg, ints) for arg in x.args))


_SIZE_OPS = frozenset({Op.ADD, Op.SUB, Op.MUL, Op.FLOORDIV, Op.MOD, Op.NEG, Op.CONST, Op.PARAM})
_DEFINED_ON_ALL = frozenset({Op.ADD, Op.SUB, Op.NEG, Op.ABS, Op.MIN, Op.MAX})  # infinite bounds too


def intervals(
    roots: Sequence[Expr], ints: Sequence[int | Interval] | None = None
) -> dict[Expr, Interval]:
    """Inclusive bounds of every node. Without `ints`, a parameter may be anything."""
    known: dict[Expr, Interval] = {}
    for node in _in_order(*roots):
        low, high = _ANYTHING
        if node.op == Op.PARAM and ints is not None:
            given = ints[node.value]
            low, high = given if isinstance(given, tuple) else (given, given)
        elif node.kind == "int":
            low, high = _interval(node, [known[arg] for arg in node.args])
        # Past 64 bits a kernel wraps round, so nothing is known.
        wraps = node.op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.ABS) and max(-low, high) >= _INT64
        known[node] = _ANYTHING if wraps else (low, high)
    return known


@lru_cache(maxsize=1024)
def _in_order(*roots: Expr) -> tuple[Expr, ...]:
    """A growing cache asks about the same expressions at every step."""
    return tuple(walk(*roots))


def _interval(node: Expr, args: list[Interval]) -> Interval:
    if node.op in _DEFINED_ON_ALL:
        return NUMERIC[node.op](*args)
    match node.op, args:
        case Op.CONST, _:
            return node.value, node.value
        case (Op.AXIS, [(_, size)]) | (Op.CHECKED, [_, (_, size)]):
            return 0, max(size - 1, 0)
        case Op.LOAD, _ if node.value.dtype.itemsize == 1:
            return (-128, 127) if node.value.dtype.is_signed else (0, 255)
        case Op.WHERE, [_, then, otherwise]:
            return NUMERIC[Op.WHERE](MAY_HOLD, then, otherwise)
        case Op.MOD, [(a, b), (c, d)] if c > 0:
            return 0, min(b, d - 1) if a >= 0 else d - 1
        case (Op.MUL | Op.FLOORDIV) as op, [(a, b), (c, d)] if math.isfinite(a + b + c + d):
            if op == Op.MUL or c > 0:
                return NUMERIC[op](*args)
        case Op.FLOORDIV, [(a, b), (c, _)] if a >= 0 < c:
            return 0, b
    return _ANYTHING
