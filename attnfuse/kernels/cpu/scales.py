"""Moving an fp8 cache's scales off its features, which are many, onto the scores and weights."""

from dataclasses import replace

import torch

from attnfuse.ir.build import ONE, dot
from attnfuse.ir.expr import Expr, substitute
from attnfuse.ir.factors import factorings
from attnfuse.ir.program import Site

_ROUNDINGS = {torch.bfloat16: "round_bf16", torch.float16: "round_f16"}


def unscaled(site: Site) -> Site:
    """q . (k * s) = (q . k) * s, and p * (v * s) = (p * s) * v."""
    products = {}
    for product in site.products:
        feature, query, key = product.args
        stored, scale = _factors(key, feature, site.dtype)
        products[product] = dot(feature, query, stored) * scale
    score = substitute(site.score, products)
    value, scale = _factors(site.value, site.feature, site.dtype)
    return replace(site, score=score, value=value, weight=site.weight * scale)


def _factors(x: Expr, feature: Expr, dtype: torch.dtype) -> tuple[Expr, Expr]:
    """A cast to the result's own dtype is dropped, which leaves the product more exact."""
    bare = x.args[0] if x.op == _ROUNDINGS.get(dtype) else x
    for stored, scale in factorings(bare, feature):
        if stored.op == "load" and stored.value.dtype.itemsize == 1:
            return stored, scale
    return x, ONE
