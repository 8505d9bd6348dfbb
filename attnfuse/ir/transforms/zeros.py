"""The proof, by intervals, that a weight is exactly zero where a mask hides its key."""

import math
from collections.abc import Callable, Mapping

from attnfuse.ir.expr import Expr, apply
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.traversal import walk

# A truth value is 0 or 1. None stands for anything, NaN included.
Span = tuple[float, float] | None

_LARGEST = 3.5e38  # of a tensor's element
_LARGEST_DOT = 1e30  # nearer to overflow, a hidden key's own product could undo an added minimum
_EITHER = (0.0, 1.0)
_PYTHON_TYPES = {"bool": bool, "int": int, "float": float}


def is_zero(x: Expr, assumed: Mapping[Expr, tuple[float, float]]) -> bool:
    known: dict[Expr, Span] = {}
    for node in walk(x, stop=lambda n: n in assumed or n.op in (Op.DOT, Op.LOAD)):
        known[node] = assumed.get(node) or _span(node, [known.get(arg) for arg in node.args])
    return known[x] == (0, 0)


def _span(node: Expr, args: list[Span]) -> Span:
    unknown = _EITHER if node.kind == "bool" else None
    if node.is_const():
        return node.value, node.value
    if node.op == Op.DOT or (node.op in (Op.LOAD, Op.TO_FLOAT) and node.kind == "float"):
        return (-_LARGEST_DOT, _LARGEST_DOT) if node.op == Op.DOT else (-_LARGEST, _LARGEST)
    if node.op == Op.WHERE and args[0] != _EITHER:
        return args[1] if args[0] == (1, 1) else args[2]
    spans = [arg for arg in args if arg is not None]
    if (
        node.op.signature
        and node.kind != "int"
        and len(spans) == len(args)
        and not any(low < high for low, high in spans)
    ):
        kinds = (_PYTHON_TYPES[arg.kind] for arg in node.args)
        return (apply(node.op, *(kind(span[0]) for kind, span in zip(kinds, spans))).value,) * 2
    if node.op == Op.MUL and (0, 0) in args:  # whatever the hidden key holds
        return 0, 0
    has_nan = any(math.isnan(low) for low, _ in spans)
    if node.kind == "int" or len(spans) < len(args) or has_nan or node.op not in _RULES:
        return unknown
    ends = _RULES[node.op](*spans)
    return unknown if not ends or any(map(math.isnan, ends)) else (min(ends), max(ends))


def _rounded(x: tuple[float, float]) -> list[float]:
    """To half precision, where float16 may overflow."""
    ends = [end * error for end in x for error in (0.99, 1.01)]
    tiny = [0.0 for end in x if abs(end) < 1e-4] + [
        math.copysign(1e-4, e) for e in x if 0 < abs(e) < 1e-4
    ]
    return ends + tiny + [math.copysign(math.inf, end) for end in x if abs(end) > 65000]


# Each gives numbers whose hull holds the result, or none if nothing is known.
_RULES: dict[Op, Callable[..., list[float]]] = {
    Op.ADD: lambda x, y: [a + b for a in x for b in y],
    Op.SUB: lambda x, y: [a - b for a in x for b in y],
    Op.MUL: lambda x, y: [a * b for a in x for b in y],
    Op.DIV: lambda x, y: [] if y[0] <= 0 <= y[1] else [a / b for a in x for b in y],
    Op.NEG: lambda x: [-a for a in x],
    Op.ABS: lambda x: [*map(abs, x), max(x[0], -x[1], 0)],
    Op.MIN: lambda x, y: list(map(min, x, y)),
    Op.MAX: lambda x, y: list(map(max, x, y)),
    Op.EXP: lambda x: [0.0 if a < -104 else math.inf if a > 88 else math.exp(a) for a in x],
    Op.TANH: lambda x: list(map(math.tanh, x)),
    Op.LOG: lambda x: list(map(math.log, x)) if x[0] > 0 else [],
    Op.LT: lambda x, y: [x[1] < y[0], x[0] < y[1]],
    Op.LE: lambda x, y: [x[1] <= y[0], x[0] <= y[1]],
    Op.EQ: lambda x, y: [x[0] == x[1] == y[0] == y[1], x[0] <= y[1] and y[0] <= x[1]],
    Op.AND: lambda x, y: list(map(min, x, y)),
    Op.OR: lambda x, y: list(map(max, x, y)),
    Op.NOT: lambda x: [1 - a for a in x],
    Op.WHERE: lambda either, x, y: [*x, *y],
    Op.DETACH: list,
    **dict.fromkeys(ROUNDINGS, _rounded),
}
