"""Taking the constant factors on a score out of a kernel's inner loop."""

import math
from dataclasses import replace
from functools import lru_cache

from attnfuse.ir.expr import Expr, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.traversal import rewrite

_MOST_EXTREME = 2.0**24  # a constant beyond this is there to keep a number in range


@lru_cache(maxsize=1024)
def merge_factors(site: Site) -> Site:
    """x * a / b = x * (a / b), where x is a product or the tanh of one. No mask is touched, so the
    site keeps its summary."""

    def merged(node: Expr) -> Expr | None:
        inner, outer_factor = _factored(node)
        core, inner_factor = _factored(inner)
        factor = inner_factor * outer_factor
        is_plain = core.op in (Op.DOT, Op.TANH) and Op.DOT in core.ops
        return core * factor if is_plain and _is_moderate(factor) else None

    return site if site.same_bits else replace(site, score=rewrite(site.score, merged))


def has_a_temperature(site: Site) -> bool:
    """Whether the site's results depend on its scores only through their exponentials."""
    return site.is_plain_softmax and not site.same_bits


def split_temperature(masked: Expr, unmasked: Expr) -> tuple[Expr, Expr, float]:
    """The cores of a score's two forms, and a constant c > 0 with score = core * c in both. A
    softmax can then find the largest core, and take exp((core - largest) * c)."""
    (core, factor), (unmasked_core, unmasked_factor) = _split(masked), _split(unmasked)
    return (core, unmasked_core, factor) if factor == unmasked_factor else (masked, unmasked, 1.0)


def _split(score: Expr) -> tuple[Expr, float]:
    """Of the masks, only -inf is the same at any scale."""
    if score.op == Op.WHERE and any(x.is_const(-math.inf) for x in score.args[1:]):
        condition, then, otherwise = score.args
        if then.is_const(-math.inf):
            condition, then, otherwise = ~condition, otherwise, then
        core, factor = _split(then)
        return where(condition, core, otherwise), factor
    return _factored(score) if score.op == Op.MUL else (score, 1.0)


def _factored(x: Expr) -> tuple[Expr, float]:
    orders = {Op.MUL: (x.args, x.args[::-1]), Op.DIV: (x.args,)}.get(x.op, ())
    for core, factor in orders:
        if x.kind == "float" and factor.is_const() and _is_moderate(factor.value):
            return core, factor.value if x.op == Op.MUL else 1 / factor.value
    return x, 1.0


def _is_moderate(factor: float) -> bool:
    return 1 / _MOST_EXTREME < factor < _MOST_EXTREME
