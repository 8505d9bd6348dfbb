"""A site's gradients as expressions, by reverse-mode differentiation of its programs.

With p a key's probability, and dp = sum over feature of d_out * value, a backward kernel supplies
these cotangents and adds every term to its operand's gradient:

    D_SCORE   from the site's reductions           at each row and key
    D_WEIGHT  p * dp                               at each row and key
    D_SINK    the same, for a key with no value    at each row
    D_QUERY   sum over key of d_dot * the key      at each row and feature
    D_KEY     sum over rows of d_dot * the query   at each key and feature
    D_VALUE   sum over rows of p * weight * d_out  at each key and feature
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import lru_cache

from attnfuse.ir.build import given
from attnfuse.ir.expr import TRUE, Expr, Operand, apply, const, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, walk

D_SCORE, D_WEIGHT, D_SINK = given("d_score"), given("d_weight"), given("d_sink")
D_QUERY, D_KEY, D_VALUE = given("d_query"), given("d_key"), given("d_value")


@dataclass(frozen=True)
class Term:
    """gradient(load.value)[load.args] += amount"""

    load: Expr
    amount: Expr


@dataclass(frozen=True)
class Derivative:
    d_dots: tuple[Expr, ...]  # of D_SCORE, one for each product
    unmasked_d_dots: tuple[Expr, ...]  # the same where the score is `Visibility.unmasked_score`
    score: tuple[Term, ...]  # of D_SCORE and D_WEIGHT; due in full tiles too
    sink: tuple[Term, ...]
    queries: tuple[tuple[Term, ...], ...]  # for each product
    keys: tuple[tuple[Term, ...], ...]
    value: tuple[Term, ...]


@lru_cache(maxsize=256)
def derivative(site: Site, wanted: frozenset[Operand]) -> Derivative:
    def terms(root: Expr | None, seed: Expr) -> tuple[Term, ...]:
        found = {} if root is None else cotangents(root, seed, wanted)
        return tuple(Term(node, amount) for node, amount in found.items() if node.op == Op.LOAD)

    def d_dots(score: Expr) -> tuple[Expr, ...]:
        found = cotangents(score, D_SCORE, wanted)
        return tuple(found.get(product, const(0.0)) for product in site.products)

    return Derivative(
        d_dots(site.score),
        d_dots(visibility(site).unmasked_score),
        terms(site.score, D_SCORE) + terms(site.weight, D_WEIGHT),
        terms(site.sink, D_SINK),
        tuple(terms(product.args[1], D_QUERY) for product in site.products),
        tuple(terms(product.args[2], D_KEY) for product in site.products),
        terms(site.value, D_VALUE),
    )


def cotangents(root: Expr, seed: Expr, wanted: Collection[Operand]) -> dict[Expr, Expr]:
    """The cotangent of each product and each wanted load under `root`."""

    def matters(node: Expr) -> bool:
        loads = find(Op.LOAD, node)
        return node.kind == "float" and (
            Op.DOT in node.ops or any(n.value in wanted for n in loads)
        )

    totals = {root: _Cotangent(seed)} if matters(root) else {}
    for node in reversed(list(walk(root, stop=lambda n: n.op in (Op.LOAD, Op.DOT)))):
        if node in totals and node.op not in (Op.LOAD, Op.DOT):
            for arg, part in zip(node.args, totals.pop(node).passed_through(node)):
                if part is not None and matters(arg):
                    totals[arg] = totals[arg].plus(part) if arg in totals else part
    return {node: total.cleared() for node, total in totals.items()}


@dataclass(frozen=True)
class _Cotangent:
    """Under a mask it is zero, but a later slope may be infinite there, as in `s / (1 + i - j)`.
    So the mask goes with it, and clears it again at the end."""

    amount: Expr
    mask: Expr = TRUE
    may_be_nan: bool = False  # where the mask fails

    def passed_through(self, node: Expr) -> list["_Cotangent | None"]:
        amounts = _RULES[node.op](self.amount, node, *node.args)
        masks = [self.mask] * len(amounts)
        if node.op == Op.WHERE and Op.DOT not in node.args[0].ops:
            masks[1:] = self.mask & node.args[0], self.mask & ~node.args[0]
        may_be_nan = self.mask is not TRUE and (self.may_be_nan or not _has_finite_slopes(node))
        return [
            None if amount is None else _Cotangent(amount, mask, may_be_nan)
            for amount, mask in zip(amounts, masks)
        ]

    def plus(self, other: "_Cotangent") -> "_Cotangent":
        if self.mask is other.mask:
            may_be_nan = self.may_be_nan or other.may_be_nan
            return _Cotangent(self.amount + other.amount, self.mask, may_be_nan)
        return _Cotangent(self.cleared() + other.cleared(), self.mask | other.mask)

    def cleared(self) -> Expr:
        return where(self.mask, self.amount, 0.0) if self.may_be_nan else self.amount


def _has_finite_slopes(node: Expr) -> bool:
    if node.op in (Op.MUL, Op.DIV):
        factors = node.args if node.op == Op.MUL else node.args[1:]
        return any(x.is_const() and 0 < abs(x.value) < math.inf for x in factors)
    return node.op not in (Op.EXP, Op.LOG, Op.TANH, Op.SQRT)


def _winner(g: Expr, x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """The larger argument takes the gradient; a tie shares it, as in torch.maximum."""
    share = where(apply(Op.EQ, x, y), g * 0.5, g)
    return where(x < y, 0.0, share), where(y < x, 0.0, share)


# op: (cotangent, result, *arguments) -> the cotangent of each argument
_RULES: dict[Op, Callable[..., tuple[Expr | None, ...]]] = {
    Op.ADD: lambda g, r, x, y: (g, g),
    Op.SUB: lambda g, r, x, y: (g, -g),
    Op.MUL: lambda g, r, x, y: (g * y, g * x),
    Op.DIV: lambda g, r, x, y: (g / y, -g * (r / y)),
    Op.NEG: lambda g, r, x: (-g,),
    Op.ABS: lambda g, r, x: (where(x < 0, -g, where(x > 0, g, 0.0)),),
    Op.MAX: lambda g, r, x, y: _winner(g, x, y),
    Op.MIN: lambda g, r, x, y: _winner(g, y, x),
    Op.EXP: lambda g, r, x: (g * r,),
    Op.LOG: lambda g, r, x: (g / x,),
    Op.TANH: lambda g, r, x: (g * (1 - r * r),),
    Op.SQRT: lambda g, r, x: (g / (2 * r),),
    Op.WHERE: lambda g, r, c, x, y: (None, where(c, g, 0.0), where(c, 0.0, g)),
    Op.ROUND_BF16: lambda g, r, x: (g,),
    Op.ROUND_F16: lambda g, r, x: (g,),
    **dict.fromkeys((Op.FLOOR, Op.DETACH, Op.TO_FLOAT, Op.RANDOM), lambda *_: ()),
}
