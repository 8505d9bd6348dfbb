"""Tensors made from nothing: constants, ranges, triangles and dropout's noise."""

import torch

from attnfuse.compat import dispatch, symints
from attnfuse.ir import build, expr
from attnfuse.ir.expr import Expr, kind_of
from attnfuse.ir.primitives import Op
from attnfuse.passes.capture.record import seed_for
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing.indices import ORIGIN, Point
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.reader import Reader, Role, is_scored, rule
from attnfuse.passes.recognise.rules.pointwise import cast


def constant(reader: Reader, x: Expr, dtype: torch.dtype) -> Expr:
    # Whatever reads a float64 constant either narrows it or is not looked through.
    return cast(reader, x, None, torch.float32 if dtype == torch.float64 else dtype)


@rule("zeros", "zero", "ones", "zeros_like", "ones_like")
def _zeros_or_ones(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    return constant(reader, expr.const(int(op.name.startswith("ones"))), result.dtype)


@rule("full", "full_like", "fill", "scalar_tensor")
def _full(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    return constant(reader, reader.argument(op, op.args[-1], ()), result.dtype)


@rule("lift_fresh")
def _literal(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    data = op.args[0].fake
    if data.numel() != 1 or dispatch.is_plain_fake(data):
        raise Decline(Reason.LITERALS)
    with dispatch.real_tensors():
        return constant(reader, expr.const(data.item()), result.dtype)


@rule("arange")
def _arange(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    start, step = (
        reader.argument(op, op.named.get(n, d), ()) for n, d in (("start", 0), ("step", 1))
    )
    if any(
        x.kind == "float" and not (x.is_const() and x.value.is_integer()) for x in (start, step)
    ):
        raise Decline(Reason.FRACTIONS)
    position = reader.space.expr(point[0]) * build.convert(step, "int") + build.convert(
        start, "int"
    )
    return cast(reader, position, torch.int64, result.dtype)


@rule("eye")
def _eye(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    return cast(reader, expr.apply(Op.EQ, *map(reader.space.expr, point)), torch.bool, result.dtype)


@rule("tril", "triu")
def _triangle(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if role is not Role.SCORE:
        raise Decline(Reason.COMPUTED_ONCE)
    edge = reader.space.expr(point[-2] + reader.sizes.of(op.named["diagonal"]))
    column = reader.space.expr(point[-1])
    kept = column <= edge if op.pure_name == "tril" else column >= edge
    return expr.where(
        kept, reader.argument(op, op.args[0], point), build.convert(0, kind_of(result.dtype))
    )


@rule("native_dropout")
def _dropout(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if role is not Role.SCORE or result is not op.outputs[0] or op.outputs[1].users:
        raise Decline(Reason.NOISE_NEEDED)
    x = reader.argument(op, op.args[0], point)
    rate = 0.0 if op.named["train"] is False else symints.symbolic(op.named["p"])
    if not isinstance(rate, float) or not (rate == 0 or is_scored(x)):
        raise Decline(Reason.OTHER_DROPOUT)
    if rate in (0.0, 1.0):
        return x * (1.0 - rate)
    return x * expr.where(_uniform(reader, op, result, point) >= rate, 1 / (1 - rate), 0.0)


@rule("bernoulli")
def _bernoulli(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    """Dropout as some builds spell it: noise that is scaled in place and then used once."""
    chance = op.named.get("p")
    uses = [reader for reader in result.storage.reads if reader not in result.storage.writes]
    if (
        role is not Role.SCORE
        or not isinstance(chance, float)
        or op.named["generator"]
        or len(uses) != 1
    ):
        raise Decline(Reason.NOISE_NEEDED)
    if uses[0].owner is not op.owner or not is_scored(
        reader.argument(uses[0], uses[0].args[0], point)
    ):
        raise Decline(Reason.OTHER_DROPOUT)
    return cast(reader, _uniform(reader, op, result, point) < chance, torch.bool, result.dtype)


def _uniform(reader: Reader, op: AtenOp, result: Value, point: Point) -> Expr:
    """The same number for the same element, whichever site asks, and in backward too."""
    seed = reader.operands.load(seed_for(reader.operands.trace, op), (), None)
    row = reader.space.flatten(point[:-1], reader.sizes.shape(result)[:-1])
    indices = map(reader.space.expr, (row, point[-1] if point else ORIGIN))
    return expr.apply(Op.RANDOM, seed, *indices)
