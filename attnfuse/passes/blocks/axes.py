"""Which dimensions of an operator's arguments and results belong together.

That is all that blocks need to know of an operator. One that is not listed here is left alone.
"""

import enum
import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from attnfuse.compat import dispatch
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp, Value
from attnfuse.passes.indexing.sizes import Size, Sizes, tidy


class Kind(enum.Enum):
    APART = enum.auto()  # each position of the result needs only the same one of the arguments
    SUMMED = enum.auto()  # the result is a sum over the positions
    MIXED = enum.auto()


class Place(NamedTuple):
    """Where an axis, such as the rows, lies in a tensor. A view may have merged it with others:
    then the dimension's size is some number times `extent * inner`."""

    dim: int
    extent: Size
    inner: Size = 1
    offset: Size = 0  # of the first position that is used


class Axis(NamedTuple):
    kind: Kind
    inputs: list[int | None]  # its dimension in each of `op.inputs`
    result: int | None


class Crossing(NamedTuple):
    """An axis of one operator, with its place in each of the operator's tensors."""

    kind: Kind
    inputs: list[Place | None]
    result: Place | None


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


RESHAPES = _names("view _unsafe_view reshape squeeze unsqueeze")
FACTORIES = _names("zeros ones full empty rand eye")
EXTREMES = {
    **dict.fromkeys(("amax", "max", "any"), "max"),
    **dict.fromkeys(("amin", "min", "all"), "min"),
}
_ELEMENTWISE = _names(
    "_to_copy clone detach alias expand copy fill zero masked_fill where tril triu isposinf "
    "isneginf floor_divide log_sigmoid_forward log_sigmoid_backward hardswish hardtanh hardshrink "
    "softshrink softplus leaky_relu elu gelu mish threshold rsub empty_like zeros_like ones_like "
    "full_like rand_like bernoulli uniform exponential native_dropout mse_loss smooth_l1_loss "
    "huber_loss binary_cross_entropy binary_cross_entropy_with_logits __and__ __or__ __xor__"
)
_ALONG_A_DIM = _names(
    "sum mean nansum prod amax amin max min argmax argmin any all logsumexp var std var_mean "
    "std_mean linalg_vector_norm count_nonzero median kthvalue mode _softmax _safe_softmax "
    "_log_softmax _softmax_backward_data _log_softmax_backward_data cumsum cumprod logcumsumexp "
    "cummax cummin sort argsort topk flip roll cat gather scatter scatter_add scatter_reduce "
    "index_select slice select split split_with_sizes unbind"
)


def result_of(op: AtenOp) -> Value:
    return (op.outputs or op.written)[0]


def is_elementwise(op: AtenOp) -> bool:
    is_tagged = dispatch.is_operator(op.target) and torch.Tag.pointwise in op.target.tags
    return is_tagged or op.pure_name in _ELEMENTWISE


def has_rule(op: AtenOp) -> bool:
    is_plain = bool(op.outputs or op.written) and "out" not in op.kwargs and "::" not in op.name
    changes_view = dispatch.is_operator(op.target) and torch.Tag.inplace_view in op.target.tags
    return is_plain and not changes_view and (op.name in RESHAPES or _rule(op) is not None)


def cross(sizes: Sizes, op: AtenOp, position: int | None, place: Place) -> Crossing | None:
    """From an axis's place in `op.inputs[position]`, or with None in the result. None if there is
    no telling. A view that splits the axis keeps its largest part, and counts as MIXED."""
    shapes = [sizes.shape(value) for value in (*op.inputs, result_of(op))]
    here = -1 if position is None else position
    if op.name in RESHAPES:
        there = _reshaped(sizes, place, shapes[here], shapes[0 if position is None else -1])
        if there is None or op.inputs[0].dtype != result_of(op).dtype:
            return None
        source, result = (there, place) if position is None else (place, there)
        return Crossing(
            Kind.APART if there.extent == place.extent else Kind.MIXED, [source], result
        )
    rule = _rule(op)
    for axis in rule(op, shapes) if rule else ():
        dims = [*axis.inputs, axis.result]
        if dims[here] == place.dim:
            size = shapes[here][place.dim]
            lengths = [None if dim is None else shape[dim] for shape, dim in zip(shapes, dims)]
            places = [_moved(sizes, place, size, *each) for each in zip(dims, lengths)]
            is_even = all(sizes.same(size, length) for length in lengths if length is not None)
            return Crossing(axis.kind if is_even else Kind.MIXED, places[:-1], places[-1])
    return None


def _moved(sizes: Sizes, place: Place, size: Size, dim: int | None, length: Size) -> Place | None:
    if dim is None or length == 1:
        return None
    return place._replace(dim=dim) if sizes.same(size, length) else Place(dim, length)


def _reshaped(
    sizes: Sizes, place: Place, old: tuple[Size, ...], new: tuple[Size, ...]
) -> Place | None:
    step, parts = tidy(place.inner * math.prod(old[place.dim + 1 :])), []
    for dim in reversed(range(len(new))):
        later = tidy(math.prod(new[dim + 1 :]))
        inner = sizes.quotient(step, later)
        if inner is not None and sizes.quotient(new[dim], tidy(inner * place.extent)) is not None:
            return place._replace(dim=dim, inner=inner)
        fits = sizes.quotient(tidy(step * place.extent), tidy(later * new[dim])) is not None
        if fits and sizes.quotient(later, step) is not None and new[dim] != 1:
            parts.append(Place(dim, new[dim]))
    return max(parts, key=lambda part: sizes.examples([part.extent]), default=None)


_Shapes = list[tuple[Size, ...]]  # of the inputs, and then of the result


def _from_the_end(shape: tuple[Size, ...], back: int) -> int | None:
    return len(shape) + back if len(shape) >= -back and shape[back] != 1 else None


def _broadcast(op: AtenOp, shapes: _Shapes) -> list[Axis]:
    rank = len(shapes[-1])
    return [
        Axis(Kind.APART, [_from_the_end(shape, dim - rank) for shape in shapes[:-1]], dim)
        for dim in range(rank)
    ]


def _along(op: AtenOp, shapes: _Shapes) -> list[Axis]:
    """It works along some dimensions, and keeps the others apart."""
    *inputs, result = shapes
    rank, given = max(map(len, inputs)), op.named.get("dim", op.named.get("dims"))
    dims = {d % max(rank, 1) for d in ([given] if isinstance(given, int) else given or range(rank))}
    if op.name == "constant_pad_nd":
        dims = {rank - 1 - n // 2 for n, amount in enumerate(op.named["pad"]) if str(amount) != "0"}
    left = [dim for dim in range(rank) if len(result) == rank or dim not in dims]
    found = []
    for dim in range(rank):
        kind = Kind.APART if dim not in dims else Kind.SUMMED if op.name == "sum" else Kind.MIXED
        is_gone = dim not in left or (dim in dims and result[dim] == 1)
        own = [dim if len(shape) == rank else None for shape in inputs]
        found.append(Axis(kind, own, None if is_gone else left.index(dim)))
    return found


def _permuted(op: AtenOp, shapes: _Shapes) -> list[Axis]:
    rank = len(shapes[0])
    order = [dim % rank for dim in op.named.get("dims", range(rank))]
    if op.name != "permute" and rank > 1:
        a, b = op.named.get("dim0", 0), op.named.get("dim1", 1)
        order[a], order[b] = order[b], order[a]
    return [Axis(Kind.APART, [source], dim) for dim, source in enumerate(order)]


def _product(op: AtenOp, shapes: _Shapes) -> list[Axis]:
    rank, addends = len(shapes[-1]), shapes[:-3]

    def axis(left: int | None, right: int | None, dim: int) -> Axis:
        added = [_from_the_end(shape, dim - rank) for shape in addends]
        return Axis(Kind.APART, [*added, left, right], dim)

    rows, columns = rank - 2, rank - 1
    inner = Axis(
        Kind.MIXED if addends else Kind.SUMMED, [*[None] * len(addends), columns, rows], None
    )
    return [axis(rows, None, rows), axis(None, columns, columns), inner, *[axis(0, 0, 0)] * rows]


def _looked_up(op: AtenOp, shapes: _Shapes) -> list[Axis]:
    """`table[indices]`, with the indices side by side."""
    table, *indices, result = shapes
    given = [op.args[1]] if op.name == "embedding" else op.args[1]
    dims = [dim for dim, index in enumerate(given) if index is not None]
    if dims[-1] - dims[0] >= len(dims) or any(index.dtype == torch.bool for index in op.inputs[1:]):
        return []
    first, rank = dims[0], max(map(len, indices))
    found = [Axis(Kind.MIXED, [dim, *[None] * len(indices)], None) for dim in dims]
    for dim in range(len(result)):
        back = dim - first - rank
        if -rank <= back < 0:
            found.append(Axis(Kind.APART, [None, *(_from_the_end(x, back) for x in indices)], dim))
        else:
            source = dim if dim < first else dim - len(result) + len(table)
            found.append(Axis(Kind.APART, [source, *[None] * len(indices)], dim))
    return found


_RULES: dict[str, Callable[[AtenOp, _Shapes], list[Axis]]] = {
    **dict.fromkeys(FACTORIES, _broadcast),
    **dict.fromkeys((*_ALONG_A_DIM, "constant_pad_nd"), _along),
    **dict.fromkeys(("permute", "transpose", "t"), _permuted),
    **dict.fromkeys(PRODUCTS, _product),
    **dict.fromkeys(("index", "embedding"), _looked_up),
    "diagonal": lambda op, shapes: [],  # see `spellings.py`
}


def _rule(op: AtenOp) -> Callable[[AtenOp, _Shapes], list[Axis]] | None:
    return _broadcast if is_elementwise(op) else _RULES.get(op.pure_name)
