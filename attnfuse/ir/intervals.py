"""Interval arithmetic: from inclusive bounds on a primitive's arguments to bounds on its result.

The rules are written once, for any kind of bound. `NUMERIC` works on Python numbers, and `SYMBOLIC`
on expressions that are evaluated later. A condition's lower bound says whether it must hold, and
its upper bound whether it may.

A rule assumes that its primitive is defined on the whole of its arguments. The caller deals with a
divisor that may be zero, with overflow and with NaN.
"""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

from attnfuse.ir.expr import apply
from attnfuse.ir.primitives import PRIMITIVES, ROUNDINGS, Op

Interval = tuple[Any, Any]  # the lower bound, and the upper
Rule = Callable[..., Interval]

MAY_HOLD: Interval = (False, True)  # a condition of which nothing is known


def rules_for(function: Mapping[Op, Callable[..., Any]]) -> dict[Op, Rule]:
    """`function` computes each primitive on single bounds."""
    least, most, negative = function[Op.MIN], function[Op.MAX], function[Op.NEG]

    def rising(f: Callable[..., Any]) -> Rule:
        return lambda x: (f(x[0]), f(x[1]))

    def falling(f: Callable[..., Any]) -> Rule:
        return lambda x: (f(x[1]), f(x[0]))

    def rising_in_both(f: Callable[..., Any]) -> Rule:
        return lambda x, y: (f(x[0], y[0]), f(x[1], y[1]))

    def difference(f: Callable[..., Any]) -> Rule:
        return lambda x, y: (f(x[0], y[1]), f(x[1], y[0]))

    def at_a_corner(f: Callable[..., Any]) -> Rule:
        def rule(x: Interval, y: Interval) -> Interval:
            corners = dict.fromkeys([f(a, b) for a in x for b in y])
            return reduce(least, corners), reduce(most, corners)

        return rule

    def magnitude(x: Interval) -> Interval:
        return most(most(x[0], negative(x[1])), 0), most(most(x[1], negative(x[0])), 0)

    def comparison(op: Op, opposite: Op) -> Rule:
        """The upper bound is a negation, so that it is true if a bound is NaN."""
        holds, fails, is_not = function[op], function[opposite], function[Op.NOT]
        return lambda x, y: (holds(x[1], y[0]), is_not(fails(y[1], x[0])))

    def equality(x: Interval, y: Interval) -> Interval:
        return rules[Op.AND](rules[Op.LE](x, y), rules[Op.LE](y, x))

    def selection(condition: Interval, x: Interval, y: Interval) -> Interval:
        (must, may), where = condition, function[Op.WHERE]
        low = where(must, x[0], where(may, least(x[0], y[0]), y[0]))
        return low, where(must, x[1], where(may, most(x[1], y[1]), y[1]))

    shapes = {
        rising: (Op.EXP, Op.LOG, Op.TANH, Op.TO_FLOAT, Op.DETACH, *ROUNDINGS),
        falling: (Op.NEG, Op.NOT),
        rising_in_both: (Op.ADD, Op.MIN, Op.MAX, Op.AND, Op.OR),
        difference: (Op.SUB,),
        at_a_corner: (Op.MUL, Op.DIV, Op.FLOORDIV),
    }
    rules = {op: rule(function[op]) for rule, ops in shapes.items() for op in ops if op in function}
    rules |= {Op.LT: comparison(Op.LT, Op.LE), Op.LE: comparison(Op.LE, Op.LT), Op.EQ: equality}
    rules |= {Op.ABS: magnitude, Op.WHERE: selection}
    return rules


def _exp(x: float) -> float:
    """With float32's underflow and overflow."""
    return 0.0 if x < -104 else math.inf if x > 88 else math.exp(x)


ON_NUMBERS: dict[Op, Callable[..., Any]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.FLOORDIV: operator.floordiv,
    Op.MOD: operator.mod,
    Op.NEG: operator.neg,
    Op.MIN: min,
    Op.MAX: max,
    Op.EXP: _exp,
    Op.LOG: math.log,
    Op.TANH: math.tanh,
    Op.DETACH: float,
    Op.LT: operator.lt,
    Op.LE: operator.le,
    Op.AND: min,
    Op.OR: max,
    Op.NOT: operator.not_,
    Op.WHERE: lambda condition, x, y: x if condition else y,
}

NUMERIC = rules_for(ON_NUMBERS)
SYMBOLIC = rules_for({op: partial(apply, op) for op in PRIMITIVES.values()})
