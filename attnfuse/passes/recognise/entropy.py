"""The spellings of p * log(p) for a softmax's weights, whose sum comes with the softmax's pass.

    p * p.clamp_min(1e-9).log()      p * (p + 1e-12).log2()      p * log_softmax(s)      xlogy(p, p)

A small number that keeps the logarithm finite changes the sum by at most itself for each key.
"""

import math

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.transforms.visibility import hidden_unless
from attnfuse.ir.traversal import find, rewrite
from attnfuse.passes.recognise.rows import RowOp
from attnfuse.passes.recognise.rules.formulas import FORMULAS

_ROUNDING = 2.0**-18  # of a float32 sum of thousands of terms


def as_entropy(x: Expr, key: Expr, most_keys: float) -> tuple[Expr, float] | None:
    """`(p, c)` such that x = c * p * log(p)."""
    x = rewrite(x, lambda node: node.args[0] if node.op in ROUNDINGS else None)
    factors, scale = _factors(x := rewrite(x, _as_softmax))
    for p in (node for node in find(Op.SOFTMAX, x) if len(node.args) == 1):
        if factors == [FORMULAS["special_entr"](p)]:
            return p, -scale
        is_a_factor = len(factors) == 2 and p in factors
        if is_a_factor and _is_the_logarithm(factors[factors[0] is p], p, key, most_keys):
            return p, scale
    return None


def _as_softmax(node: Expr) -> Expr | None:
    """exp(log_softmax(s)) = softmax(s)"""
    if node.op != Op.EXP or node.args[0].op != Op.SUB:
        return None
    score, total = node.args[0].args
    is_its_own = total.op == Op.REDUCE and total.value == RowOp.LOGSUMEXP and total.args[1] is score
    return Expr(Op.SOFTMAX, "float", (score,), False) if is_its_own else None


def _factors(x: Expr) -> tuple[list[Expr], float]:
    if x.is_const():
        return [], x.value
    if x.op == Op.NEG or (x.op == Op.DIV and x.args[1].is_const() and x.args[1].value):
        factors, scale = _factors(x.args[0])
        return factors, -scale if x.op == Op.NEG else scale / x.args[1].value
    if x.op == Op.MUL:
        (left, a), (right, b) = map(_factors, x.args)
        return left + right, a * b
    return [x], 1.0


def _is_the_logarithm(x: Expr, p: Expr, key: Expr, most_keys: float) -> bool:
    """A spelling that gives NaN for a masked key is not, since zero times infinity is NaN."""
    score = p.args[0]
    masks, ceiling = hidden_unless(score, key)
    if x is score - Expr(Op.REDUCE, "float", (key, score), RowOp.LOGSUMEXP):
        return not masks or ceiling > -math.inf
    inner = x.args[0] if x.op == Op.LOG else None
    if inner is None or inner is p:
        return inner is p and not masks
    floors = [c for c in find(Op.CONST, inner) if 0 < c.value <= _ROUNDING / most_keys]
    guarded = [FORMULAS[name](p, c) for c in floors for name in ("add", "clamp_min", "maximum")]
    return inner in guarded or x is FORMULAS["xlogy"](p, p).args[1]
