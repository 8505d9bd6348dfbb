"""Moving scales off a product's features, which are many, onto its result.

dot(q * s, k * t) = dot(q, k) * s * t        sum(p * (v * s)) = sum((p * s) * v)
"""

from collections.abc import Collection
from dataclasses import replace
from functools import lru_cache

import torch

from attnfuse.ir.build import dot
from attnfuse.ir.expr import ONE, Expr, apply
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.program import Site
from attnfuse.ir.traversal import find, substitute

_MOST_EXTREME = 2.0**24  # a constant beyond this is there to keep the sum in range


@lru_cache(maxsize=1024)
def unscaled(site: Site) -> Site:
    products = {p: unscaled_product(site.key, *p.args, moderate=()) for p in site.products}
    moved = {p: plain * scale for p, (plain, scale) in products.items() if not site.same_bits}
    score = substitute(site.score, moved)
    value, scale = _split(site.value, site.feature, None)
    return replace(site, score=score, value=value, weight=site.weight * scale)


def unscaled_product(
    keys: Expr, feature: Expr, query: Expr, key: Expr, *, moderate: Collection[Expr]
) -> tuple[Expr, Expr]:
    """The product, and the factor on it. `keys` is the key axis. The loads in `moderate` are known
    to be neither vast nor tiny."""
    query, query_scale = _split(query, feature, keys, moderate)
    key, key_scale = _split(key, feature, keys, moderate)
    return dot(feature, query, key), query_scale * key_scale


def _split(
    x: Expr, feature: Expr, keys: Expr | None, moderate: Collection[Expr] = ()
) -> tuple[Expr, Expr]:
    """`(core, factor)` with x = core * factor, where the factor is constant along the features.

    A factor moves if it is free, being constant along `keys` too, or if the product can then read
    narrow numbers as they are stored. Its rounding is dropped, which is more exact.
    """
    bare, width = (x.args[0], 2) if x.op in ROUNDINGS else (x, 4)
    for core, factor in {Op.MUL: (bare.args, bare.args[::-1]), Op.DIV: (bare.args,)}.get(
        bare.op, ()
    ):
        is_extreme = factor.is_const() and not 1 / _MOST_EXTREME < abs(factor.value) < _MOST_EXTREME
        is_free = keys is not None and keys not in factor.axes
        stored = [node for node in find(Op.LOAD, core) if feature in node.axes]
        is_narrow = bool(stored) and all(node.value.dtype.itemsize < width for node in stored)
        # A tensor may hold any factor, so only numbers of a small range can do without it.
        is_known = all(node in moderate for node in find(Op.LOAD, factor))
        is_safe = is_known or all(map(_has_a_small_range, stored))
        may_move = (is_free or is_narrow) and is_safe and not is_extreme
        if feature in core.axes - factor.axes and may_move:
            rest, scale = _split(core, feature, keys, moderate)
            return rest, scale * apply(bare.op, ONE, factor)
    return x, ONE


def _has_a_small_range(load: Expr) -> bool:
    return load.value.dtype.itemsize == 1 or load.value.dtype == torch.float16
