"""Scales that can be taken out of a sum."""

from collections.abc import Iterator

from attnfuse.ir.build import ONE, apply
from attnfuse.ir.expr import Expr


def factorings(x: Expr, *axes: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Each `(core, factor)` with x = core * factor, where the factor is constant along `axes`."""
    orders = {"mul": (x.args, x.args[::-1]), "div": (x.args,)}.get(x.op, ())
    for core, factor in orders:
        if factor.axes.isdisjoint(axes):
            yield core, apply(x.op, ONE, factor)
