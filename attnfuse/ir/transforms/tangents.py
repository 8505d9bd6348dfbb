"""A site's tangents, as further sites that are plain sums.

The reductions say how a score's gradient follows from the results' gradients. That is linear, so
its coefficients also carry the scores' tangents ds forward. For a softmax with probabilities p:

    d_out   = sum((p * ds * w + p * dw) * v)  +  sum(p * w * dv)  -  sum(p * ds) * out
    d_total = sum(p * total * ds)
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from attnfuse.ir.build import axis, convert, dot, given, load
from attnfuse.ir.expr import ONE, TRUE, ZERO, Expr, Operand, apply, const, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Layout, Site
from attnfuse.ir.reductions import KEY, NOISE, OF_RESULT, SCORE, SOFTMAX, SUM, TOP, WEIGHED
from attnfuse.ir.transforms.derivative import cotangents
from attnfuse.ir.traversal import substitute, walk

_STATS = Operand("row_stats", torch.float32)
_NOTHING, _NO_NOISE = const(0.0), given("no_noise")


@dataclass(frozen=True)
class Tangents:
    """Each site takes the operands, then the tangents and then the stats. A number for
    each row is the sum of the totals of some sites."""

    weighed: list[Site]  # their results add to the result's tangent
    of_result: list[Site]  # and so does this multiple of the result
    stats: list[list[Site]]  # of all but the top
    # With a plain softmax, the first of `weighed` has the total sum(p * ds), and that serves all.
    has_one_total: bool


def tangents(site: Site, varied: tuple[Operand, ...]) -> Tangents:
    assert site.stats is not None
    reducer, names = site.reducer, {each.name for each in site.operands}
    of = {each: Operand(_unused(f"t{n}", names), each.dtype) for n, each in enumerate(varied)}
    stats = replace(_STATS, name=_unused(_STATS.name, names))
    row = {x: load(stats, n, *site.stats.index) for n, x in enumerate(reducer.stored)}
    d_score, d_sink = (_tangent(x, of) for x in (site.score, site.sink))
    seeds = dict.fromkeys([WEIGHED, OF_RESULT, *reducer.d_stored], _NOTHING) | {NOISE: _NO_NOISE}

    def at(formula: Expr, score: Expr) -> Expr:
        return substitute(_smooth(formula), row | {SCORE: score, KEY: convert(site.key, "float")})

    def slope(seed: Expr, score: Expr) -> Expr:
        whole = sum((each.d_score(True) for each in site.reductions), _NOTHING)
        return at(_simplified(substitute(_smooth(whole), seeds | {seed: ONE})), score)

    def summed(score: Expr, value: Expr | None = None) -> Site | None:
        if Op.DOT not in score.ops or (value is not None and value.is_const(0)):
            return None
        fixed = {"weight": ONE, "sink": None, "keeps_nan": TRUE, "label": ZERO, "unrounded": False}
        operands = (*site.operands, *of.values(), stats)
        found = replace(site, operands=operands, score=score, reductions=(SUM,), **fixed)  # type: ignore[arg-type]
        found = replace(found, dtype=torch.float32, ignores_masked=False)
        return _without_values(found) if value is None else replace(found, value=value)

    def of_a_row(seed: Expr) -> list[Site]:
        parts = [summed(_times(slope(seed, site.score), d_score))]
        if site.sink is not None and not d_sink.is_const(0):  # it stands in for the first key
            first = where(site.products[0] < math.inf, slope(seed, site.sink) * d_sink, math.nan)
            parts.append(summed(where(site.key < 1, first, 0.0)))
        return [each for each in parts if each is not None]

    p = at(reducer.leader.probability(True), site.score)
    moved = _times(slope(WEIGHED, site.score) * site.weight, d_score)
    moved = _plus(moved, _times(p, _tangent(site.weight, of)))
    weighed = summed(moved, site.value), summed(p * site.weight, _tangent(site.value, of))
    return Tangents(
        [each for each in weighed if each is not None],
        of_a_row(OF_RESULT),
        list(map(of_a_row, reducer.d_stored)),
        site.is_plain_softmax
        and site.weight is ONE
        and site.sink is None
        and weighed[0] is not None,
    )


def _unused(name: str, taken: set[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def _smooth(formula: Expr) -> Expr:
    """Backward's probability is cut off at the largest score, which would cut its own slope."""
    gap = SCORE - TOP
    exact = apply(Op.EXP, gap - apply(Op.DETACH, apply(Op.MAX, gap, 0.0))) / given("total")
    safe = {
        TOP: where(SOFTMAX.has_keys, TOP, 0.0),
        given("total"): where(SOFTMAX.has_keys, given("total"), 1.0),
    }
    return substitute(formula, {SOFTMAX.probability(True): substitute(exact, safe)})


def _simplified(x: Expr) -> Expr:
    """Without the terms that a seed of zero has switched off."""
    args = [_simplified(arg) if arg.kind == "float" else arg for arg in x.args]
    if x.op == Op.MUL:
        return _times(*args)
    if x.op == Op.DIV and args[0].is_const(0):
        return _NOTHING
    if x.op == Op.WHERE and args[1].is_const(0) and args[2].is_const(0):
        return _NOTHING
    if x.op == Op.WHERE and _NO_NOISE in walk(x.args[0]):
        return args[2]  # the allowance for rounding
    return apply(x.op, *args) if x.op in (Op.ADD, Op.SUB, Op.NEG, Op.WHERE) else x


def _times(a: Expr, b: Expr) -> Expr:
    return _NOTHING if a.is_const(0) or b.is_const(0) else a * b


def _plus(a: Expr, b: Expr) -> Expr:
    return b if a.is_const(0) else a if b.is_const(0) else a + b


def _tangent(x: Expr | None, of: Mapping[Operand, Operand]) -> Expr:
    total = _NOTHING
    for node, slope in ({} if x is None else cotangents(x, ONE, of)).items():
        if node.op == Op.LOAD:
            change = load(of[node.value], *node.args)
        else:
            feature, query, key = node.args
            d_query, d_key = _tangent(query, of), _tangent(key, of)
            change = _plus(
                _NOTHING if d_query.is_const(0) else dot(feature, d_query, key),
                _NOTHING if d_key.is_const(0) else dot(feature, query, d_key),
            )
        total = _plus(total, _times(slope, change))
    return total


def _without_values(site: Site) -> Site:
    assert site.stats is not None
    feature = axis(site.feature.value, 0)
    out = Layout((*site.stats.shape, feature.size), (*site.stats.index, feature))
    return replace(site, feature=feature, value=ONE, out=out)
