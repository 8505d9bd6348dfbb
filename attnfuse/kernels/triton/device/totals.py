"""The running state of a tile of rows. Its formulas are generated from `ir/reductions.py`."""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from attnfuse.kernels.triton.device.parts import BatchEntry, RowState

ADD, MIN, MAX = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # how a total is merged


@triton.jit
def empty_state(P: constexpr) -> RowState:
    zeros = tl.zeros((P.ROWS,), tl.float32)
    totals = ()  # type: tl.tuple
    for n in tl.static_range(P.TOTALS):
        totals = totals + (zeros + P.STARTS[n],)
    return RowState(zeros + P.ABSENT, totals, tl.zeros((P.ROWS, P.VALUE_WIDTH), tl.float32))


@triton.jit
def level(top: tensor) -> tensor:
    """What the totals are measured from. It is finite for a row that has seen no key."""
    return tl.where(top == float("-inf"), 0.0, top)


@triton.jit
def raised(
    entry: BatchEntry, state: RowState, candidate: tensor, rate: tensor, P: constexpr
) -> tl.tuple:
    """The top if it is at least `candidate`, the totals then, and the factor on the output."""
    higher = tl.maximum(state.top, candidate)
    given = state.totals + (state.top, level(higher), rate)
    return higher, P.moved(entry, given), P.factor_on_output(entry, given)


@triton.jit
def merged(one: tl.tuple, other: tl.tuple, P: constexpr) -> tl.tuple:
    totals = ()  # type: tl.tuple
    for n in tl.static_range(P.TOTALS):
        totals = totals + (_merged(one[n], other[n], P.MERGES[n]),)
    return totals


@triton.jit
def along_keys(terms: tl.tuple, P: constexpr) -> tl.tuple:
    totals = ()  # type: tl.tuple
    for n in tl.static_range(P.TOTALS):
        totals = totals + (_along_keys(terms[n], P.MERGES[n]),)
    return totals


@triton.jit
def _merged(one: tensor, other: tensor, HOW: constexpr) -> tensor:
    return one + other if HOW == ADD else (tl.minimum if HOW == MIN else tl.maximum)(one, other)


@triton.jit
def _along_keys(terms: tensor, HOW: constexpr) -> tensor:
    return (tl.sum if HOW == ADD else tl.min if HOW == MIN else tl.max)(terms, 1)
