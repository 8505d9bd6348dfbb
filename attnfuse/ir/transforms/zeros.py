"""The proof, by intervals, that a weight is exactly zero where a mask hides its key."""

import math
from collections.abc import Mapping

from attnfuse.ir.expr import Expr, apply
from attnfuse.ir.intervals import MAY_HOLD, NUMERIC, ON_NUMBERS, Interval
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.traversal import walk

_LARGEST = 3.5e38  # of a tensor's element
_LARGEST_DOT = 1e30  # nearer to overflow, a hidden key's own product could undo an added minimum
_PYTHON_TYPES = {"bool": bool, "int": int, "float": float}


def is_zero(x: Expr, assumed: Mapping[Expr, Interval]) -> bool:
    known: dict[Expr, Interval | None] = {}
    for node in walk(x, stop=lambda n: n in assumed or n.op in (Op.DOT, Op.LOAD)):
        known[node] = assumed.get(node) or _interval(node, [known.get(arg) for arg in node.args])
    return known[x] == (0, 0)


def _interval(node: Expr, args: list[Interval | None]) -> Interval | None:
    """None stands for anything, NaN included."""
    if node.is_const():
        return node.value, node.value
    if node.op == Op.DOT or (node.op in (Op.LOAD, Op.TO_FLOAT) and node.kind == "float"):
        return (-_LARGEST_DOT, _LARGEST_DOT) if node.op == Op.DOT else (-_LARGEST, _LARGEST)
    if node.op == Op.WHERE and args[0] != MAY_HOLD:
        return args[1] if args[0] == (True, True) else args[2]
    known = [arg for arg in args if arg is not None]
    has_bounded_args = node.kind != "int" and len(known) == len(args)
    if has_bounded_args and node.op.signature and not any(low < high for low, high in known):
        kinds = (_PYTHON_TYPES[arg.kind] for arg in node.args)
        return (apply(node.op, *(kind(low) for kind, (low, _) in zip(kinds, known))).value,) * 2
    if node.op == Op.MUL and (0, 0) in args:  # whatever the hidden key holds
        return 0, 0
    if has_bounded_args and not _may_be_nan(node.op, known):
        if node.op in ROUNDINGS:
            return _rounded(known[0])
        if node.op in NUMERIC:
            return NUMERIC[node.op](*known)
    return MAY_HOLD if node.kind == "bool" else None


def _may_be_nan(op: Op, args: list[Interval]) -> bool:
    if any(math.isnan(low) for low, _ in args):
        return True
    match op, args:
        case Op.LOG, [(low, _)]:
            return low <= 0
        case Op.DIV, [_, (low, high)] if low <= 0 <= high:
            return True
        case Op.ADD | Op.SUB | Op.MUL | Op.DIV, [x, y]:
            return any(math.isnan(ON_NUMBERS[op](a, b)) for a in x for b in y)
    return False


def _rounded(x: Interval) -> Interval:
    """To half precision, where float16 may overflow."""
    ends = [end * error for end in x for error in (0.99, 1.01)]
    ends += [0.0 for end in x if abs(end) < 1e-4]
    ends += [math.copysign(1e-4, end) for end in x if 0 < abs(end) < 1e-4]
    ends += [math.copysign(math.inf, end) for end in x if abs(end) > 65000]
    return min(ends), max(ends)
