"""The reductions that a site can take over a row's scores. Each is defined here, and only here.

A kernel meets the keys in any order, and keeps a few running *totals* for each row. They are
measured from TOP, which is the largest score so far or a little less, and they move when it rises.
The formulas are expressions of the names below, which every lowering prints or evaluates.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from attnfuse.ir.build import given
from attnfuse.ir.expr import ONE, TRUE, Expr, apply, const, where
from attnfuse.ir.primitives import Op

SCORE, KEY = given("score"), given("key")  # one key's score, and its index as a float
LABEL = given("own_label")  # the index of the key that a row picks
TOP, HIGHER = given("top"), given("higher")  # before and after it rises
# In backward, a result is `given(name)` and its gradient `given(f"d_{name}")`. These join them:
WEIGHED = given("weighed")  # for each key, weight * (d_out . value)
OF_RESULT = given("of_result")  # d_out . out
NOISE = given("noise")  # the most that rounding can have added to that

MOST_PLACES = 2**24  # of the keys whose index a float32 holds
_NO_WEIGHT = -128.0  # its exponential is zero, and it is finite


@dataclass(frozen=True)
class Total:
    name: str  # in formulas, it is `given(name)`
    start: float
    term: Expr  # one key's
    merge: Op  # ADD, MIN or MAX: joins terms, and the totals of separate stretches of keys
    moved: Expr  # the total, measured from HIGHER


class Reduction:
    """A site's first reduction weighs the values, by the terms of its first total. Any others
    share its pass over the keys, and may use its totals and results."""

    name: str
    totals: tuple[Total, ...]
    results: ClassVar[Mapping[str, Expr]]  # of the totals, once TOP is the largest score
    absent = -math.inf  # the score of a key that adds nothing
    slack = 0.0  # how far TOP may lag behind the largest score
    may_lead, may_follow = True, False
    # Only for one that leads:
    top: Expr  # what the stats hold for TOP
    divisor: Expr  # of the weighted values. Where it is not positive, the row has no result.
    has_keys: Expr  # in backward: whether a row has any weights
    is_ordinary: Expr  # in backward: whether a row can do without the `careful` formulas

    def probability(self, careful: bool) -> Expr:
        """In backward: the factor that a key's weighted value had in the result."""
        raise NotImplementedError

    def d_score(self, careful: bool) -> Expr:
        """Its share of a score's gradient. TOP counts as a constant."""
        raise NotImplementedError

    def __repr__(self) -> str:
        return self.name


def _exp(x: Expr) -> Expr:
    """Only of a number that is at most `slack`. A result that is subnormal may count as zero."""
    return apply(Op.EXP, x)


def _is_nan(x: Expr) -> Expr:
    return ~apply(Op.EQ, x, x)


_TOTAL, _D_TOTAL = given("total"), given("d_total")
# It also tells whether the total is 1. Each further number of a row would spill a GPU's registers.
_NOISE_IF_ONE = where(apply(Op.EQ, _TOTAL, 1.0), NOISE, -1.0)


class Sum(Reduction):
    """The scores are the weights."""

    name, absent = "sum", 0.0
    totals = (Total("total", 0.0, SCORE, Op.ADD, _TOTAL),)
    results: ClassVar = {"total": _TOTAL}
    top, divisor, has_keys, is_ordinary = const(0.0), ONE, TRUE, TRUE

    def probability(self, careful: bool) -> Expr:
        return SCORE

    def d_score(self, careful: bool) -> Expr:
        return WEIGHED + _D_TOTAL


class Softmax(Reduction):
    """The total is the sum of exp(score - TOP), so the log-sum-exp is TOP + log(total)."""

    name, slack = "softmax", 6.0  # with this slack, most tiles need no rescaling
    totals = (Total("total", 0.0, _exp(SCORE - TOP), Op.ADD, _TOTAL * _exp(TOP - HIGHER)),)
    results: ClassVar = {"total": _TOTAL}
    top = where(_is_nan(_TOTAL) & (TOP < math.inf), _TOTAL, TOP)
    divisor, has_keys = _TOTAL, _TOTAL > 0
    # No key takes all the weight, and no score is huge.
    is_ordinary = where(apply(Op.ABS, TOP) < 256, _TOTAL, 0.0) > 1

    def probability(self, careful: bool) -> Expr:
        scale = where(self.has_keys, 1.0 / _TOTAL, 0.0)
        if not careful:
            return _exp(SCORE - TOP) * scale
        # A huge score may be rounded otherwise than in the forward pass. None exceeds the largest,
        # and a row whose total is 1 has no other score within 16 of it.
        gap = SCORE - TOP
        is_top = (gap > 0) | (~(_NOISE_IF_ONE < 0) & (gap > -8))
        return where(scale > 0, _exp(where(is_top, 0.0, gap)) * scale, 0.0)

    def d_score(self, careful: bool) -> Expr:
        of_total = _D_TOTAL * _TOTAL
        if not careful:
            return self.probability(careful) * (WEIGHED - (OF_RESULT - of_total))
        # Where the total is 1, the result is mostly one key's own term. In eager the two cancel.
        # Here they would leave their rounding.
        gap = WEIGHED - OF_RESULT
        slope = where(apply(Op.ABS, gap) <= _NOISE_IF_ONE, 0.0, gap) + of_total
        return self.probability(careful) * slope


_COUNT, _PLACE = given("count"), given("place")
_IS_TOP, _STAYS = apply(Op.EQ, SCORE, TOP), apply(Op.EQ, TOP, HIGHER)


class Maximum(Reduction):
    """Equal maxima share the gradient of "maximum", as in `amax`, and weigh their values evenly.
    "first" is the same number, with a gradient that goes to "place" alone, as in `max(dim)`.
    A minimum is the maximum of the negated scores."""

    name, may_follow = "maximum", True
    totals = (
        Total(
            "count",
            0.0,
            where(_is_nan(SCORE), SCORE, where(_IS_TOP, 1.0, 0.0)),
            Op.ADD,
            _COUNT * where(_STAYS, 1.0, 0.0),
        ),
        # A NaN comes before any number, so its place is kept as a negative one.
        Total(
            "place",
            math.inf,
            where(_is_nan(SCORE), KEY - MOST_PLACES, where(_IS_TOP, KEY, math.inf)),
            Op.MIN,
            where(_STAYS | (_PLACE < 0), _PLACE, math.inf),
        ),
    )
    top = where(_is_nan(_COUNT), _COUNT, TOP)
    results: ClassVar = {
        "count": _COUNT,
        "maximum": top,
        "first": top,
        "place": where(_PLACE < 0, _PLACE + MOST_PLACES, where(_PLACE < math.inf, _PLACE, 0.0)),
    }
    divisor, has_keys, is_ordinary = _COUNT, ~apply(Op.EQ, _COUNT, 0.0), _COUNT > 0

    def probability(self, careful: bool) -> Expr:
        return self._shared(ONE)

    def d_score(self, careful: bool) -> Expr:
        first = where(self.has_keys, given("d_first"), 0.0)
        return self._shared(given("d_maximum")) + where(apply(Op.EQ, KEY, _PLACE), first, 0.0)

    def _shared(self, amount: Expr) -> Expr:
        """A single maximum is found by its place, so its score need not repeat to the last bit."""
        is_top = where(_COUNT > 1, SCORE >= TOP, apply(Op.EQ, KEY, _PLACE))
        return where(is_top, where(self.has_keys, amount / _COUNT, 0.0), 0.0)


def _finite(gap: Expr) -> Expr:
    return where(gap < _NO_WEIGHT, _NO_WEIGHT, gap)


_MOMENT = given("moment")


class Entropy(Reduction):
    """Of a softmax's weights: log(total) less the mean of score - TOP under those weights."""

    name, slack, may_lead, may_follow = "entropy", Softmax.slack, False, True
    totals = (
        Total(
            "moment",
            0.0,
            _exp(SCORE - TOP) * _finite(SCORE - TOP),
            Op.ADD,
            (_MOMENT + _TOTAL * _finite(TOP - HIGHER)) * _exp(TOP - HIGHER),
        ),
    )
    results: ClassVar = {"entropy": apply(Op.LOG, _TOTAL) - _MOMENT / _TOTAL}

    def d_score(self, careful: bool) -> Expr:
        mean = where(SOFTMAX.has_keys, apply(Op.LOG, _TOTAL) - given("entropy"), 0.0)
        return SOFTMAX.probability(careful) * (mean - _finite(SCORE - TOP)) * given("d_entropy")


_PICKED, _LABEL = given("picked"), given("label")


class Pick(Reduction):
    """The score of one key, as a loss needs it. The label is kept so that backward has it."""

    name, slack, may_lead, may_follow = "pick", math.inf, False, True
    totals = tuple(
        Total(name, -math.inf, where(apply(Op.EQ, KEY, LABEL), x, -math.inf), Op.MAX, given(name))
        for name, x in (("picked", SCORE), ("label", KEY))
    )
    results: ClassVar = {"picked": _PICKED, "label": _LABEL}

    def d_score(self, careful: bool) -> Expr:
        return where(apply(Op.EQ, KEY, _LABEL), given("d_picked"), 0.0)


SUM, SOFTMAX, MAXIMUM, ENTROPY, PICK = Sum(), Softmax(), Maximum(), Entropy(), Pick()
REDUCTIONS = {each.name: each for each in (SUM, SOFTMAX, MAXIMUM, ENTROPY, PICK)}
