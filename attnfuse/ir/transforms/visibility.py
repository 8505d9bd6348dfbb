"""Which keys a row can ignore, read off its score program.

A key is *hidden* when its score is at most `ceiling` whatever the key holds. A kernel leaves
hidden keys out; if the row's maximum then fails to clear the ceiling by MARGIN, it goes back
for them. That is how a row masked wholly by finfo.min still averages every value. In a
plain sum, a key is hidden when its score is exactly zero.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import torch

from attnfuse.ir.build import all_of, exact_in
from attnfuse.ir.expr import TRUE, ZERO, Expr, apply, const, where
from attnfuse.ir.integers import split_linear
from attnfuse.ir.primitives import ROUNDINGS, Op
from attnfuse.ir.program import Site, Summary
from attnfuse.ir.transforms.zeros import is_zero
from attnfuse.ir.traversal import find, rebuild, substitute, walk

MARGIN = 104.0  # exp(-104) is zero in float32
_LOW_FILL = -1000.0  # a higher fill would send most rows back for their hidden keys
# An added term hides a key only if it is the dtype's minimum, and then leaves a quarter of
# itself as the ceiling: the key's own score would have to be close to overflow to undo that.
_ADDED_MINIMUM, _ADDED_MINIMUM_F16 = -3e38, -65504.0


@dataclass(frozen=True)
class Visibility:
    """A key is hidden if it is outside [first, stop), or if `summary.visible` is false for it.
    Inside the range, where `summary.unmasked` holds, the score is `unmasked_score`."""

    first: Expr  # of batch and rows; not clamped to the key axis
    stop: Expr
    summary: Summary | None  # what the range cannot express; shares the site's operands
    ceiling: float  # -inf: hidden keys never matter
    unmasked_score: Expr  # holds the same products as the score


@dataclass(frozen=True)
class _Gate:
    plain: Expr
    visible: tuple[tuple[Expr, float], ...] = ()  # (condition, the ceiling where it fails)
    unmasked: tuple[Expr, ...] = ()

    def moved(self, plain: Expr, scale: float = 1.0, floor: float = -math.inf) -> "_Gate":
        ceilings = [(condition, max(ceiling * scale, floor)) for condition, ceiling in self.visible]
        return _Gate(plain, tuple(c for c in ceilings if c[1] <= _LOW_FILL), self.unmasked)

    def filled(self, condition: Expr, ceiling: float) -> "_Gate":
        """Under one more mask. Its fill also replaces that of a key which was hidden already."""
        earlier = ((each, max(top, ceiling)) for each, top in self.visible)
        return _Gate(self.plain, (*earlier, (condition, ceiling)), (*self.unmasked, condition))


@lru_cache(maxsize=1024)
def visibility(site: Site) -> Visibility:
    gate = (_zero_gate if site.reducer.leader.absent == 0 else _gate)(site.score, site.key)
    visible = _conjuncts(all_of(condition for condition, _ in gate.visible))
    bounds = {c: bound for c in visible if (bound := _bound(c, site.key)) is not None}
    firsts = [first for first, _ in bounds.values() if first is not None] or [ZERO]
    stops = [stop for _, stop in bounds.values() if stop is not None] or [site.key.size]
    rest_visible = all_of(c for c in visible if c not in bounds)
    rest_unmasked = all_of(c for c in _conjuncts(all_of(gate.unmasked)) if c not in bounds)
    summary, unmasked_score = None, gate.plain
    if site.unsummarized or site.query_count is not None or site.key_count is not None:
        unmasked_score = unmasked_score if rest_unmasked is TRUE else site.score
    elif rest_unmasked is not TRUE or rest_visible is not TRUE:
        used = rest_visible.axes | rest_unmasked.axes
        batch, rows = (tuple(a for a in axes if a in used) for axes in (site.batch, site.rows))
        summary = Summary(site.operands, batch, rows, site.key, rest_visible, rest_unmasked)
    may_round_otherwise = site.same_bits and any(
        node.op in ROUNDINGS and _scored(node) for node in walk(site.score)
    )
    if may_round_otherwise or set(find(Op.DOT, unmasked_score)) != set(site.products):
        unmasked_score = site.score
    ceiling = max((ceiling for _, ceiling in gate.visible), default=-math.inf)
    return Visibility(
        _extreme(Op.MAX, firsts), _extreme(Op.MIN, stops), summary, ceiling, unmasked_score
    )


def hidden_unless(score: Expr, key: Expr) -> tuple[list[Expr], float]:
    """For a softmax's score: conditions, and the most that it can be where one of them fails."""
    gate = _gate(score, key)
    conditions = _conjuncts(all_of(condition for condition, _ in gate.visible))
    return conditions, max((ceiling for _, ceiling in gate.visible), default=-math.inf)


def ceiling_unless(score: Expr, key: Expr, condition: Expr) -> float:
    """For a softmax's score: the most that it can be where this condition fails."""
    pairs = _gate(score, key).visible
    return min((top for each, top in pairs if condition in _conjuncts(each)), default=math.inf)


def _extreme(op: Op, items: list[Expr]) -> Expr:
    return items[0] if len(items) == 1 else apply(op, items[0], _extreme(op, items[1:]))


def _scored(x: Expr) -> bool:
    return Op.DOT in x.ops


def _gate(score: Expr, key: Expr, half: bool = False) -> _Gate:
    """Walk down from the root through the steps that keep a very low score very low."""
    if score.op in ROUNDINGS:
        inner = _gate(score.args[0], key, half=score.op == Op.ROUND_F16)
        # The rounding is there to let a mask absorb the score; with no mask it can go.
        return inner.moved(inner.plain if inner.unmasked else score, scale=0.99)
    if score.op == Op.WHERE and not _scored(score.args[0]):
        condition, kept, fill = score.args
        if kept.is_const():
            condition, kept, fill = ~condition, fill, kept
        if fill.is_const() and fill.value <= _LOW_FILL:
            return _gate(kept, key).filled(condition, fill.value)
    if score.op == Op.WHERE and score.args[1].is_const():  # a clamp
        beyond, bound, main = score.args
        if beyond in (main < bound, main > bound):
            inner, is_floor = _gate(main, key), beyond is (main < bound)
            plain = substitute(score, {main: inner.plain})
            return inner.moved(plain, floor=bound.value if is_floor else -math.inf)
    if len(score.args) == 2 and sum(map(_scored, score.args)) == 1:
        leads = _scored(score.args[0])
        main, other = score.args if leads else score.args[::-1]
        if score.op == Op.ADD or (score.op == Op.SUB and leads):
            return _sum(_gate(main, key), other if score.op == Op.ADD else -other, key, half)
        if other.is_const() and score.op in (Op.MUL, Op.DIV, Op.MAX, Op.MIN):
            inner = _gate(main, key)
            plain = rebuild(score, (inner.plain, other) if leads else (other, inner.plain))
            if score.op in (Op.MAX, Op.MIN):
                return inner.moved(plain, floor=other.value if score.op == Op.MAX else -math.inf)
            if 0 < other.value < math.inf and (leads or score.op == Op.MUL):
                return inner.moved(plain, other.value if score.op == Op.MUL else 1 / other.value)
    return _Gate(score)


def _zero_gate(score: Expr, key: Expr) -> _Gate:
    """Try each mask in the score, to see whether it makes the score zero."""
    visible, settled = [], {}
    for node in walk(score, stop=lambda n: n.op in (Op.DOT, Op.LOAD)):
        if node.op == Op.WHERE and key in node.args[0].axes and not _scored(node.args[0]):
            for holds in (False, True):
                if node.args[0] not in settled and is_zero(score, {node.args[0]: (holds, holds)}):
                    settled[node.args[0]] = const(not holds)
        elif node.op == Op.LOAD and node.kind == "float" and _may_be_a_mask(node, key):
            lowest = torch.finfo(node.value.dtype).min
            if is_zero(score, {node: (-math.inf, lowest)}):
                visible.append(~(node <= lowest))
    unmasked = tuple(
        condition if value is TRUE else ~condition for condition, value in settled.items()
    )
    hiding = tuple((condition, -math.inf) for condition in (*unmasked, *visible))
    return _Gate(substitute(score, settled), hiding, unmasked)


def _sum(main: _Gate, term: Expr, key: Expr, half: bool) -> _Gate:
    minimum = _ADDED_MINIMUM_F16 if half else _ADDED_MINIMUM
    added = _added(term, key, minimum)
    # An unknown term could lift a modest fill, but not one of the order of the minimum.
    kept = [(c, max(top, minimum / 4)) for c, top in main.visible if top <= minimum / 5]
    infinite = [(c, top) for c, top in main.visible if top == -math.inf]
    visible = (*infinite, *(pair for pair in kept if (pair[0], -math.inf) not in infinite))
    return _Gate(main.plain + added.plain, visible + added.visible, main.unmasked + added.unmasked)


def _added(term: Expr, key: Expr, minimum: float) -> _Gate:
    """Split a term that is added to the score into masks and a remaining bias."""
    if term.op in ROUNDINGS:
        inner = _added(term.args[0], key, minimum)
        dtype = torch.bfloat16 if term.op == Op.ROUND_BF16 else torch.float16
        exact = exact_in(inner.plain, dtype)
        return replace(inner, plain=inner.plain if exact else apply(term.op, inner.plain))
    if term.op == Op.ADD:
        left, right = (_added(arg, key, minimum) for arg in term.args)
        return _Gate(
            left.plain + right.plain, left.visible + right.visible, left.unmasked + right.unmasked
        )
    if term.op == Op.WHERE:
        condition, kept, fill = term.args
        if kept.is_const() and kept.value <= minimum:
            condition, kept, fill = ~condition, fill, kept
        if fill.is_const() and fill.value <= minimum:
            ceiling = -math.inf if fill.value == -math.inf else minimum / 4
            return _added(kept, key, minimum).filled(condition, ceiling)
    if _may_be_a_mask(term, key):
        return _Gate(const(0.0), ((~(term <= minimum), minimum / 4),), (apply(Op.EQ, term, 0.0),))
    return _Gate(term)


def _may_be_a_mask(term: Expr, key: Expr) -> bool:
    """Distances and table look-ups are biases; only a tensor read along the keys is scanned."""
    outermost = list(walk(term, stop=lambda node: node.op == Op.LOAD))
    along_keys = [node for node in outermost if node.op == Op.LOAD and key in node.axes]
    indices = [index for node in along_keys for index in node.args if key in index.axes]
    direct = all(index.axes == {key} and Op.LOAD not in index.ops for index in indices)
    return bool(along_keys) and direct and key not in outermost


def _conjuncts(condition: Expr) -> list[Expr]:
    if condition.op == Op.AND:
        return list(dict.fromkeys(c for arg in condition.args for c in _conjuncts(arg)))
    if condition.op in (Op.LT, Op.LE) and condition.args[0].op == Op.ABS:
        distance, radius = condition.args[0].args[0], condition.args[1]
        if distance.kind == "int":
            return [apply(condition.op, side, radius) for side in (distance, -distance)]
    return [] if condition is TRUE else [condition]


def _bound(condition: Expr, key: Expr) -> tuple[Expr | None, Expr | None] | None:
    """`(first, stop)` for a comparison that is linear in the key's index."""
    if condition.op == Op.OR and key not in condition.args[1].axes:  # a switch that lifts the mask
        found, is_lifted = _bound(condition.args[0], key), condition.args[1]
        if found is not None:
            first, stop = (
                None if x is None else where(is_lifted, end, x)
                for x, end in zip(found, (ZERO, key.size))
            )
            return first, stop
    if condition.op not in (Op.LT, Op.LE) or condition.args[0].kind != "int":
        return None
    left, right = (split_linear(side, key) for side in condition.args)
    if left is None or right is None:
        return None
    low, high = _subtractable(left[1], right[1])
    strict = int(condition.op == Op.LT)
    if left[0] - right[0] == 1:
        return None, high - low + (1 - strict)
    if left[0] - right[0] == -1:
        return low - high + strict, None
    return None


def _subtractable(x: Expr, y: Expr) -> tuple[Expr, Expr]:
    """Two numbers with the same difference, unless that is vast, and which cannot overflow it.
    The sides of a comparison may be timestamps, or sentinels near the ends of int64."""
    if _may_be_vast(x) and _may_be_vast(y):
        lesser, greater = apply(Op.MIN, x, y), apply(Op.MAX, x, y)
        common = apply(Op.MAX, lesser, 0) + apply(Op.MIN, greater, 0)
        return _tamed(x - common), _tamed(y - common)
    return (_tamed(x) if _may_be_vast(x) else x), (_tamed(y) if _may_be_vast(y) else y)


def _may_be_vast(x: Expr) -> bool:
    return Op.LOAD in x.ops or any(
        abs(n.value) > 2**60 for n in find(Op.CONST, x) if n.kind == "int"
    )


def _tamed(x: Expr) -> Expr:
    return apply(Op.MAX, apply(Op.MIN, x, 2**61), -(2**61))
