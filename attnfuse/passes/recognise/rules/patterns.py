"""Steps that a kernel cannot repeat for each score, but that allow a cheaper algorithm.

Each is read as a node of its own. If the cheaper algorithm does not apply, the site is read again,
with the step's result as an operand.
"""

import math

from attnfuse.ir import expr
from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing.indices import Point, axes_of
from attnfuse.passes.indexing.views import replaced
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.listed import listed_once
from attnfuse.passes.recognise.reader import Reader, Role, is_scored, rule
from attnfuse.passes.recognise.rules.pointwise import cast
from attnfuse.passes.recognise.states.distances import Distance


@rule("cumsum")
def _segment_sum(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    """gates[:, None].expand(n, n).tril(-1).cumsum(0)"""
    unknown, space = Decline(Reason.NO_RULE, op.describe()), reader.space
    if role is not Role.SCORE or not reader.is_quadratic(point) or op.args[0].dtype != result.dtype:
        raise unknown
    query, others = space.expr(point[op.named["dim"]]), replaced(point, op.named["dim"])
    if query not in reader.rows or query in axes_of(others) or not result.dtype.is_floating_point:
        raise unknown
    assert reader.key is not None
    distance, term = Distance(query, reader.key), reader.read(op.args[0], point, op.time)
    gate = distance.within(term, (1, math.inf))
    if distance.seen(term) != (1, math.inf) or reader.key in gate.axes or is_scored(gate):
        raise unknown
    return Expr(Op.SEGMENT_SUM, "float", (gate, *distance))


@rule("scatter")
def _scatter(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    """zeros(n, n).scatter(-1, indices, True)"""
    unknown, space, sizes = Decline(Reason.NO_RULE, op.describe()), reader.space, reader.sizes
    if role is not Role.SCORE or reader.key is None or not point or "reduce" in op.named:
        raise unknown
    if op.owner in reader.operands.trace.transforms:
        raise unknown
    dim, index = op.named["dim"] % len(point), op.named["index"]
    shape, listed = sizes.shape(result), sizes.shape(index)
    is_whole = all(n == dim or sizes.same(a, b) for n, (a, b) in enumerate(zip(shape, listed)))
    if point[dim].axes != {reader.key} or reader.key in axes_of(replaced(point, dim)):
        raise unknown
    if not (is_whole and sizes.is_positive(listed[dim])):
        raise unknown
    entry = space.axis(f"listed{op.time}", listed[dim])
    there, source = replaced(point, dim, space.along(entry)), op.args[3]
    if isinstance(source, Value):
        fill = reader.read(source, there, op.time)
    else:
        fill = cast(reader, reader.argument(op, source, ()), None, result.dtype)
    if not fill.is_const():
        raise unknown
    steady = reader.operands.steady(index, op.time)
    table = reader.operands.shared(listed_once, steady, dim, result.sizes[dim])
    places = reader.operands.load(table, there, None), space.expr(point[dim])
    old = reader.read(op.args[0], point, op.time)
    if find(Op.LISTED, old):
        raise unknown
    return expr.where(Expr(Op.LISTED, "bool", (entry, *places)), fill, old)


def summed_by_feature(reader: Reader, op: AtenOp, point: Point) -> Expr:
    """(q[:, None] * k[None] * decay).sum(-1), where the decay differs from feature to feature."""
    source, dim = op.args[0], op.named["dim"][0] % len(op.args[0].sizes)
    feature = reader.space.axis(f"d{op.time}", reader.sizes.shape(source)[dim])
    rest = point[dim + bool(op.named["keepdim"]) :]
    term = reader.read(source, (*point[:dim], reader.space.along(feature), *rest), op.time)
    if is_scored(term) or reader.key not in term.axes or term.kind != "float":
        raise Decline(Reason.BY_FEATURE)
    return Expr(Op.DOT, "float", (feature, term, expr.ONE))


def is_made_by_a_pattern(value: Value) -> bool:
    makers = (op for op in (value.op, *value.storage.writes) if op is not None)
    return any(op.pure_name in ("cumsum", "scatter") for op in makers)
