"""Operators that take their indices from a tensor, as maps between points."""

from collections.abc import Callable

import torch

from attnfuse.ir.expr import Expr
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing.indices import Point, Space
from attnfuse.passes.indexing.views import broadcast, replaced
from attnfuse.passes.reasons import Decline, Reason

Read = Callable[[Value, Point], Expr]


def _along_one_dim(space: Space, op: AtenOp, point: Point, read: Read) -> Point:
    """index_select and index_copy"""
    dim, index = op.named["dim"], op.named["index"]
    shape = space.sizes.shape(op.args[0])
    if not shape:
        raise Decline(Reason.SCALAR_INDEX)
    found = read(index, (point[dim],) if index.sizes else ())
    return replaced(point, dim, space.checked(found, shape[dim], wraps=False))


def _elementwise(space: Space, op: AtenOp, point: Point, read: Read) -> Point:
    """gather and scatter"""
    dim, index = op.named["dim"], op.named["index"]
    shape = space.sizes.shape(op.args[0])
    if not shape or len(index.sizes) != len(shape):
        raise Decline(Reason.SCALAR_INDEX)
    return replaced(point, dim, space.checked(read(index, point), shape[dim], wraps=False))


def _embedding(space: Space, op: AtenOp, point: Point, read: Read) -> Point:
    rows = space.sizes.shape(op.args[0])[0]
    return space.checked(read(op.args[1], point[:-1]), rows, wraps=False), point[-1]


def _advanced(space: Space, op: AtenOp, point: Point, read: Read) -> Point:
    """tensor[indices], read or assigned"""
    indices = {dim: index for dim, index in enumerate(op.args[1]) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in indices.values()):
        raise Decline(Reason.BOOLEAN_INDEX)
    shape = space.sizes.shape(op.args[0])
    rank = max(len(index.sizes) for index in indices.values())
    # The indices' common shape stands where they did if they are adjacent, else in front.
    start = min(indices) if max(indices) - min(indices) + 1 == len(indices) else 0
    picked, kept = point[start : start + rank], iter(point[:start] + point[start + rank :])
    return tuple(
        space.checked(read(indices[dim], broadcast(space, picked, indices[dim])), size, wraps=True)
        if dim in indices
        else next(kept)
        for dim, size in enumerate(shape)
    )


Map = Callable[[Space, AtenOp, Point, Read], Point]

# From a point of the result to the point of the first argument that it was taken from.
GATHERS: dict[str, Map] = {
    "index_select": _along_one_dim,
    "gather": _elementwise,
    "embedding": _embedding,
    "index": _advanced,
}
# From a point of what is written to the point of the first argument that it goes to.
SCATTERS: dict[str, Map] = {
    "index_copy": _along_one_dim,
    "scatter": _elementwise,
    "index_put": _advanced,
}
