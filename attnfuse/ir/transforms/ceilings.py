"""Bounds on a score over a whole tile, by interval arithmetic and |q . k| <= |q| |k|.

A weight is exactly zero once its score lies MARGIN below its row's largest. The *ceiling* of a tile
is at least each of its scores, and the *floor* of a row is at most its largest, so a tile whose
ceiling is that far below its rows' floors can be left out. Float arithmetic is monotonic, so bounds
that are computed as the score is hold after rounding too. Wherever a score may be NaN, its ceiling
is NaN or infinite.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, lru_cache, reduce
from typing import NamedTuple

import torch

from attnfuse.ir.build import axis, load
from attnfuse.ir.expr import FALSE, TRUE, Expr, Operand, apply, const, where
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, substitute, walk

# [2, *batch, *rows]: each row's first key that may have any weight, and the end of those.
RANGES = Operand("<ranges>", torch.int32)
# The keys that a row's floor is taken from: the first, the last, and the diagonal from either end.
WITNESS = axis("<witness>", 4)
SAMPLED_ROW, SAMPLED_KEY = axis("<sampled row>", 4), axis("<sampled key>", 64)

_RISING = (Op.ADD, Op.AND, Op.OR, Op.TO_FLOAT, Op.DETACH, *ROUNDINGS)
_SATURATING = (Op.MIN, Op.MAX, Op.TANH, Op.EXP)  # they rise too, but can hide an infinity
_DEEPEST = 2000  # nodes of a score, counted as a tree


class Extreme(NamedTuple):
    """The value of a GIVEN leaf: the most or the least of `source` over a tile. The source is a
    product, a load, or anything that does not vary with both the query and the key."""

    source: Expr
    upper: bool


@dataclass(frozen=True)
class Bounds:
    query: Expr
    ceiling: Expr  # of `Extreme` leaves
    floor: Expr  # of batch, rows and WITNESS; its `Extreme` leaves are products, over all keys
    samples: Expr  # the score with no products, at SAMPLED_ROW and SAMPLED_KEY
    narrowed: Site  # takes RANGES after its operands, and shares the site's summary


class _Unbounded(Exception):
    pass


@lru_cache(maxsize=1024)
def bounds(site: Site, query: Expr) -> Bounds | None:
    """Tiles are cut along `query`, one of the rows. None if no bias could sink a tile, or the score
    has a step that has no rule here."""
    is_ragged = site.query_count is not None or site.key_count is not None
    if is_ragged or site.invariant or not (site.reducer.has_top and _has_a_bias(site)):
        return None
    key = site.key

    def over_a_tile(x: Expr, upper: bool) -> Expr | None:
        if x.op == Op.LOAD or (Op.DOT not in x.ops and not {query, key} <= x.axes):
            return _extreme(x, upper or not x.axes & {query, key})
        return None

    last = key.size - 1
    diagonal = query + where(WITNESS < 3, 0, key.size - query.size)
    witness = where(WITNESS < 2, WITNESS * last, apply(Op.MAX, apply(Op.MIN, diagonal, last), 0))

    def at_a_witness(x: Expr, upper: bool) -> Expr | None:
        return None if Op.DOT in x.ops else substitute(x, {key: witness})

    try:
        ceiling, floor = (
            _bound(site.score, True, over_a_tile),
            _bound(site.score, False, at_a_witness),
        )
        # Zero times a weight that is not finite is NaN, so its keys are not to be left out.
        for upper in (False, True):
            ceiling += _bound(site.weight, upper, over_a_tile) * 0.0
    except _Unbounded:
        return None
    sampled = {
        one: sample * (one.size - 1) // (sample.size - 1)
        for one, sample in ((query, SAMPLED_ROW), (key, SAMPLED_KEY))
    }
    samples = substitute(site.score, dict.fromkeys(site.products, const(0.0)) | sampled)
    first, stop = (load(RANGES, side, *site.batch, *site.rows) for side in (0, 1))
    score = where((key >= first) & (key < stop), site.score, -math.inf)
    narrowed = replace(site, operands=(*site.operands, RANGES), score=score)
    return Bounds(query, ceiling, floor, samples, narrowed)


def _has_a_bias(site: Site) -> bool:
    """A term along the keys, other than a mask of constants that `visibility` has dealt with."""
    plain = set(walk(visibility(site).unmasked_score))
    for node in find(Op.ADD, site.score) + find(Op.SUB, site.score):
        for term in node.args if Op.DOT in node.ops else ():
            if Op.DOT not in term.ops and site.key in term.axes:
                parts = walk(term, stop=lambda x: x.kind != "float")
                varying = [x for x in parts if x.kind == "float" and site.key in x.axes]
                if any(x.op == Op.LOAD or x in plain for x in varying):
                    return True
    return False


def _extreme(x: Expr, upper: bool) -> Expr:
    return x if x.is_const() else Expr(Op.GIVEN, x.kind, value=Extreme(x, upper))


def _bound(root: Expr, upper: bool, leaf: Callable[[Expr, bool], Expr | None]) -> Expr:
    """Of a condition, the upper bound is whether it may hold, and the lower whether it must."""
    if root.tree_size > _DEEPEST:
        raise _Unbounded

    @cache
    def bound(x: Expr, upper: bool) -> Expr:
        if x.op == Op.DOT:
            return _extreme(x, True) if upper else -_extreme(x, True)
        try:
            return stepped(x, upper) if (found := leaf(x, upper)) is None else found
        except _Unbounded:
            if x.kind == "bool":
                return TRUE if upper else FALSE
            raise

    def compared(op: Op, x: Expr, y: Expr, upper: bool) -> Expr:
        if upper:  # as a negation, so that it holds for NaN
            return ~apply(Op.LE if op == Op.LT else Op.LT, bound(y, True), bound(x, False))
        return apply(op, bound(x, True), bound(y, False))

    def stepped(x: Expr, upper: bool) -> Expr:
        outer, args = Op.MAX if upper else Op.MIN, x.args
        match x.op:
            case op if op in _RISING or (op in _SATURATING and x.kind == "int"):
                return apply(op, *(bound(arg, upper) for arg in args))
            case op if op in _SATURATING:
                return apply(op, *(_nan_if_unbounded(bound(arg, upper), upper) for arg in args))
            case Op.NEG | Op.NOT:
                return apply(x.op, bound(args[0], not upper))
            case Op.SUB:
                return bound(args[0], upper) - bound(args[1], not upper)
            case Op.ABS if x.kind == "int":
                return apply(
                    Op.MAX, apply(Op.MAX, bound(args[0], upper), -bound(args[0], not upper)), 0
                )
            case Op.MUL | Op.DIV if args[1].is_const() and 0 < abs(args[1].value) < math.inf:
                return apply(x.op, bound(args[0], upper == (args[1].value > 0)), args[1])
            case Op.MUL | Op.DIV if x.op == Op.MUL or bound(args[1], False) is bound(args[1], True):
                left, right = ([bound(arg, side) for side in (False, True)] for arg in args)
                corners = dict.fromkeys(apply(x.op, a, b) for a in left for b in right)
                return reduce(lambda a, b: apply(outer, a, b), corners)
            case Op.LT | Op.LE:
                return compared(x.op, args[0], args[1], upper)
            case Op.EQ if args[0].kind != "bool":
                a, b = args
                return compared(Op.LE, a, b, upper) & compared(Op.LE, b, a, upper)
            case Op.WHERE if x.kind != "bool":
                then, otherwise = (bound(arg, upper) for arg in args[1:])
                may, must = (bound(args[0], side) for side in (True, False))
                return where(must, then, where(may, apply(outer, then, otherwise), otherwise))
        raise _Unbounded

    return bound(root, upper)


def _nan_if_unbounded(x: Expr, upper: bool) -> Expr:
    """Such an interval may hold a NaN, from infinity less infinity."""
    return where(apply(Op.EQ, x, math.inf if upper else -math.inf), math.nan, x)
