"""Attention weights as a sum of terms, each of which one kernel can compute."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from attnfuse.ir.expr import FALSE, ONE, TRUE, Expr, apply, where
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.traversal import walk
from attnfuse.passes.recognise.rows import bare, per_key

_MOST_TERMS = 8  # each is a kernel


@dataclass(frozen=True)
class WeightTerm:
    """factor * weight * core, where only the factor is constant along the keys."""

    core: Expr  # a softmax or an exp
    factor: Expr = ONE
    weight: Expr = ONE
    keeps_nan: Expr = TRUE


class NoTerms(Exception):
    """The weights are some other function of the scores."""


def terms_of(x: Expr, key: Expr) -> list[WeightTerm]:
    x = bare(x)
    if x.op not in _RULES or not per_key(x):
        raise NoTerms
    return _RULES[x.op](x, key)


def _sum(x: Expr, key: Expr) -> list[WeightTerm]:
    """sum((p + q) * v) = sum(p * v) + sum(q * v)"""
    if not all(map(per_key, x.args)):
        raise NoTerms
    first, second = (terms_of(arg, key) for arg in x.args)
    if len(first + second) > _MOST_TERMS:
        raise NoTerms
    return first + (second if x.op == Op.ADD else _negated(second))


def _product(x: Expr, key: Expr) -> list[WeightTerm]:
    """(f * w * p) * y = (f * y) * w * p if y is the same for all keys, else f * (w * y) * p"""
    weights, by = x.args if per_key(x.args[0]) or x.op == Op.DIV else x.args[::-1]
    if per_key(by):
        raise NoTerms
    terms = terms_of(weights, key)
    if key not in by.axes:
        return [replace(term, factor=apply(x.op, term.factor, by)) for term in terms]
    if Op.REDUCE in by.ops:
        raise NoTerms
    return [replace(term, weight=apply(x.op, term.weight, by)) for term in terms]


def _choice(x: Expr, key: Expr) -> list[WeightTerm]:
    """where(c, f * w * p, 0) = where(c, f * w, 0) * p, if the kernel clears NaN where c fails.

    The factor goes under the mask too: outside it, an infinite one would turn zeros to NaN.
    """
    if not any(arg.is_const(0) for arg in x.args[1:]):
        raise NoTerms
    kept, weights = (~x.args[0], x.args[2]) if x.args[1].is_const(0) else x.args[:2]
    terms = terms_of(weights, key)
    if kept is apply(Op.EQ, weights, weights):  # where(isnan(p), 0, p)
        return _without_nan(terms)
    if kept.ops & {Op.DOT, Op.SOFTMAX, Op.REDUCE} or any(Op.REDUCE in t.factor.ops for t in terms):
        raise NoTerms
    return [
        WeightTerm(t.core, ONE, where(kept, t.weight * t.factor, 0.0), t.keeps_nan & kept)
        for t in terms
    ]


def _without_nan(terms: list[WeightTerm]) -> list[WeightTerm]:
    """nan_to_num(w * p) = w * nan_to_num(p), if w is finite. A kernel clears whole rows of NaN,
    which is all that a softmax by itself can hold."""
    term = terms[0]
    if len(terms) > 1 or term.core.op != Op.SOFTMAX or not _is_finite(term.weight * term.factor):
        raise NoTerms
    return [replace(term, keeps_nan=FALSE)]


def _is_finite(x: Expr) -> bool:
    """Whether `x` is made of constants and choices between them, as a mask and dropout are."""
    floats = (n for n in walk(x, stop=lambda n: n.kind != "float") if n.kind == "float")
    return all(
        math.isfinite(n.value) if n.is_const() else n.op in (Op.WHERE, Op.MUL, Op.NEG, *ROUNDINGS)
        for n in floats
    )


def _negated(terms: list[WeightTerm]) -> list[WeightTerm]:
    return [replace(term, factor=-term.factor) for term in terms]


def _detached(term: WeightTerm) -> WeightTerm:
    core = Expr(
        term.core.op, "float", tuple(apply(Op.DETACH, a) for a in term.core.args), term.core.value
    )
    return WeightTerm(
        core, apply(Op.DETACH, term.factor), apply(Op.DETACH, term.weight), term.keeps_nan
    )


_RULES: dict[Op, Callable[[Expr, Expr], list[WeightTerm]]] = {
    **dict.fromkeys((Op.SOFTMAX, Op.EXP), lambda x, key: [WeightTerm(x)]),
    **dict.fromkeys((Op.ADD, Op.SUB), _sum),
    **dict.fromkeys((Op.MUL, Op.DIV), _product),
    Op.WHERE: _choice,
    Op.NEG: lambda x, key: _negated(terms_of(x.args[0], key)),
    Op.DETACH: lambda x, key: list(map(_detached, terms_of(x.args[0], key))),
    Op.NAN_TO_ZERO: lambda x, key: _without_nan(terms_of(x.args[0], key)),
}
