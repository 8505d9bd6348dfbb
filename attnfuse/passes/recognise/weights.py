"""The algebra of attention weights: any spelling of a softmax, reduced to what a kernel returns.

A kernel gives sum(softmax(s) * w * v), and each row's m = max(s) and l = sum(exp(s - m)). So

    sum(exp(s - c) * w * v) = sum(softmax(s) * w * v) * l * exp(m - c)

for any c that is constant along the keys, and sums, maxima and log-sum-exps follow from m and l.
docs/numerics.md lists each identity with the condition under which it holds.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from attnfuse.ir.expr import FALSE, ONE, TRUE, Expr, apply, const, where
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.traversal import find, rewrite, walk
from attnfuse.passes.reasons import Decline

_MOST_TERMS = 8  # each is a kernel
# The least weights whose logarithms join a score. A learnt one of zero still has a gradient, which
# would underflow far below the row's maximum.
_LEAST_WEIGHT, _LEAST_LEARNT_WEIGHT = 2.0**-126, 2.0**-60


@dataclass(frozen=True)
class KernelWork:
    """One kernel's work. In an expression it stands as a "result", "row_max" or "row_sum" node."""

    score: Expr
    value: Expr
    weight: Expr = ONE
    keeps_nan: Expr = TRUE
    sink: Expr | None = None
    empty_is_zero: bool = False

    def part(self, op: Op) -> Expr:
        return Expr(op, "float", (), self)


@dataclass(frozen=True)
class _Term:
    """factor * weight * core, where only the factor is constant along the keys."""

    core: Expr  # a softmax or an exp
    factor: Expr = ONE
    weight: Expr = ONE
    keeps_nan: Expr = TRUE


def resolve(
    result: Expr, key: Expr, is_learnt: Callable[[Expr], bool]
) -> tuple[Expr, list[KernelWork]]:
    """The result in terms of kernels, with no softmax or reduction left."""
    result = rewrite(result, _normalised)
    reductions = find(Op.REDUCE, result)
    if len(reductions) == 1 and Op.SOFTMAX not in result.ops:
        raise NotNormalised("its weights are never normalised")
    if is_learnt(result) and not _maximum_cancels(result):
        raise Decline("its gradient flows through the row maximum", "detach the maximum")
    algebra = _Algebra(key, reductions, is_learnt)
    for node in reductions:  # the kernels first, since the statistics are read off them
        if node.value == "attend":
            algebra.resolved(node)
    resolved = algebra.resolved(result)
    used = [node.value for node in walk(resolved) if isinstance(node.value, KernelWork)]
    return resolved, list(dict.fromkeys(used))


def bare(x: Expr) -> Expr:
    return bare(x.args[0]) if x.op in ROUNDINGS else x


def _per_key(x: Expr) -> bool:
    """Whether `x` depends on one key's score, and not only on whole rows."""
    return any(n.op in (Op.DOT, Op.SOFTMAX) for n in walk(x, stop=lambda n: n.op == Op.REDUCE))


def _is_statistic(x: Expr) -> bool:
    """Whether `x` comes from whole rows, and is the same for each of their keys."""
    keys = {node.args[0] for node in find(Op.REDUCE, x)}
    return bool(keys) and keys.isdisjoint(x.axes) and not _per_key(x)


def _shifted(x: Expr) -> tuple[Expr, Expr]:
    """`(s, c)` with x = s - c, where c is made of row statistics."""
    inner = bare(x)
    if inner.op in (Op.SUB, Op.ADD) and _is_statistic(inner.args[1]):
        score, shift = _shifted(inner.args[0])
        return score, shift + (inner.args[1] if inner.op == Op.SUB else -inner.args[1])
    return x, const(0.0)


def _maxima(x: Expr) -> set[Expr]:
    """What `x` is the largest of."""
    if x.op in (Op.DETACH, *ROUNDINGS) and Op.REDUCE in x.ops:
        return _maxima(x.args[0])
    return _maxima(x.args[0]) | _maxima(x.args[1]) if x.op == Op.MAX and Op.REDUCE in x.ops else {x}


def _is_row_maximum(shift: Expr, score: Expr, *sinks: Expr) -> bool:
    found = {n.args[1] if n.op == Op.REDUCE and n.value == "max" else (n,) for n in _maxima(shift)}
    return found == {score, *((sink,) for sink in sinks)}


def _normalised(node: Expr) -> Expr | None:
    """Put the stable spellings of a softmax into the one that a kernel computes directly."""
    if node.op == Op.SOFTMAX and not node.value:  # softmax(s - max(s)) = softmax(s)
        score, shift = _shifted(node.args[0])
        sinks = [bare(sink) for sink in node.args[1:]]
        if all(sink.op == Op.SUB and sink.args[1] is shift for sink in sinks):
            sinks = [sink.args[0] for sink in sinks]
            if _is_row_maximum(shift, score, *sinks):
                return Expr(Op.SOFTMAX, "float", (score, *sinks), False)
    if node.op == Op.MUL:
        for x, inverse in (node.args, node.args[::-1]):
            if bare(inverse).op == Op.DIV and bare(inverse).args[0] is ONE:
                return _divided(x, bare(inverse).args[1])
    return _divided(*node.args) if node.op == Op.DIV else None


def _divided(x: Expr, total: Expr) -> Expr | None:
    """exp(s - max(s)) / sum(exp(s - max(s))) = softmax(s), also behind a weight or the values."""
    x, total = bare(x), bare(total)
    if total.op != Op.REDUCE or total.value != "sum" or bare(total.args[1]).op != Op.EXP:
        return None
    if x is bare(total.args[1]):
        score, shift = _shifted(x.args[0])
        return Expr(Op.SOFTMAX, "float", (score,), False) if _is_row_maximum(shift, score) else None
    if x.op == Op.MUL and not _per_key(x.args[1]):
        inner = _divided(x.args[0], total)
        return None if inner is None else inner * x.args[1]
    if x.op == Op.REDUCE and x.value == "attend":
        inner = _divided(x.args[1], total)
        return (
            None
            if inner is None
            else Expr(Op.REDUCE, "float", (x.args[0], inner, x.args[2]), "attend")
        )
    return None


def _maximum_cancels(result: Expr) -> bool:
    """Whether the result is the same for any shift, so that no gradient reaches a maximum.

    Each node's degree is the power of exp(-shift) that it scales with; NaN if there is none.
    """
    degrees: dict[Expr, float] = {}
    shifts: set[Expr] = set()
    for node in walk(result):
        args = [degrees[arg] for arg in node.args]
        if node.op == Op.DETACH:
            degree = 0.0
        elif node.op == Op.REDUCE and node.value == "max":
            degree = math.nan
        elif node.op == Op.EXP and math.isnan(args[0]):
            score, shift = _shifted(node.args[0])
            shifts.add(shift)
            degree = 1.0 if degrees[score] == 0 and len(shifts) == 1 else math.nan
        elif node.op in (Op.MUL, Op.DIV) or (node.op == Op.REDUCE and node.value != "logsumexp"):
            degree = args[0] - args[1] if node.op == Op.DIV else sum(args)
        elif node.op in (Op.ADD, Op.SUB, Op.NEG, Op.WHERE, *ROUNDINGS):
            sides = {degrees[a] for a in node.args if a.kind == "float" and not a.is_const(0)}
            degree = sides.pop() if len(sides) == 1 else math.nan if sides else 0.0
        else:
            degree = 0.0 if all(arg == 0 for arg in args) else math.nan
        degrees[node] = degree
    return degrees[result] == 0


class _Algebra:
    def __init__(
        self, key: Expr, reductions: list[Expr], is_learnt: Callable[[Expr], bool]
    ) -> None:
        self.key, self.is_learnt = key, is_learnt
        self.by_score: dict[Expr, KernelWork] = {}
        self._summed_whole = {bare(node.args[1]) for node in reductions if node.value == "sum"}
        self._known: dict[Expr, Expr] = {}

    def resolved(self, x: Expr) -> Expr:
        """`x`, which is constant along the keys, in terms of kernels."""
        if x not in self._known:
            self._known[x] = self._resolve(x)
        return self._known[x]

    def _resolve(self, x: Expr) -> Expr:
        if Op.REDUCE not in x.ops:
            if _per_key(x):
                raise Decline("a single score is used outside its softmax")
            return x
        if x.op in (Op.SOFTMAX, Op.NAN_TO_ZERO):
            raise Decline("a single weight is used outside its sum")
        if x.op != Op.REDUCE:
            return apply(x.op, *map(self.resolved, x.args))
        if x.value in ("attend", "sum"):
            terms = self._terms(x.args[1])
            value = x.args[2] if x.value == "attend" else None
            return sum((self._summed(term, value, len(terms) == 1) for term in terms), const(0.0))
        score, shift = _shifted(x.args[1])
        attention = self._with_score(score)
        top = attention.part(Op.ROW_MAX)
        if x.value == "logsumexp":
            top = where(top < math.inf, top + apply(Op.LOG, attention.part(Op.ROW_SUM)), top)
        return top - self.resolved(shift)

    def _with_score(self, score: Expr) -> KernelWork:
        _require_pointwise(score)
        return self.by_score.setdefault(score, KernelWork(score, ONE, empty_is_zero=True))

    def _summed(self, term: _Term, value: Expr | None, alone: bool) -> Expr:
        is_softmax = term.core.op == Op.SOFTMAX
        score, shift = (term.core.args[0], ONE) if is_softmax else _shifted(term.core.args[0])
        sink = term.core.args[1] if len(term.core.args) > 1 else None
        _require_pointwise(score)
        # Where eager sums every key too, what underflows beside the largest is lost in that sum.
        if not (is_softmax or term.core in self._summed_whole):
            score, weight = self._weighed_in_the_exponent(score, term.weight)
            term = replace(term, weight=weight, keeps_nan=TRUE)
        if alone and value is not None and Op.REDUCE not in term.factor.ops:
            term = replace(term, weight=term.weight * term.factor, factor=ONE)
        if sink is not None and sink.ops & {Op.DOT, Op.REDUCE, Op.SOFTMAX}:
            raise Decline("its extra softmax columns are scores of their own")
        if not is_softmax and value is None and term.weight is ONE:
            share = ONE
        else:
            empty_is_zero = term.core.value if is_softmax else True
            attention = KernelWork(
                score,
                ONE if value is None else value,
                term.weight,
                term.keeps_nan,
                sink,
                empty_is_zero,
            )
            if sink is None:
                self.by_score.setdefault(score, attention)
            share = attention.part(Op.RESULT)
        if is_softmax:
            return self._times(share, term.factor)
        source = self._with_score(score)
        top = apply(Op.EXP, source.part(Op.ROW_MAX) - self.resolved(shift))
        return share * self._times(source.part(Op.ROW_SUM) * top, term.factor)

    def _times(self, x: Expr, factor: Expr) -> Expr:
        """Divide where eager does: the slope of 1 / sum underflows long before that of x / sum."""
        if factor.op == Op.DIV:
            return self._times(x, factor.args[0]) / self.resolved(factor.args[1])
        if factor.op == Op.MUL:
            return self._times(x, factor.args[0]) * self.resolved(factor.args[1])
        return x * self.resolved(factor)

    def _weighed_in_the_exponent(self, score: Expr, weight: Expr) -> tuple[Expr, Expr]:
        """exp(s) * w = exp(s + log|w|) * sign(w). A key of no weight must not set the maximum that
        a kernel subtracts, or the others would underflow."""
        kept, weight = _as_mask(weight)
        if self.key in weight.axes:
            least = _LEAST_LEARNT_WEIGHT if self.is_learnt(weight) else _LEAST_WEIGHT
            size = apply(Op.DETACH, apply(Op.MAX, apply(Op.ABS, weight), least))
            score, weight = score + apply(Op.LOG, size), weight / size
        return where(kept, score, -math.inf), weight

    def _terms(self, x: Expr) -> list[_Term]:
        x = bare(x)
        if x.op == Op.SOFTMAX or (x.op == Op.EXP and _per_key(x)):
            return [_Term(x)]
        scored = [_per_key(arg) for arg in x.args]
        if x.op in (Op.ADD, Op.SUB) and all(scored):
            first, second = map(self._terms, x.args)
            if len(first + second) > _MOST_TERMS:
                raise Decline(f"it adds up more than {_MOST_TERMS} maps")
            return first + (second if x.op == Op.ADD else _negated(second))
        if x.op == Op.NEG:
            return _negated(self._terms(x.args[0]))
        if x.op == Op.DETACH:
            return [_detached(term) for term in self._terms(x.args[0])]
        if x.op == Op.NAN_TO_ZERO:
            return _without_nan(self._terms(x.args[0]))
        if x.op in (Op.MUL, Op.DIV) and scored == [True, False]:
            return [self._scaled(term, x.op, x.args[1]) for term in self._terms(x.args[0])]
        if x.op == Op.MUL and scored == [False, True]:
            return [self._scaled(term, x.op, x.args[0]) for term in self._terms(x.args[1])]
        if x.op == Op.WHERE and any(arg.is_const(0) for arg in x.args[1:]):
            kept, weights = (~x.args[0], x.args[2]) if x.args[1].is_const(0) else x.args[:2]
            terms = self._terms(weights)
            if kept is apply(Op.EQ, weights, weights):  # where(isnan(p), 0, p)
                return _without_nan(terms)
            if not kept.ops & {Op.DOT, Op.SOFTMAX, Op.REDUCE}:
                return [_masked(term, kept) for term in terms]
        raise Decline(
            "the weights are not a multiple of the softmax",
            "only scaling and masking may come between the softmax and the values",
        )

    def _scaled(self, term: _Term, op: Op, by: Expr) -> _Term:
        if self.key not in by.axes:
            return replace(term, factor=apply(op, term.factor, by))
        if Op.REDUCE in by.ops:
            raise Decline("a factor on the weights depends on the whole row")
        return replace(term, weight=apply(op, term.weight, by))


def _masked(term: _Term, kept: Expr) -> _Term:
    """The factor goes under the mask too: outside it, an infinite one would turn zeros to NaN."""
    if Op.REDUCE in term.factor.ops:
        raise Decline("its weights are masked after a hand-written normalisation")
    return _Term(term.core, ONE, where(kept, term.weight * term.factor, 0.0), term.keeps_nan & kept)


def _without_nan(terms: list[_Term]) -> list[_Term]:
    """A kernel clears whole rows of NaN, which is all that a softmax by itself can hold."""
    term = terms[0]
    if len(terms) > 1 or term.core.op != Op.SOFTMAX or not _is_finite(term.weight * term.factor):
        raise Decline(
            "NaN is cleared from its weights after a step that could make it",
            "call nan_to_num on the softmax itself",
        )
    return [replace(term, keeps_nan=FALSE)]


def _is_finite(x: Expr) -> bool:
    """Whether `x` is made of constants and choices between them, as a mask and dropout are."""
    floats = (n for n in walk(x, stop=lambda n: n.kind != "float") if n.kind == "float")
    return all(
        math.isfinite(n.value) if n.is_const() else n.op in (Op.WHERE, Op.MUL, Op.NEG, *ROUNDINGS)
        for n in floats
    )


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


def _negated(terms: list[_Term]) -> list[_Term]:
    return [replace(term, factor=-term.factor) for term in terms]


def _detached(term: _Term) -> _Term:
    core = Expr(
        term.core.op, "float", tuple(apply(Op.DETACH, a) for a in term.core.args), term.core.value
    )
    return _Term(core, apply(Op.DETACH, term.factor), apply(Op.DETACH, term.weight), term.keeps_nan)


def _require_pointwise(score: Expr) -> None:
    if score.ops & {Op.REDUCE, Op.SOFTMAX, Op.NAN_TO_ZERO}:
        raise Decline("a score depends on the other scores of its row")
    if Op.DOT not in score.ops:
        raise NoProduct("its scores do not come from a product of queries and keys")


class NotNormalised(Decline):
    """A division may still follow the product."""


class NoProduct(Decline):
    """Reading stopped before it reached a product; the reader's obstacles say why."""
