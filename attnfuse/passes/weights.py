"""The algebra of attention weights: any spelling of a softmax, reduced to what a kernel returns.

A kernel gives sum(softmax(s) * w * v), and each row's m = max(s) and l = sum(exp(s - m)). So

    sum(exp(s - c) * w * v) = sum(softmax(s) * w * v) * l * exp(m - c)

for any c that is constant along the keys, and sums, maxima and log-sum-exps follow from m and l.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from attnfuse.ir.build import FALSE, ONE, TRUE, apply, const, where
from attnfuse.ir.expr import Expr, find, rewrite, walk
from attnfuse.ir.primitives import ROUNDINGS
from attnfuse.passes.trace import Decline


@dataclass(frozen=True)
class Attention:
    """One kernel's work. In an expression it stands as a "result", "row_max" or "row_sum" node."""

    score: Expr
    value: Expr
    weight: Expr = ONE
    keeps_nan: Expr = TRUE
    sink: Expr | None = None
    empty_is_zero: bool = False

    def part(self, op: str) -> Expr:
        return Expr(op, "float", (), self)


@dataclass(frozen=True)
class _Term:
    """factor * weight * core, where only the factor is constant along the keys."""

    core: Expr  # a softmax or an exp
    factor: Expr = ONE
    weight: Expr = ONE
    keeps_nan: Expr = TRUE


def resolve(result: Expr, key: Expr, needs_grad: bool) -> tuple[Expr, list[Attention]]:
    """The result in terms of kernels, with no softmax or reduction left."""
    result = rewrite(result, _normalised)
    reductions = find("reduce", result)
    if len(reductions) == 1 and "softmax" not in result.ops:
        raise Decline("its weights are never normalised")
    if needs_grad and not _maximum_cancels(result):
        raise Decline("its gradient flows through the row maximum", "detach the maximum")
    algebra = _Algebra(key)
    for node in reductions:  # the kernels first, since the statistics are read off them
        if node.value == "attend":
            algebra.resolved(node)
    resolved = algebra.resolved(result)
    used = [node.value for node in walk(resolved) if isinstance(node.value, Attention)]
    return resolved, list(dict.fromkeys(used))


def bare(x: Expr) -> Expr:
    return bare(x.args[0]) if x.op in ROUNDINGS else x


def _per_key(x: Expr) -> bool:
    """Whether `x` depends on one key's score, and not only on whole rows."""
    return any(n.op in ("dot", "softmax") for n in walk(x, stop=lambda n: n.op == "reduce"))


def _shifted(x: Expr) -> tuple[Expr, Expr]:
    """`(s, c)` with x = s - c, where c is made of row statistics."""
    inner = bare(x)
    if inner.op in ("sub", "add") and "reduce" in inner.args[1].ops and not _per_key(inner.args[1]):
        score, shift = _shifted(inner.args[0])
        return score, shift + (inner.args[1] if inner.op == "sub" else -inner.args[1])
    return x, const(0.0)


def _maxima(x: Expr) -> set[Expr]:
    """What `x` is the largest of."""
    if x.op in ("detach", *ROUNDINGS) and "reduce" in x.ops:
        return _maxima(x.args[0])
    return _maxima(x.args[0]) | _maxima(x.args[1]) if x.op == "max" and "reduce" in x.ops else {x}


def _is_row_maximum(shift: Expr, score: Expr, *sinks: Expr) -> bool:
    found = {n.args[1] if n.op == "reduce" and n.value == "max" else (n,) for n in _maxima(shift)}
    return found == {score, *((sink,) for sink in sinks)}


def _normalised(node: Expr) -> Expr | None:
    """Put the stable spellings of a softmax into the one that a kernel computes directly."""
    if node.op == "softmax" and not node.value:  # softmax(s - max(s)) = softmax(s)
        score, shift = _shifted(node.args[0])
        sinks = [bare(sink) for sink in node.args[1:]]
        if all(sink.op == "sub" and sink.args[1] is shift for sink in sinks):
            sinks = [sink.args[0] for sink in sinks]
            if _is_row_maximum(shift, score, *sinks):
                return Expr("softmax", "float", (score, *sinks), False)
    if node.op == "mul":
        for x, inverse in (node.args, node.args[::-1]):
            if bare(inverse).op == "div" and bare(inverse).args[0] is ONE:
                return _divided(x, bare(inverse).args[1])
    return _divided(*node.args) if node.op == "div" else None


def _divided(x: Expr, total: Expr) -> Expr | None:
    """exp(s - max(s)) / sum(exp(s - max(s))) = softmax(s), also behind a weight or the values."""
    x, total = bare(x), bare(total)
    if total.op != "reduce" or total.value != "sum" or bare(total.args[1]).op != "exp":
        return None
    if x is bare(total.args[1]):
        score, shift = _shifted(x.args[0])
        return Expr("softmax", "float", (score,), False) if _is_row_maximum(shift, score) else None
    if x.op == "mul" and not _per_key(x.args[1]):
        inner = _divided(x.args[0], total)
        return None if inner is None else inner * x.args[1]
    if x.op == "reduce" and x.value == "attend":
        inner = _divided(x.args[1], total)
        return (
            None
            if inner is None
            else Expr("reduce", "float", (x.args[0], inner, x.args[2]), "attend")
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
        if node.op == "detach":
            degree = 0.0
        elif node.op == "reduce" and node.value == "max":
            degree = math.nan
        elif node.op == "exp" and math.isnan(args[0]):
            score, shift = _shifted(node.args[0])
            shifts.add(shift)
            degree = 1.0 if degrees[score] == 0 and len(shifts) == 1 else math.nan
        elif node.op in ("mul", "div") or (node.op == "reduce" and node.value != "logsumexp"):
            degree = args[0] - args[1] if node.op == "div" else sum(args)
        elif node.op in ("add", "sub", "neg", "where", *ROUNDINGS):
            sides = {degrees[a] for a in node.args if a.kind == "float" and not a.is_const(0)}
            degree = sides.pop() if len(sides) == 1 else math.nan if sides else 0.0
        else:
            degree = 0.0 if all(arg == 0 for arg in args) else math.nan
        degrees[node] = degree
    return degrees[result] == 0


class _Algebra:
    def __init__(self, key: Expr) -> None:
        self.key = key
        self.by_score: dict[Expr, Attention] = {}

    def resolved(self, x: Expr) -> Expr:
        """`x`, which is constant along the keys, in terms of kernels."""
        if "reduce" not in x.ops:
            if _per_key(x):
                raise Decline("a single score is used outside its softmax")
            return x
        if x.op != "reduce":
            return apply(x.op, *map(self.resolved, x.args))
        if x.value in ("attend", "sum"):
            terms = self._terms(x.args[1])
            value = x.args[2] if x.value == "attend" else None
            return sum((self._summed(term, value, len(terms) == 1) for term in terms), const(0.0))
        score, shift = _shifted(x.args[1])
        attention = self._with_score(score)
        top = attention.part("row_max")
        top = top if x.value == "max" else top + apply("log", attention.part("row_sum"))
        return top - self.resolved(shift)

    def _with_score(self, score: Expr) -> Attention:
        _require_pointwise(score)
        return self.by_score.setdefault(score, Attention(score, ONE, empty_is_zero=True))

    def _summed(self, term: _Term, value: Expr | None, alone: bool) -> Expr:
        if alone and value is not None and "reduce" not in term.factor.ops:
            term = replace(term, weight=term.weight * term.factor, factor=ONE)
        is_softmax = term.core.op == "softmax"
        score, shift = (term.core.args[0], ONE) if is_softmax else _shifted(term.core.args[0])
        sink = term.core.args[1] if len(term.core.args) > 1 else None
        _require_pointwise(score)
        if sink is not None and sink.ops & {"dot", "reduce", "softmax"}:
            raise Decline("its extra softmax columns are scores of their own")
        if term.keeps_nan is not TRUE and "reduce" in term.factor.ops:
            raise Decline("its weights are masked after a hand-written normalisation")
        if not is_softmax and value is None and term.weight is ONE:
            share = ONE
        else:
            empty_is_zero = term.core.value if is_softmax else True
            attention = Attention(
                score,
                ONE if value is None else value,
                term.weight,
                term.keeps_nan,
                sink,
                empty_is_zero,
            )
            if sink is None:
                self.by_score.setdefault(score, attention)
            share = attention.part("result")
        if not is_softmax:
            source = self._with_score(score)
            share *= source.part("row_sum") * apply(
                "exp", source.part("row_max") - self.resolved(shift)
            )
        return share * self.resolved(term.factor)

    def _terms(self, x: Expr) -> list[_Term]:
        x = bare(x)
        if x.op == "softmax" or (x.op == "exp" and _per_key(x)):
            return [_Term(x)]
        scored = [_per_key(arg) for arg in x.args]
        if x.op in ("add", "sub") and all(scored):
            second = self._terms(x.args[1])
            return self._terms(x.args[0]) + (second if x.op == "add" else _negated(second))
        if x.op == "neg":
            return _negated(self._terms(x.args[0]))
        if x.op == "detach":
            return [_detached(term) for term in self._terms(x.args[0])]
        if x.op == "nan_to_zero" and len(terms := self._terms(x.args[0])) == 1:
            return [replace(terms[0], keeps_nan=FALSE)]
        if x.op in ("mul", "div") and scored == [True, False]:
            return [self._scaled(term, x.op, x.args[1]) for term in self._terms(x.args[0])]
        if x.op == "mul" and scored == [False, True]:
            return [self._scaled(term, x.op, x.args[0]) for term in self._terms(x.args[1])]
        if x.op == "where" and any(arg.is_const(0) for arg in x.args[1:]):
            kept, weights = (~x.args[0], x.args[2]) if x.args[1].is_const(0) else x.args[:2]
            terms = self._terms(weights)
            if kept is apply("eq", weights, weights) and len(terms) == 1:  # where(isnan(p), 0, p)
                return [replace(terms[0], keeps_nan=FALSE)]
            if not kept.ops & {"dot", "softmax", "reduce"}:
                return [
                    replace(t, weight=where(kept, t.weight, 0.0), keeps_nan=t.keeps_nan & kept)
                    for t in terms
                ]
        raise Decline(
            "the weights are not a multiple of the softmax",
            "only scaling and masking may come between the softmax and the values",
        )

    def _scaled(self, term: _Term, op: str, by: Expr) -> _Term:
        if self.key not in by.axes:
            return replace(term, factor=apply(op, term.factor, by))
        if "reduce" in by.ops:
            raise Decline("a factor on the weights depends on the whole row")
        return replace(term, weight=apply(op, term.weight, by))


def _negated(terms: list[_Term]) -> list[_Term]:
    return [replace(term, factor=-term.factor) for term in terms]


def _detached(term: _Term) -> _Term:
    core = Expr(
        term.core.op, "float", tuple(apply("detach", a) for a in term.core.args), term.core.value
    )
    return _Term(core, apply("detach", term.factor), apply("detach", term.weight), term.keeps_nan)


def _require_pointwise(score: Expr) -> None:
    if score.ops & {"reduce", "softmax", "nan_to_zero"}:
        raise Decline("a score depends on the other scores of its row")
    if "dot" not in score.ops:
        raise NoProduct("its scores do not come from a product of queries and keys")


class NoProduct(Decline):
    """Reading stopped before it reached a product; the reader's obstacles say why."""
