"""Moving an fp8 cache's scales off its features, which are many, onto the scores and weights."""

from dataclasses import replace

from attnfuse.ir.build import ONE, dot
from attnfuse.ir.expr import Expr, substitute
from attnfuse.ir.program import Site


def unscaled(site: Site) -> Site:
    """q . (k * s) = (q . k) * s, and p * (v * s) = (p * s) * v."""
    products = {}
    for product in site.products:
        feature, query, key = product.args
        stored, scale = _factors(key, feature)
        products[product] = dot(feature, query, stored) * scale
    score = substitute(site.score, products)
    value, scale = _factors(site.value, site.feature)
    return replace(site, score=score, value=value, weight=site.weight * scale)


def _factors(x: Expr, feature: Expr) -> tuple[Expr, Expr]:
    if x.op == "mul":
        for stored, scale in (x.args, x.args[::-1]):
            narrow = stored.op == "load" and stored.value.dtype.itemsize == 1
            if narrow and feature not in scale.axes:
                return stored, scale
    return x, ONE
