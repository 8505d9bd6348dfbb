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
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from attnfuse.ir.build import axis, load
from attnfuse.ir.expr import FALSE, TRUE, Expr, Operand, apply, const, where
from attnfuse.ir.intervals import SYMBOLIC, Interval
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.reductions import PICK
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, substitute, walk

# [2, *batch, *rows]: each row's first key that may have any weight, and the end of those.
RANGES = Operand("<ranges>", torch.int32)
# The keys that a row's floor is taken from: the first, the last, and the diagonal from either end.
WITNESS = axis("<witness>", 4)
SAMPLED_ROW, SAMPLED_KEY = axis("<sampled row>", 4), axis("<sampled key>", 64)

_SATURATING = (Op.MIN, Op.MAX, Op.TANH, Op.EXP)  # they can hide an infinity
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
    """Tiles are cut along `query`, one of the rows. None if the score has no bias that could
    make a whole tile's weights zero, or has a step that cannot be bounded."""
    is_ragged = site.query_count is not None or site.key_count is not None
    picks = PICK in site.reductions  # perhaps a key of no weight
    if is_ragged or picks or site.invariant or not (site.reducer.has_top and _has_a_bias(site)):
        return None
    key = site.key

    def over_a_tile(x: Expr) -> Interval | None:
        if x.op == Op.LOAD or (Op.DOT not in x.ops and not {query, key} <= x.axes):
            return _extreme(x, upper=not x.axes & {query, key}), _extreme(x, upper=True)
        return None

    last = key.size - 1
    diagonal = query + where(WITNESS < 3, 0, key.size - query.size)
    witness = where(WITNESS < 2, WITNESS * last, apply(Op.MAX, apply(Op.MIN, diagonal, last), 0))

    def at_a_witness(x: Expr) -> Interval | None:
        return None if Op.DOT in x.ops else (substitute(x, {key: witness}),) * 2

    try:
        _, ceiling = _interval(site.score, over_a_tile)
        floor, _ = _interval(site.score, at_a_witness)
        # Zero times a weight that is not finite is NaN, so its keys are not to be left out.
        for bound in _interval(site.weight, over_a_tile):
            ceiling += bound * 0.0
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


def _interval(root: Expr, leaf: Callable[[Expr], Interval | None]) -> Interval:
    """`leaf` gives the bounds of the nodes at which the rules stop."""
    if root.tree_size > _DEEPEST:
        raise _Unbounded

    @cache
    def interval(x: Expr) -> Interval:
        if x.op == Op.DOT:
            return -_extreme(x, upper=True), _extreme(x, upper=True)
        try:
            return leaf(x) or _step(x, [interval(arg) for arg in x.args])
        except _Unbounded:
            if x.kind == "bool":
                return FALSE, TRUE
            raise

    return interval(root)


def _step(x: Expr, args: list[Interval]) -> Interval:
    match x.op:
        case op if op in _SATURATING and x.kind == "float":
            args = [_nan_if_infinite(*arg) for arg in args]
        case Op.MUL | Op.DIV if x.args[1].is_const() and 0 < abs(x.args[1].value) < math.inf:
            low, high = (apply(x.op, end, x.args[1]) for end in args[0])  # cheaper than corners
            return (low, high) if x.args[1].value > 0 else (high, low)
    if not _has_a_safe_rule(x, args):
        raise _Unbounded
    return SYMBOLIC[x.op](*args)


def _has_a_safe_rule(x: Expr, args: list[Interval]) -> bool:
    """Not if it could miss a NaN or a division by zero, or would have to order booleans."""
    match x.op:
        case Op.DIV:
            return args[1][0] is args[1][1]
        case Op.ABS:
            return x.kind == "int"
        case Op.EQ | Op.WHERE:
            return x.args[1].kind != "bool"
    return x.op in SYMBOLIC and x.op not in (Op.LOG, Op.FLOORDIV)


def _nan_if_infinite(low: Expr, high: Expr) -> Interval:
    """Such an interval may hold a NaN, from infinity less infinity."""
    low = where(apply(Op.EQ, low, -math.inf), math.nan, low)
    return low, where(apply(Op.EQ, high, math.inf), math.nan, high)
