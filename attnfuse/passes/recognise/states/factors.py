"""Taking a weight apart into a query's side, a key's side and a decay between them.

(q . k / 8) * exp(c[i] - c[j])   ->   q / 8,   k,   gate[t] = c[t] - c[t - 1]
"""

import math
from dataclasses import dataclass, field

from attnfuse.ir.expr import ONE, Expr, apply, const, where
from attnfuse.ir.intervals import Interval
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find, substitute
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.rules.formulas import FORMULAS
from attnfuse.passes.recognise.states.distances import Distance

_ZERO = const(0.0)
_LEAST_BASE = 1e-30  # stands in for zero, whose logarithm would have no finite slope


@dataclass
class Factors:
    """weight(i, j) = sum over the feature of query(i) * key(j) * exp(the gates from j to i).

    Each is written in terms of the query's position, but for `key`.
    """

    distance: Distance
    span: Interval  # of the distances that the mask leaves
    feature: Expr | None = None
    query: Expr = ONE
    key: Expr = ONE
    levels: list[tuple[Expr, Expr]] = field(default_factory=list)  # gate = scale * diff(level)
    gate: Expr = _ZERO  # and this is added
    has_segments: bool = False  # which only run forward
    has_powers: bool = False
    kept: list[Expr] = field(default_factory=list)  # conditions, without which the weight is zero

    @property
    def decays(self) -> bool:
        return bool(self.levels) or not self.gate.is_const(0)

    def take(self, weight: Expr) -> None:
        """Raises Decline."""
        self._multiply(self.distance.within(weight, self.span))
        if self.feature is None:
            raise Decline(Reason.NO_PRODUCT)
        for condition in self.kept:  # last, so that what they hide may be NaN
            if self._is_of_a_query(condition):
                self.query = where(condition, self.query, 0.0)
            else:
                self.key = where(condition, self.key, 0.0)

    def _is_of_a_query(self, x: Expr) -> bool:
        return self.distance.key not in x.axes and Op.DOT not in x.ops

    def _is_of_a_key(self, x: Expr) -> bool:
        return self.distance.query not in x.axes and Op.DOT not in x.ops

    def _is_fixed(self, x: Expr) -> bool:
        return self._is_of_a_query(x) and self._is_of_a_key(x)

    def _multiply(self, x: Expr) -> None:
        if self._is_of_a_query(x):
            self.query *= x
        elif self._is_of_a_key(x):
            self.key *= x
        elif x.op == Op.DOT and self.feature is None:
            self.feature = x.args[0]
            self._multiply(x.args[1] * x.args[2])
        elif x.op == Op.MUL:
            for factor in x.args:
                self._multiply(factor)
        elif x.op == Op.NEG or (x.op == Op.SUB and x.args[0].is_const(0)):
            self.query = -self.query
            self._multiply(x.args[-1])
        elif x.op == Op.DIV and self._is_of_a_query(x.args[1]):
            self._multiply(x.args[0])
            self.query /= x.args[1]
        elif x.op == Op.EXP:
            self._exponentiate(x.args[0])
        elif power := self._as_a_power(x):
            self._raise(*power)
        else:
            self._multiply(self._unmasked(x, 0.0))

    def _unmasked(self, x: Expr, fill: float) -> Expr:
        """Of a mask that hides whole queries or whole keys, as padding does."""
        if x.op != Op.WHERE or not any(side.is_const(fill) for side in x.args[1:]):
            raise Decline(Reason.NO_STATE)
        condition, then, otherwise = x.args
        pending = [condition if otherwise.is_const(fill) else ~condition]
        while pending:
            if self._is_of_a_query(part := pending.pop()) or self._is_of_a_key(part):
                self.kept.append(part)
            elif part.op == Op.AND:
                pending += part.args
            else:
                raise Decline(Reason.NO_STATE)
        return then if otherwise.is_const(fill) else otherwise

    def _raise(self, base: Expr, exponent: Expr) -> None:
        line = self.distance.line(exponent)
        if not self._is_fixed(base) or line not in ((1, 0), (-1, 0)):
            raise Decline(Reason.NO_STATE)
        self.gate += apply(Op.LOG, apply(Op.MAX, apply(Op.ABS, base), _LEAST_BASE)) * line[0]  # type: ignore[index]
        self.has_powers = True
        signs = (where((base < 0) & (at % 2 > 0), -1.0, 1.0) for at in self.distance)
        self.query, self.key = self.query * next(signs), self.key * next(signs)

    def _exponentiate(self, x: Expr) -> None:
        terms = self._terms(x, ONE)
        query, key = self.distance
        for scale, level in [term for term in terms if not self._is_of_a_key(term[1])]:
            terms.remove((scale, level))
            # Alone, such a term might be all that keeps the keys' exponentials from overflowing.
            partner = -scale, substitute(level, {query: key})
            if partner not in terms:
                raise Decline(Reason.NO_STATE)
            terms.remove(partner)
            self.levels.append((scale, level))
        if terms:
            self.key *= apply(Op.EXP, sum((scale * x for scale, x in terms), _ZERO))

    def _terms(self, x: Expr, scale: Expr) -> list[tuple[Expr, Expr]]:
        """Each `(scale, term)` of a query or a key alone. Any others go into the gate."""
        if self._is_of_a_query(x) or self._is_of_a_key(x):
            return self._terms(x.args[0], -scale) if x.op == Op.NEG else [(scale, x)]
        if (line := self.distance.line(x)) is not None:
            self.gate += scale * float(line[0])
            return [(scale, const(float(line[1])))]
        if x.op == Op.SEGMENT_SUM and x.args[1:] == self.distance:
            self.gate, self.has_segments = self.gate + scale * x.args[0], True
            return []
        if x.op in (Op.ADD, Op.SUB, Op.NEG):
            *first, last = x.args
            found = self._terms(first[0], scale) if first else []
            return found + self._terms(last, scale if x.op == Op.ADD else -scale)
        if x.op == Op.MUL and any(map(self._is_fixed, x.args)):
            fixed, rest = sorted(x.args, key=self._is_fixed, reverse=True)
            return self._terms(rest, scale * fixed)
        if x.op == Op.DIV and self._is_fixed(x.args[1]):
            return self._terms(x.args[0], scale / x.args[1])
        if scale is not ONE:
            raise Decline(Reason.NO_STATE)
        return self._terms(self._unmasked(x, -math.inf), scale)

    def _as_a_power(self, x: Expr) -> tuple[Expr, Expr] | None:
        """`(base, exponent)`"""
        tests = find(Op.EQ, x.args[0]) if x.op == Op.WHERE else []
        for exponent in (test.args[0] for test in tests if test.args[1] is ONE):
            if self.distance.within(FORMULAS["pow"](x.args[1], exponent), self.span) is x:
                return x.args[1], exponent
        return None
