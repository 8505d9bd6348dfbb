"""Whole rows of scores: their statistics, and the spellings of a softmax in them."""

import enum
from collections.abc import Callable

from attnfuse.ir.expr import ONE, Expr, const
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.traversal import find, rebuild, walk


class RowOp(enum.Enum):
    """The `value` of a REDUCE node, whose first argument is the key axis."""

    SUM = enum.auto()
    MAX = enum.auto()  # equal maxima share its gradient
    FIRST_MAX = enum.auto()  # the same number, with a gradient for the first of them alone
    ARGMAX = enum.auto()  # the place of that first one
    MAX_COUNT = enum.auto()  # how many they are
    PICK = enum.auto()  # the element at a label
    LOGSUMEXP = enum.auto()
    ATTEND = enum.auto()  # the sum of weight * value


STATISTICS = {  # by ATen's name
    **dict.fromkeys(("sum", "mean"), RowOp.SUM),
    **dict.fromkeys(("amax", "max", "amin", "min"), RowOp.MAX),
    **dict.fromkeys(("argmax", "argmin"), RowOp.ARGMAX),
    "logsumexp": RowOp.LOGSUMEXP,
}


def bare(x: Expr) -> Expr:
    return bare(x.args[0]) if x.op in ROUNDINGS else x


def per_key(x: Expr) -> bool:
    """Whether `x` depends on one key's score, and not only on whole rows."""
    return any(n.op in (Op.DOT, Op.SOFTMAX) for n in walk(x, stop=lambda n: n.op == Op.REDUCE))


def _is_statistic(x: Expr) -> bool:
    """Whether `x` comes from whole rows, and is the same for each of their keys."""
    keys = {node.args[0] for node in find(Op.REDUCE, x)}
    return bool(keys) and keys.isdisjoint(x.axes) and not per_key(x)


def shifted(x: Expr) -> tuple[Expr, Expr]:
    """`(s, c)` with x = s - c, where c is made of row statistics."""
    inner = bare(x)
    if inner.op in (Op.SUB, Op.ADD) and _is_statistic(inner.args[1]):
        score, shift = shifted(inner.args[0])
        return score, shift + (inner.args[1] if inner.op == Op.SUB else -inner.args[1])
    return x, const(0.0)


def _maxima(x: Expr) -> set[Expr]:
    """What `x` is the largest of."""
    if x.op in (Op.DETACH, *ROUNDINGS) and Op.REDUCE in x.ops:
        return _maxima(x.args[0])
    return _maxima(x.args[0]) | _maxima(x.args[1]) if x.op == Op.MAX and Op.REDUCE in x.ops else {x}


def _is_row_maximum(shift: Expr, score: Expr, *sinks: Expr) -> bool:
    kinds = (RowOp.MAX, RowOp.FIRST_MAX)
    found = {n.args[1] if n.op == Op.REDUCE and n.value in kinds else (n,) for n in _maxima(shift)}
    return found == {score, *((sink,) for sink in sinks)}


def normalised(node: Expr) -> Expr | None:
    """Put the stable spellings of a softmax into the one that a kernel computes directly."""
    return _SPELLINGS[node.op](node, *node.args) if node.op in _SPELLINGS else None


def _unshifted(node: Expr, argument: Expr, *sinks: Expr) -> Expr | None:
    """softmax(s - max(s)) = softmax(s)"""
    score, shift = shifted(argument)
    parts = [bare(sink) for sink in sinks]
    if node.value or not all(part.op == Op.SUB and part.args[1] is shift for part in parts):
        return None
    sinks = tuple(part.args[0] for part in parts)
    is_stable = _is_row_maximum(shift, score, *sinks)
    return Expr(Op.SOFTMAX, "float", (score, *sinks), False) if is_stable else None


def _by_reciprocal(node: Expr, *factors: Expr) -> Expr | None:
    """x * (1 / sum) = x / sum"""
    for x, inverse in (factors, factors[::-1]):
        if bare(inverse).op == Op.DIV and bare(inverse).args[0] is ONE:
            return _divided(x, bare(inverse).args[1])
    return None


def _divided(x: Expr, total: Expr) -> Expr | None:
    """exp(s - max(s)) / sum(exp(s - max(s))) = softmax(s), also behind a weight or the values."""
    x, total = bare(x), bare(total)
    if total.op != Op.REDUCE or total.value != RowOp.SUM or bare(total.args[1]).op != Op.EXP:
        return None
    if x is bare(total.args[1]):
        score, shift = shifted(x.args[0])
        return Expr(Op.SOFTMAX, "float", (score,), False) if _is_row_maximum(shift, score) else None
    if x.op == Op.MUL and not per_key(x.args[1]):
        inner = _divided(x.args[0], total)
        return None if inner is None else inner * x.args[1]
    if x.op == Op.REDUCE and x.value == RowOp.ATTEND:
        inner = _divided(x.args[1], total)
        return None if inner is None else rebuild(x, (x.args[0], inner, x.args[2]))
    return None


_SPELLINGS: dict[Op, Callable[..., Expr | None]] = {
    Op.SOFTMAX: _unshifted,
    Op.MUL: _by_reciprocal,
    Op.DIV: lambda node, x, total: _divided(x, total),
}
