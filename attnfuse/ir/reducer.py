"""A site's reductions taken together: the formulas that a lowering needs for their one pass."""

from dataclasses import dataclass
from functools import cache

from attnfuse.errors import ProgramError
from attnfuse.ir.build import given
from attnfuse.ir.expr import ONE, Expr, apply, const
from attnfuse.ir.primitives import Op
from attnfuse.ir.reductions import (
    HIGHER,
    KEY,
    LABEL,
    OF_RESULT,
    SCORE,
    TOP,
    WEIGHED,
    Reduction,
    Total,
)
from attnfuse.ir.traversal import find, substitute, walk

_OF_A_KEY = frozenset({SCORE, KEY, WEIGHED})


@dataclass(frozen=True)
class Slopes:
    """Backward's formulas. `row_values` are computed once for each row, from its stats, their
    gradients, OF_RESULT and NOISE. All the others know a row only by their `row_names`."""

    row_values: tuple[Expr, ...]
    row_names: tuple[Expr, ...]
    is_ordinary: Expr
    has_keys: Expr
    adds_nothing: Expr  # not even a NaN
    ordinary: tuple[Expr, Expr]  # a key's probability and its score's gradient, in an ordinary row
    careful: tuple[Expr, Expr]  # the same in any row


@dataclass(frozen=True)
class Reducer:
    leader: Reduction
    totals: tuple[Total, ...]
    running: tuple[Expr, ...]  # the totals, as formulas name them
    stats: dict[str, Expr]  # in the order of the stats tensor: "top", and then the results
    factor: Expr  # on the weighted values, when TOP rises to HIGHER
    slack: float
    slopes: Slopes

    @property
    def has_top(self) -> bool:
        """Without it, a kernel need not look for the largest score."""
        return self.factor is not ONE

    @property
    def normalises(self) -> bool:
        """Whether the factors on the values are known to be small."""
        return self.leader.divisor is not ONE

    @property
    def reads_keys(self) -> bool:
        return KEY in find(Op.GIVEN, *(total.term for total in self.totals))

    @property
    def reads_result(self) -> bool:
        return OF_RESULT in find(Op.GIVEN, *self.slopes.row_values)

    @property
    def stored(self) -> list[Expr]:
        """The stats, as backward's formulas name them."""
        return [given(name) for name in self.stats]

    @property
    def d_stored(self) -> list[Expr]:
        """Their gradients. The top has none."""
        return [given(f"d_{name}") for name in self.stats][1:]


@cache
def reducer(reductions: tuple[Reduction, ...]) -> Reducer:
    """Raises a ProgramError unless they can share a pass."""
    if not reductions or len(set(reductions)) < len(reductions):
        raise ProgramError("a site needs reductions that are distinct")
    leader, *others = reductions
    totals = tuple(total for each in reductions for total in each.totals)
    running = tuple(given(total.name) for total in totals)
    results = {name: x for each in reductions for name, x in each.results.items()}
    used = find(Op.GIVEN, *results.values(), *(x for t in totals for x in (t.term, t.moved)))
    is_closed = set(used) <= {SCORE, KEY, LABEL, TOP, HIGHER, *running}
    fit = all(each.may_follow and each.absent == leader.absent for each in others)
    if not (leader.may_lead and fit and is_closed):
        raise ProgramError(f"the reductions {list(reductions)} cannot share a pass in this order")
    factor = substitute(totals[0].moved, {running[0]: ONE})
    slack = min(each.slack for each in reductions)
    stats = {"top": leader.top} | results
    return Reducer(leader, totals, running, stats, factor, slack, _slopes(reductions))


def _slopes(reductions: tuple[Reduction, ...]) -> Slopes:
    leader = reductions[0]
    ordinary, careful = (
        (leader.probability(how), sum((each.d_score(how) for each in reductions), const(0.0)))
        for how in (False, True)
    )
    # The top comes first in any case, since kernels also use it to tell which keys are hidden.
    parts = dict.fromkeys([TOP, *_row_parts(*ordinary, *careful)])
    with_no_weight = [part for part in parts if OF_RESULT in find(Op.GIVEN, part)]
    adds_nothing = ~leader.has_keys
    for part in with_no_weight:
        adds_nothing &= apply(Op.EQ, part, part)
    conditions = leader.is_ordinary, leader.has_keys, adds_nothing
    names = {
        x: given(f"row{n}") for n, x in enumerate(parts | dict.fromkeys(_row_parts(*conditions)))
    }

    def named(*formulas: Expr) -> tuple[Expr, ...]:
        return tuple(substitute(x, names) for x in formulas)

    is_ordinary, has_keys, adds_nothing = named(*conditions)
    (p, slope), (careful_p, careful_slope) = named(*ordinary), named(*careful)
    return Slopes(
        tuple(names),
        tuple(names.values()),
        is_ordinary,
        has_keys,
        adds_nothing,
        (p, slope),
        (careful_p, careful_slope),
    )


def _row_parts(*formulas: Expr) -> list[Expr]:
    """The largest floats in them that are the same for all of a row's keys."""

    def is_of_a_row(x: Expr) -> bool:
        names = find(Op.GIVEN, x)
        return x.kind == "float" and bool(names) and _OF_A_KEY.isdisjoint(names)

    return [x for x in walk(*formulas, stop=is_of_a_row) if is_of_a_row(x)]
