"""Writes by index or by mask into a temporary, such as new tokens put into a gathered copy.

An element comes from the source if the write reached it. A small table, as long as the written
dimension, says whether it did and from where.
"""

import math

import torch
from torch import Tensor

from attnfuse.ir import expr
from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing.indices import Index, Point
from attnfuse.passes.indexing.sizes import Size, tidy
from attnfuse.passes.indexing.views import broadcast, replaced
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.reader import Reader, Role, rule
from attnfuse.passes.recognise.rules.moves import require_unneeded
from attnfuse.passes.recognise.rules.pointwise import cast


@rule("index_copy")
def _index_copy(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    require_unneeded(reader, result, point, role, op.named["dim"])
    return _placed(reader, op, op.named["dim"], op.named["index"], op.named["source"], point)


@rule("index_put")
def _index_put(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    indices = {dim: index for dim, index in enumerate(op.named["indices"]) if index is not None}
    source = op.named["values"]
    if op.named["accumulate"] or len(indices) != 1:
        raise Decline(Reason.SEVERAL_INDICES, op.describe())
    ((dim, index),) = indices.items()
    if index.dtype == torch.bool and not source.sizes and role is Role.SCORE:  # a masked_fill
        chosen = reader.read(index, point[dim : dim + len(index.sizes)], op.time)
        fill = cast(reader, reader.read(source, (), op.time), source.dtype, result.dtype)
        return expr.where(chosen, fill, reader.read(op.args[0], point, op.time))
    require_unneeded(reader, result, point, role, dim)
    if index.dtype not in (torch.int64, torch.int32):
        raise Decline(Reason.BOOLEAN_INDEX)
    return _placed(reader, op, dim, index, source, point)


@rule("masked_scatter")
def _masked_scatter(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    """The mask must pick whole rows: it may vary only along leading dimensions."""
    space, mask, source = reader.space, op.named["mask"], op.named["source"]
    shape, source_shape = reader.sizes.shape(result), reader.sizes.shape(source)
    varying = [
        size != 1 and reader.sizes.of(step) != 0
        for size, step in zip(reader.sizes.shape(mask), mask.strides)
    ]
    trailing = next((n for n, varies in enumerate(reversed(varying)) if varies), len(varying))
    lead = len(shape) - trailing
    require_unneeded(reader, result, point, role, *range(lead))
    width = tidy(math.prod(shape[lead:]))
    count = reader.sizes.quotient(tidy(math.prod(source_shape)), width)
    if not count or len(mask.sizes) > len(shape):
        raise Decline(Reason.PART_OF_ROWS)
    steady = reader.operands.steady(mask, op.time)
    table = reader.operands.shared(_ranks, steady, list(result.sizes[:lead]), trailing)
    origin = reader.operands.load(table, point[:lead], None)
    flat = _row(reader, origin, count) * width + space.flatten(point[lead:], shape[lead:])
    new = reader.read(source, space.unflatten(flat, source_shape), op.time, role)
    return expr.where(origin >= 0, new, reader.read(op.args[0], point, op.time, role))


def _placed(
    reader: Reader, op: AtenOp, dim: int, index: Value, source: Value, point: Point
) -> Expr:
    if len(index.sizes) != 1 or 0 in reader.sizes.shape(index) or source.dtype != op.args[0].dtype:
        raise Decline(Reason.ODD_INDEX)
    if reader.needs_grad:
        raise Decline(Reason.REPEATED_INDICES)
    steady, wraps = reader.operands.steady(index, op.time), op.pure_name == "index_put"
    table = reader.operands.shared(_origins, steady, op.args[0].sizes[dim], wraps)
    origin = reader.operands.load(table, (point[dim],), None)
    there = replaced(point, dim, _row(reader, origin, reader.sizes.shape(index)[0]))
    new = reader.read(source, broadcast(reader.space, there, source), op.time, Role.KEY)
    return expr.where(origin >= 0, new, reader.read(op.args[0], point, op.time, Role.KEY))


def _row(reader: Reader, origin: Expr, count: Size) -> Index:
    if not reader.sizes.is_positive(count):
        raise Decline(Reason.EMPTY_PIECE)
    return reader.space.checked(expr.apply(Op.MAX, origin, 0), count, wraps=False)


def _origins(index: Tensor, size: int, wraps: bool) -> Tensor:
    """For each slot, the last position of `index` that names it, or -1."""
    index = index.long()
    slots = torch.ops.attnfuse.checked_index(
        torch.where(index < 0, index + size, index) if wraps else index, size, ""
    )
    positions = torch.arange(index.shape[0], device=index.device)
    return torch.full([size], -1, device=index.device).scatter_reduce(0, slots, positions, "amax")


def _ranks(mask: Tensor, shape: list[int], trailing: int) -> Tensor:
    """For each row, how many rows before it are picked, or -1 if it is not."""
    for _ in range(trailing):
        mask = mask.select(-1, 0)
    picked = mask.expand(shape).flatten()
    return torch.where(picked, picked.cumsum(0) - 1, -1).view(shape)
