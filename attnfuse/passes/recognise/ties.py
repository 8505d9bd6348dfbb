"""Operators whose result turns on whether a score is exactly the maximum.

    scores == scores.amax(-2, keepdim=True)        (scores.max() - scores).sqrt()

In eager the maximum is one of the scores. A kernel computes them again and may round otherwise, so
that no score equals it, or one exceeds it.
"""

import math
from collections.abc import Callable

from attnfuse.passes.capture.trace import PRODUCTS, AtenOp, Value
from attnfuse.passes.recognise.rows import STATISTICS, RowOp

_REACH = 24  # operators between a product and its maximum, or a maximum and its use
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_COPIES = ("_to_copy", "clone")
# Each of these takes a number, and then the operator's own numbers.
_STEPS: dict[str, Callable[..., float]] = {
    **dict.fromkeys(_COPIES, lambda x: x),
    "neg": lambda x: -x,
    "abs": abs,
    "exp": lambda x: math.exp(min(x, 88)),
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": lambda x, y: x * y,
    "div": lambda x, y: x / y if y else math.nan,
}
_HAS_AN_EDGE_AT: dict[str, Callable[..., bool]] = {
    **dict.fromkeys(_COMPARISONS, lambda x, *others: x in others),
    **dict.fromkeys(("floor", "ceil", "trunc"), lambda x, *_: x % 1 == 0),
    **dict.fromkeys(("sign", "sqrt"), lambda x, *_: x == 0),
    "pow": lambda x, y: x == 0 and y % 1 != 0,
}


def turns_on_a_tie(op: AtenOp) -> bool:
    if op.pure_name in _COMPARISONS and any(_is_maximum(x, op.time) for x in op.inputs):
        return True
    if op.pure_name not in _HAS_AN_EDGE_AT or not _takes_one_tensor(op):
        return False
    return _HAS_AN_EDGE_AT[op.pure_name](_at_a_tie(op.args[0], op.time, _REACH), *op.args[1:])


def _at_a_tie(value: Value, time: int, reach: int) -> float:
    """What it holds where a score is the maximum, or NaN if that is no constant."""
    op = _maker(value, time)
    if op is None or op.pure_name not in _STEPS or reach == 0:
        return math.nan
    if _takes_one_tensor(op):
        return _STEPS[op.pure_name](_at_a_tie(op.args[0], op.time, reach - 1), *op.args[1:])
    is_gap = any(_is_maximum(x, op.time) for x in op.inputs)
    return {"sub": 0.0, "div": 1.0}.get(op.pure_name, math.nan) if is_gap else math.nan


def _is_maximum(value: Value, time: int) -> bool:
    op = _maker(value, time)
    while op is not None and op.name in _COPIES:
        op = _maker(op.args[0], op.time)
    if op is None or len(op.inputs) != 1 or STATISTICS.get(op.name) != RowOp.MAX:
        return False
    earlier = {op}
    for _ in range(_REACH):
        earlier = {maker for x in earlier for v in x.inputs if (maker := _maker(v, x.time))}
        if any(maker.name in PRODUCTS for maker in earlier):
            return True
    return False


def _maker(value: Value, time: int) -> AtenOp | None:
    """What set it last, past any views."""
    return next(reversed(value.storage.writes_between(0, time)), value.root.op)


def _takes_one_tensor(op: AtenOp) -> bool:
    return isinstance(op.args[0], Value) and all(isinstance(x, int | float) for x in op.args[1:])
