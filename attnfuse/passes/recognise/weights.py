"""The algebra of attention weights: any spelling of a softmax, reduced to what a kernel returns.

A kernel gives sum(softmax(s) * w * v), and each row's m = max(s) and l = sum(exp(s - m)). So

    sum(exp(s - c) * w * v) = sum(softmax(s) * w * v) * l * exp(m - c)

for any c that is constant along the keys, and sums, maxima and log-sum-exps follow from m and l.

Weights of any other form are computed as they stand, by a kernel with no softmax. If they hold a
softmax or a row's statistic, that comes from an earlier pass over the keys.

docs/numerics.md lists each identity with the condition under which it holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from attnfuse.ir.expr import ONE, TRUE, Expr, apply, const, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.reductions import MOST_PLACES, SOFTMAX, SUM, Reduction
from attnfuse.ir.transforms.visibility import hidden_unless
from attnfuse.ir.traversal import find, rewrite, substitute, walk
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.entropy import as_entropy
from attnfuse.passes.recognise.rows import (
    RowOp,
    bare,
    normalised,
    per_key,
    shifted,
)
from attnfuse.passes.recognise.terms import NoTerms, WeightTerm, terms_of

# The least weights whose logarithms join a score. A learnt one of zero still has a gradient, which
# would underflow far below the row's maximum.
_LEAST_WEIGHT, _LEAST_LEARNT_WEIGHT = 2.0**-126, 2.0**-60
_OF_A_MAXIMUM = {
    RowOp.MAX: "maximum",
    RowOp.FIRST_MAX: "first",
    RowOp.ARGMAX: "place",
    RowOp.MAX_COUNT: "count",
}
_WITH_A_GRADIENT = ("maximum", "first")  # "top" is the same number without one


@dataclass(frozen=True)
class KernelWork:
    """One kernel's work. Expressions refer to it by its outputs."""

    key: Expr  # the axis that it sums over
    score: Expr  # it may hold a softmax, and the parts of earlier work
    value: Expr = ONE
    weight: Expr = ONE
    keeps_nan: Expr = TRUE
    sink: Expr | None = None
    empty_is_zero: bool = True
    reduction: Reduction = SOFTMAX  # that weighs the values

    def output(self, name: str = "out") -> Expr:
        return Expr(Op.OUTPUT, "float", (), Output(self, name))


class Output(NamedTuple):
    work: KernelWork
    name: str  # "out" for the weighted values, "top", or a result in `ir/reductions.py`


def resolve(result: Expr, key: Expr, is_learnt: Callable[[Expr], bool]) -> Expr:
    """The result in terms of kernels, with no reduction left. Its softmaxes run over `key`."""
    result = rewrite(result, normalised)
    reductions = find(Op.REDUCE, result)
    algebra = _Algebra(key, reductions, is_learnt)
    for node in reductions:  # the kernels first, since the statistics are read off them
        if node.value == RowOp.ATTEND:
            algebra.resolved(node)
    return algebra.resolved(result)


class _Algebra:
    def __init__(
        self, key: Expr, reductions: list[Expr], is_learnt: Callable[[Expr], bool]
    ) -> None:
        self.key, self.is_learnt, self.is_normalised = key, is_learnt, len(reductions) > 1
        self.by_score: dict[tuple[Expr, Expr, Reduction], KernelWork] = {}
        self._summed_whole = {bare(node.args[1]) for node in reductions if node.value == RowOp.SUM}
        self._known: dict[Expr, Expr] = {}

    def resolved(self, x: Expr) -> Expr:
        """`x`, which is constant along the keys, in terms of kernels."""
        if x not in self._known:
            self._known[x] = self._resolve(x)
        return self._known[x]

    def _resolve(self, x: Expr) -> Expr:
        if Op.REDUCE not in x.ops:
            if per_key(x):
                raise Decline(Reason.SINGLE_SCORE)
            return x
        if x.op in (Op.SOFTMAX, Op.NAN_TO_ZERO):
            raise Decline(Reason.SINGLE_WEIGHT)
        if x.op != Op.REDUCE:
            found = apply(x.op, *map(self.resolved, x.args))
            return rewrite(found, _with_no_gradient) if x.op == Op.DETACH else found
        key, body = x.args[:2]
        if x.value == RowOp.SUM and key is self.key and (e := self._entropy(body)) is not None:
            return e
        if x.value in (RowOp.ATTEND, RowOp.SUM):
            value = x.args[2] if x.value == RowOp.ATTEND else None
            try:
                terms = terms_of(body, key) if self.is_normalised or Op.SOFTMAX in body.ops else []
            except NoTerms:
                terms = []
            # A softmax along the keys is none along the queries.
            if not terms or not all(map(_is_pointwise, terms)) or key is not self.key:
                return self._as_it_stands(key, body, value)
            parts = (self._summed(key, term, value, len(terms) == 1) for term in terms)
            return sum(parts, const(0.0))
        score, shift = shifted(body) if key is self.key else (body, const(0.0))
        attention = self._with_score(key, self._with_earlier_passes(score))
        if x.value == RowOp.PICK:
            return self._picked(attention, shift)
        if x.value == RowOp.LOGSUMEXP:
            top, total = attention.output("top"), attention.output("total")
            return where(top < math.inf, top + apply(Op.LOG, total), top) - self.resolved(shift)
        found = attention.output(_OF_A_MAXIMUM[x.value])
        if found.value.name not in _WITH_A_GRADIENT:
            return found
        return (found if self.is_learnt(body) else attention.output("top")) - self.resolved(shift)

    def _picked(self, work: KernelWork, shift: Expr) -> Expr:
        """The largest score goes first, as in `log_softmax`, or a small loss would lose digits."""
        if hidden_unless(work.score, work.key)[1] > -math.inf:  # a kernel may skip the label's key
            raise Decline(Reason.GATHERED_SCORES)
        if bare(shift) is not Expr(Op.REDUCE, "float", (work.key, work.score), RowOp.LOGSUMEXP):
            return work.output("picked") - self.resolved(shift)
        return work.output("picked") - work.output("top") - apply(Op.LOG, work.output("total"))

    def _entropy(self, body: Expr) -> Expr | None:
        """sum(c * p * log(p)) = -c * entropy"""
        size = self.key.size
        found = as_entropy(body, self.key, size.value if size.is_const() else MOST_PLACES)
        if found is None or not _is_pointwise(WeightTerm(found[0])):
            return None
        softmax, factor = found
        work = self._with_score(self.key, self._with_earlier_passes(softmax.args[0]))
        is_cleared = apply(Op.EQ, work.output("total"), 0.0) & bool(softmax.value)
        return where(is_cleared, 0.0, work.output("entropy")) * -factor

    def _as_it_stands(self, key: Expr, weight: Expr, value: Expr | None) -> Expr:
        """sum(w / c * v) = sum(w * v) / c, so that a row's own sum needs no second pass."""
        inner = bare(weight)
        orders = {Op.MUL: (inner.args, inner.args[::-1]), Op.DIV: (inner.args,)}
        for rest, by in orders.get(inner.op, ()):
            if Op.REDUCE in by.ops and key is self.key and key not in by.axes and not per_key(by):
                return apply(inner.op, self._as_it_stands(key, rest, value), self.resolved(by))
        score = self._with_earlier_passes(weight)
        work = KernelWork(key, score, ONE if value is None else value, reduction=SUM)
        first = self.by_score.setdefault((key, score, SUM), work)
        return first.output("total") if value is None else work.output()

    def _with_earlier_passes(self, x: Expr) -> Expr:
        if Op.DOT not in x.ops:
            raise Decline(Reason.NO_PRODUCT)
        inner = (n for n in walk(x, stop=lambda n: n.op == Op.REDUCE) if n.op == Op.REDUCE)
        found = substitute(x, {node: self.resolved(node) for node in inner})
        if Op.DOT not in found.ops:
            raise Decline(Reason.OTHER_KEYS)
        return rewrite(found, lambda node: node.args[1] if node.op == Op.NAN_TO_ZERO else None)

    def _with_score(self, key: Expr, score: Expr) -> KernelWork:
        return self.by_score.setdefault((key, score, SOFTMAX), KernelWork(key, score))

    def _summed(self, key: Expr, term: WeightTerm, value: Expr | None, alone: bool) -> Expr:
        is_softmax = term.core.op == Op.SOFTMAX
        score, shift = (term.core.args[0], ONE) if is_softmax else shifted(term.core.args[0])
        sink = term.core.args[1] if len(term.core.args) > 1 else None
        if Op.DOT not in score.ops:
            raise Decline(Reason.NO_PRODUCT)
        is_cleared = term.keeps_nan is not TRUE and term.core not in self._summed_whole
        # Where eager sums every key too, what underflows beside the largest is lost in that sum.
        if not (is_softmax or term.core in self._summed_whole):
            score, weight = self._weighed_in_the_exponent(key, score, term.weight)
            term = replace(term, weight=weight, keeps_nan=TRUE)
        if alone and value is not None and Op.REDUCE not in term.factor.ops:
            term = replace(term, weight=term.weight * term.factor, factor=ONE)
        if sink is not None and sink.ops & {Op.DOT, Op.REDUCE, Op.SOFTMAX}:
            raise Decline(Reason.SCORED_SINKS)
        if not is_softmax and value is None and term.weight is ONE:
            share = ONE
        else:
            empty_is_zero = term.core.value if is_softmax else True
            attention = KernelWork(
                key,
                score,
                ONE if value is None else value,
                term.weight,
                term.keeps_nan,
                sink,
                empty_is_zero,
            )
            if sink is None:
                self.by_score.setdefault((key, score, SOFTMAX), attention)
            share = attention.output()
        if is_softmax:
            return self._times(share, term.factor)
        source = self._with_score(key, score)
        total, gap = source.output("total"), source.output("top") - self.resolved(shift)
        if is_cleared:  # a row that the mask clears whole is zero, even if its shift is not finite
            gap = where(apply(Op.EQ, total, 0.0), 0.0, gap)
        return share * self._times(total * apply(Op.EXP, gap), term.factor)

    def _times(self, x: Expr, factor: Expr) -> Expr:
        """Divide where eager does: the slope of 1 / sum underflows long before that of x / sum."""
        if factor.op == Op.DIV:
            return self._times(x, factor.args[0]) / self.resolved(factor.args[1])
        if factor.op == Op.MUL:
            return self._times(x, factor.args[0]) * self.resolved(factor.args[1])
        return x * self.resolved(factor)

    def _weighed_in_the_exponent(self, key: Expr, score: Expr, weight: Expr) -> tuple[Expr, Expr]:
        """exp(s) * w = exp(s + log|w|) * sign(w). A key of no weight must not set the maximum that
        a kernel subtracts, or the others would underflow."""
        kept, weight = _as_mask(weight)
        if key in weight.axes:
            least = _LEAST_LEARNT_WEIGHT if self.is_learnt(weight) else _LEAST_WEIGHT
            size = apply(Op.DETACH, apply(Op.MAX, apply(Op.ABS, weight), least))
            score, weight = score + apply(Op.LOG, size), weight / size
        return where(kept, score, -math.inf), weight


def _with_no_gradient(node: Expr) -> Expr | None:
    is_maximum = node.op == Op.OUTPUT and node.value.name in _WITH_A_GRADIENT
    return node.value.work.output("top") if is_maximum else None


def _as_mask(weight: Expr) -> tuple[Expr, Expr]:
    """`(kept, rest)` with weight = where(kept, rest, 0)."""
    if weight.op == Op.MUL:
        (left, x), (right, y) = map(_as_mask, weight.args)
        return left & right, x * y
    if weight.op in (Op.DIV, Op.DETACH):
        kept, rest = _as_mask(weight.args[0])
        return kept, apply(weight.op, rest, *weight.args[1:])
    if weight.op == Op.WHERE and any(arg.is_const(0) for arg in weight.args[1:]):
        condition, then, otherwise = weight.args
        kept, rest = _as_mask(otherwise if then.is_const(0) else then)
        return kept & (~condition if then.is_const(0) else condition), rest
    return TRUE, weight


def _is_pointwise(term: WeightTerm) -> bool:
    """Whether its score is free of the other scores of the row."""
    score = term.core.args[0] if term.core.op == Op.SOFTMAX else shifted(term.core.args[0])[0]
    return not score.ops & {Op.REDUCE, Op.SOFTMAX, Op.NAN_TO_ZERO}
