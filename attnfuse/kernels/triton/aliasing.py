"""Whether a gradient can be stored plainly: no two points of a kernel may share an element."""

from collections.abc import Sequence

from attnfuse.ir.expr import Expr
from attnfuse.kernels.triton.printer import Module

# A sum of coefficient * digit. A digit is an axis, or its quotient or remainder by a number.
_Sum = dict[Expr, int]


def are_disjoint(one: Expr, other: Expr, module: Module) -> bool:
    """Two loads never meet if they differ in tensor, or in the range of some index."""
    ranges = zip(map(module.interval, one.args), map(module.interval, other.args))
    return one.value != other.value or any(x[1] < y[0] or y[1] < x[0] for x, y in ranges)


def is_one_to_one(element: Expr, axes: Sequence[Expr], module: Module) -> bool:
    """Whether each axis can be recovered from the element's index."""
    recovered: set[Expr] = set()
    for index in element.args:
        terms = _as_sum(index, module)
        if terms is not None and _is_positional(terms, module):
            recovered |= {digit for digit, coefficient in terms.items() if coefficient}
    for digit in list(recovered):
        if digit.op == "floordiv" and digit.args[0] % digit.args[1] in recovered:
            recovered.add(digit.args[0])
    return all(one in recovered or module.geometry.size(one) <= 1 for one in axes)


def _is_positional(terms: _Sum, module: Module) -> bool:
    """Each digit outweighs all the lesser ones together, as in a number."""
    reach = 0.0
    for digit, coefficient in sorted(terms.items(), key=lambda term: abs(term[1])):
        low, high = module.interval(digit)
        if low < high and 0 < abs(coefficient) <= reach:
            return False
        reach += abs(coefficient) * (high - low)
    return True


def _as_sum(index: Expr, module: Module) -> _Sum | None:
    """The index less its constant part."""
    if index.op == "axis":
        return {index: 1}
    if module.known(index) is not None:
        return {}
    if index.op in ("floordiv", "mod") and index.args[0].op == "axis":
        return {index: 1} if (module.known(index.args[1]) or 0) > 0 else None
    if index.op not in ("add", "sub", "mul"):
        return None
    left, right = (_as_sum(arg, module) for arg in index.args)
    if left is None or right is None:
        return None
    if index.op != "mul":
        sign = 1 if index.op == "add" else -1
        return {digit: left.get(digit, 0) + sign * right.get(digit, 0) for digit in left | right}
    for terms, factor in ((left, index.args[1]), (right, index.args[0])):
        if (number := module.known(factor)) is not None:
            return {digit: coefficient * number for digit, coefficient in terms.items()}
    return None
