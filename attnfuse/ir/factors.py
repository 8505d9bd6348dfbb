"""Scales that can be taken out of a sum."""

from collections.abc import Iterator

from attnfuse.ir.build import ONE, apply
from attnfuse.ir.expr import Expr

_MOST_EXTREME = 2.0**24  # a constant beyond this is there to keep the sum in range


def factorings(x: Expr, *axes: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each `(core, factor)` with x = core * factor, where the factor is constant along `axes`."""
    orders = {"mul": (x.args, x.args[::-1]), "div": (x.args,)}.get(x.op, ())
    for core, factor in orders:
        is_extreme = factor.is_const() and not 1 / _MOST_EXTREME < abs(factor.value) < _MOST_EXTREME
        if factor.axes.isdisjoint(axes) and not is_extreme:
            yield core, apply(x.op, ONE, factor)
