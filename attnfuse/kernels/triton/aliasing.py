"""Whether a gradient can be stored plainly: no two points of a kernel may share an element."""

from collections.abc import Collection, Mapping, Sequence

from attnfuse.ir.expr import Expr
from attnfuse.ir.integers import as_sum, intervals
from attnfuse.ir.intervals import Interval
from attnfuse.ir.primitives import Op
from attnfuse.kernels.geometry import Geometry


def is_one_to_one(
    element: Expr, axes: Sequence[Expr], geometry: Geometry, tokens: Collection[Expr]
) -> bool:
    """Whether each axis can be recovered from the element's index. A packed batch's `tokens` each
    tell the sequence and the position in it."""
    known = intervals(element.args, geometry.ints)
    recovered: set[Expr] = set()
    for index in element.args:
        terms = (as_sum(index, geometry.ints) or {}).items()
        digits = {digit: abs(factor) for digit, factor in terms if digit is not None and factor}
        if _is_positional(digits, known):
            recovered.update(index.axes if index in tokens else digits)
    for digit in list(recovered):
        if digit.op == Op.FLOORDIV and digit.args[0] % digit.args[1] in recovered:
            recovered.add(digit.args[0])
    return all(one in recovered or geometry.size(one) <= 1 for one in axes)


def _is_positional(weights: Mapping[Expr, int], known: Mapping[Expr, Interval]) -> bool:
    """Each digit outweighs all the lesser ones together, as in a number."""
    reach = 0.0
    for digit, weight in sorted(weights.items(), key=lambda term: term[1]):
        low, high = known[digit]
        if low < high and weight <= reach:
            return False
        reach += weight * (high - low)
    return True
