"""Copies that only move elements: clones, repeats, gathers, concatenations and padding."""

from attnfuse.ir import expr
from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing import views
from attnfuse.passes.indexing.gathers import GATHERS
from attnfuse.passes.indexing.indices import Point, axes_of
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.reader import Reader, Role, is_scored, rule
from attnfuse.passes.recognise.rules.factories import constant
from attnfuse.passes.recognise.rules.pointwise import cast, dequantises

_MOST_SEGMENTS = 16


@rule("clone", "repeat", "flip", "roll")
def _copy(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if role is not Role.SCORE and op.name in ("flip", "roll"):
        require_unneeded(reader, result, point, role, *op.named["dims"])
    return reader.read(op.args[0], views.to_source(reader.space, result, point), op.time, role)


@rule(*GATHERS)
def _gather(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if role is not Role.SCORE:
        require_unneeded(reader, result, point, role)
    special = op.named.get("padding_idx", -1) != -1 or any(
        op.named.get(flag) for flag in ("scale_grad_by_freq", "sparse", "sparse_grad")
    )
    if special and reader.needs_grad:
        raise Decline(Reason.SPECIAL_GRADIENT)
    indices: list[Expr] = []

    def read_index(index: Value, at: Point) -> Expr:
        indices.append(reader.read(index, at, op.time))
        return indices[-1]

    source = GATHERS[op.name](reader.space, op, point, read_index)
    if any(index.axes & reader.features or is_scored(index) for index in indices):
        raise Decline(Reason.PICKED_BY_SCORE, op.describe())
    stored = [
        node
        for node in find(Op.LOAD, *indices)
        if reader.key in node.axes and node.axes & reader.rows
    ]
    direct = [
        index for index in source if all(variable.op == Op.AXIS for variable, _ in index.terms)
    ]
    if role is Role.SCORE and stored and not axes_of(direct) & (reader.rows | {reader.key}):
        # The indices are already as large as the bias, which is quicker to read.
        raise Decline(Reason.DENSE_INDICES)
    return reader.read(op.args[0], source, op.time, role)


@rule("cat")
def _concatenate(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    space, dim = reader.space, op.named["dim"] % len(point)
    pieces = [
        v for v in op.args[0] if len(v.sizes) == len(point) and reader.sizes.shape(v)[dim] != 0
    ]
    if role is not Role.SCORE and len(pieces) > 1:
        require_unneeded(reader, result, point, role, dim)
    if len(pieces) > _MOST_SEGMENTS:
        raise Decline(Reason.MANY_PIECES, _MOST_SEGMENTS)
    segments: list[tuple[Expr, Expr]] = []
    index = point[dim]
    for piece in pieces:
        length = reader.sizes.shape(piece)[dim]
        if space.inside(index, length) is not expr.FALSE:
            there = views.replaced(point, dim, space.nearest(index, length))
            x = cast(reader, reader.read(piece, there, op.time, role), piece.dtype, result.dtype)
            segments.append((space.expr(index) < space.scalar(length), x))
        index = index + -length
    found = segments.pop()[1]
    for before_its_end, x in reversed(segments):
        found = expr.where(before_its_end, x, found)
    return _if_worthwhile(reader, found, point, role) if segments else found


@rule("constant_pad_nd")
def _pad(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if role is not Role.SCORE:
        raise Decline(Reason.COMPUTED_ONCE)
    shape, inside, source = reader.sizes.shape(op.args[0]), expr.TRUE, point
    fill = constant(reader, reader.argument(op, op.named["value"], ()), result.dtype)
    if 0 in shape:
        return fill
    for back, before in enumerate(op.named["pad"][::2], 1):
        index = point[-back] + -reader.sizes.of(before)
        inside &= reader.space.inside(index, shape[-back])
        source = views.replaced(source, -back, reader.space.nearest(index, shape[-back]))
    if inside is expr.FALSE:
        return fill
    found = expr.where(inside, reader.read(op.args[0], source, op.time), fill)
    return found if inside is expr.TRUE else _if_worthwhile(reader, found, point, role)


def _if_worthwhile(reader: Reader, found: Expr, point: Point, role: Role) -> Expr:
    if (
        role is Role.SCORE
        and Op.LOAD in found.ops
        and not (is_scored(found) or reader.is_quadratic(point))
    ):
        raise Decline(Reason.COMPUTED_ONCE)
    return found


def require_unneeded(reader: Reader, copy: Value, point: Point, role: Role, *dims: int) -> None:
    """Keys are read where they came from only if nothing else needs the copy."""
    stored = any(copy.storage is not v.storage for op in copy.storage.reads for v in op.written)
    along_features = axes_of([point[dim] for dim in dims]) & reader.features
    if dequantises(copy, role):  # as the two halves of a byte are joined
        along_features = frozenset()
    if role is not Role.KEY or copy.storage.escapes or stored or along_features:
        raise Decline(Reason.COMPUTED_ONCE)
