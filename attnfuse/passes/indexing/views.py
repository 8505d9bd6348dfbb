"""Operators that only move elements, as maps from a point of the result to one of the source."""

from collections.abc import Callable, Sequence
from typing import Any

from attnfuse.ir.expr import FALSE, TRUE, Expr, apply
from attnfuse.ir.primitives import Op
from attnfuse.passes.capture.trace import OPAQUE, AtenOp, Value
from attnfuse.passes.indexing.indices import ORIGIN, Grid, Index, Point, Space, Split
from attnfuse.passes.indexing.sizes import Size, Sizes, tidy
from attnfuse.passes.reasons import Decline, Reason

SAME = ("alias", "detach", "clone", "contiguous")
RESHAPES = ("view", "_unsafe_view", "_reshape_alias", "reshape", "squeeze", "unsqueeze")
PERMUTES = ("permute", "transpose", "t")
WINDOWS = ("slice", "select", "split", "split_with_sizes", "unbind")


def broadcast(space: Space, point: Sequence[Index], value: Value) -> Point:
    """The point of `value` that lines up with a point of a larger shape."""
    shape = space.sizes.shape(value)
    tail = point[len(point) - len(shape) :]
    return tuple(ORIGIN if size == 1 else index for index, size in zip(tail, shape))


def replaced(point: Sequence[Index], dim: int, *indices: Index) -> Point:
    dim %= max(len(point), 1)
    return (*point[:dim], *indices, *point[dim + 1 :])


def to_source(space: Space, view: Value, point: Point) -> Point:
    assert view.op is not None
    return MAPS[view.op.name](space, view.op, view, point)


def to_root(space: Space, view: Value, point: Point, is_written: bool = False) -> Point:
    while view.parent is not None and view.op is not None:
        if is_written and view.op.name in ("expand", "unfold"):  # their elements may coincide
            raise Decline(Reason.WRITTEN_THROUGH, view.op.describe())
        if view.op.name not in MAPS:
            raise Decline(Reason.NO_RULE, view.op.describe())
        point, view = to_source(space, view, point), view.parent
    return point


def from_source(space: Space, view: Value, point: Point) -> tuple[Expr, Point]:
    """For a point of a view's root: whether the view covers it, and where it lies in the view."""
    if view.parent is None or view.op is None:
        return TRUE, point
    covered, point = from_source(space, view.parent, point)
    op, shape = view.op, space.sizes.shape(view)
    if any(space.sizes.same(size, 0) for size in shape):
        return FALSE, (ORIGIN,) * len(shape)
    if op.name in SAME:
        return covered, point
    if op.name in RESHAPES and view.dtype == view.parent.dtype:
        return covered, _regroup(space, point, space.sizes.shape(view.parent), shape)
    if op.name in PERMUTES:
        return covered, tuple(point[dim] for dim in _order(op, len(point)))
    if op.name not in WINDOWS:
        raise Decline(Reason.WRITTEN_THROUGH, op.describe())
    dim, start, step = _window(space, op, view)
    if len(shape) < len(point):
        here = space.inside(point[dim] + -start, 1)
        return covered & here, replaced(point, dim)
    if step != 1:
        raise Decline(Reason.STRIDED_WRITE)
    index = point[dim] + -start
    covered &= space.inside(index, shape[dim])
    index = ORIGIN if shape[dim] == 1 else space.nearest(index, shape[dim])
    return covered, replaced(point, dim, index)


def as_written(space: Space, value: Value, point: Point) -> tuple[Value, Point]:
    """The tensor that the user's writes went to. `matmul` and `reshape` return an `_unsafe_view`
    of a hidden one, and neither autograd nor functionalisation passes a write on to that."""
    for op in value.users if value.storage.writes else ():
        if op.name == "_unsafe_view":
            shapes = space.sizes.shape(value), space.sizes.shape(op.outputs[0])
            return op.outputs[0], _regroup(space, point, *shapes)
    return value, point


def misses(space: Space, write: AtenOp, root: Value, point: Point) -> bool:
    """Whether a write is known to leave this point of its storage alone."""
    if write.name == OPAQUE or len(write.written) != 1 or write.written[0].root is not root:
        return False
    try:
        return from_source(space, write.written[0], point)[0] is FALSE
    except (Decline, Split):
        return False


def is_apart(sizes: Sizes, write: AtenOp, view: Value) -> bool:
    """Whether a write is known to leave the whole of a view alone."""
    space = Space(sizes)
    point = Grid(sizes.shape(view)).lay_out(space)
    space.splittable.clear()
    try:
        return misses(space, write, view.root, to_root(space, view, point))
    except Decline:
        return False


def _regroup(space: Space, point: Point, shape: Sequence[Size], target: Sequence[Size]) -> Point:
    """The point of `target` at the same row-major position."""
    ours = [(index, size) for index, size in zip(point, shape) if size != 1]
    theirs = [size for size in target if size != 1]
    head: list[Index] = []
    tail: list[Index] = []
    while ours and theirs and ours[0][1] == theirs[0]:
        head.append(ours.pop(0)[0])
        theirs.pop(0)
    while ours and theirs and ours[-1][1] == theirs[-1]:
        tail.insert(0, ours.pop()[0])
        theirs.pop()
    flat = space.flatten([index for index, _ in ours], [size for _, size in ours])
    found = iter((*head, *space.unflatten(flat, theirs), *tail))
    return tuple(ORIGIN if size == 1 else next(found) for size in target)


def _reshape(space: Space, op: AtenOp, view: Value, point: Point) -> Point:
    if view.dtype != op.args[0].dtype:
        raise Decline(Reason.REINTERPRETED)
    return _regroup(space, point, space.sizes.shape(view), space.sizes.shape(op.args[0]))


def _order(op: AtenOp, rank: int) -> list[int]:
    """The source dimension of each dimension of the result."""
    if op.name == "permute":
        return [dim % rank for dim in op.args[1]]
    order = list(range(rank))
    if rank > 1:
        first, second = op.args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    return order


def _permute(space: Space, op: AtenOp, view: Value, point: Point) -> Point:
    order = _order(op, len(point))
    return tuple(point[order.index(dim)] for dim in range(len(point)))


def _window(space: Space, op: AtenOp, view: Value) -> tuple[int, Size, Size]:
    """The dimension, start and step of a slice, a selection or one piece of a split."""
    sizes, named = space.sizes, op.named
    shape = sizes.shape(op.args[0])
    dim = named["dim"] % len(shape)
    if op.name not in ("slice", "select"):
        before = op.outputs[: op.outputs.index(view)]
        lengths = [1 if op.name == "unbind" else sizes.shape(piece)[dim] for piece in before]
        return dim, tidy(sum(lengths)), 1
    given = named["start" if op.name == "slice" else "index"]
    start = 0 if given is None else sizes.of(given)
    if sizes.is_negative(start):
        start = 0 if sizes.is_negative(start + shape[dim]) else tidy(start + shape[dim])
    return dim, start, sizes.of(named.get("step", 1))


def _narrow(space: Space, op: AtenOp, view: Value, point: Point) -> Point:
    dim, start, step = _window(space, op, view)
    if op.name in ("select", "unbind"):
        return (*point[:dim], Index(offset=start), *point[dim:])
    return replaced(point, dim, point[dim] * step + start)


def _repeat(space: Space, op: AtenOp, view: Value, point: Point) -> Point:
    shape = space.sizes.shape(op.args[0])
    tail = point[len(point) - len(shape) :]
    return tuple(space.divide(index, size)[1] for index, size in zip(tail, shape))


def _flip(space: Space, op: AtenOp, view: Value, point: Point) -> Point:
    shape = space.sizes.shape(view)
    for dim in op.args[1]:
        point = replaced(point, dim, point[dim] * -1 + (shape[dim] - 1))
    return point


def _roll(space: Space, op: AtenOp, view: Value, point: Point) -> Point:
    if not op.named["dims"]:
        raise Decline(Reason.FLAT_ROLL)
    shape = space.sizes.shape(view)
    for shift, dim in zip(op.named["shifts"], op.named["dims"]):
        moved = space.expr(point[dim] + -space.sizes.of(shift))
        wrapped = apply(Op.MOD, moved, space.scalar(shape[dim]))
        point = replaced(point, dim, space.along(wrapped, shape[dim]))
    return point


def _unfold(space: Space, op: AtenOp, view: Value, point: Point) -> Point:
    dim, step = op.named["dimension"] % (len(point) - 1), space.sizes.of(op.named["step"])
    return replaced(point[:-1], dim, point[dim] * step + point[-1])


MAPS: dict[str, Callable[[Space, AtenOp, Any, Point], Point]] = {
    **dict.fromkeys(SAME, lambda space, op, view, point: point),
    **dict.fromkeys(RESHAPES, _reshape),
    **dict.fromkeys(PERMUTES, _permute),
    **dict.fromkeys(WINDOWS, _narrow),
    "expand": lambda space, op, view, point: broadcast(space, point, op.args[0]),
    "repeat": _repeat,
    "flip": _flip,
    "roll": _roll,
    "unfold": _unfold,
}
