"""Matrix products, and the reductions along the keys that make up a softmax.

They are read as SOFTMAX and REDUCE nodes, which `weights.py` removes again.
"""

import functools
from collections.abc import Callable

import torch

from attnfuse.ir import build, expr
from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.ir.transforms.scales import unscaled_product
from attnfuse.passes.capture.trace import PRODUCTS, SOFTMAXES, AtenOp, Value
from attnfuse.passes.indexing.indices import Index, Point, axes_of
from attnfuse.passes.indexing.sizes import Size, tidy
from attnfuse.passes.indexing.views import replaced
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.reader import Reader, Role, is_scored, rule
from attnfuse.passes.recognise.rows import STATISTICS, RowOp
from attnfuse.passes.recognise.rules.formulas import logaddexp
from attnfuse.passes.recognise.rules.patterns import summed_by_feature
from attnfuse.passes.recognise.rules.pointwise import cast

_MOST_SINKS = 8
_JOIN: dict[RowOp, Callable[[Expr, Expr], Expr]] = {
    RowOp.SUM: Expr.__add__,
    **dict.fromkeys((RowOp.MAX, RowOp.FIRST_MAX), functools.partial(expr.apply, Op.MAX)),
    RowOp.LOGSUMEXP: logaddexp,
}


def matrices(op: AtenOp) -> tuple[Value, Value]:
    left, right = PRODUCTS[op.name]
    return op.named[left], op.named[right]


@rule(*PRODUCTS)
def _product(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if role is not Role.SCORE or reader.key is None or op.written:
        raise Decline(Reason.COMPUTED_ONCE)
    if reader.sum_of_features and op not in (reader.product, reader.sum_of_features):
        raise Decline(Reason.COMPUTED_ONCE)  # a projection
    if result.dtype not in FLOAT_DTYPES:
        raise Decline(Reason.DTYPE, result.dtype)
    read = _by_feature if op is reader.sum_of_features else _score
    found = (_attend if op is reader.product else read)(reader, op, point)
    reader.origins.setdefault(found, []).append(result)
    if "beta" not in op.named:
        return found
    alpha, beta = (
        build.convert(reader.argument(op, op.named[n], ()), "float") for n in ("alpha", "beta")
    )
    if beta.is_const(0):  # the addend is ignored, NaNs and all
        return found * alpha
    return build.rounded(
        found * alpha + reader.argument(op, op.args[0], point) * beta, result.dtype
    )


def _factor(reader: Reader, op: AtenOp, side: int, point: Point, inner: Index, role: Role) -> Expr:
    *batch, row, column = point
    there = (*batch, row, inner) if side == 0 else (*batch, inner, column)
    return reader.read(matrices(op)[side], there, op.time, role)


def _attend(reader: Reader, op: AtenOp, point: Point) -> Expr:
    assert reader.key is not None
    side, key = reader.weights_side, reader.space.along(reader.key)
    reader.rows, features = point[side - 2].axes, point[-1 - side].axes
    reader.features |= features
    reader.space.splittable -= features
    weight = _factor(reader, op, side, point, key, Role.SCORE)
    value = _factor(reader, op, 1 - side, point, key, Role.KEY)
    return Expr(Op.REDUCE, "float", (reader.key, weight, value), RowOp.ATTEND)


def _by_feature(reader: Reader, op: AtenOp, point: Point) -> Expr:
    """As `summed_by_feature`, where `einsum` has made the sum a product."""
    feature = reader.space.axis(f"d{op.time}", reader.sizes.shape(matrices(op)[0])[-1])
    left, right = (
        _factor(reader, op, n, point, reader.space.along(feature), Role.SCORE) for n in (0, 1)
    )
    if is_scored(left * right) or reader.key not in left.axes | right.axes:
        raise Decline(Reason.BY_FEATURE)
    return build.dot(feature, left * right, expr.ONE)


def _score(reader: Reader, op: AtenOp, point: Point) -> Expr:
    assert reader.key is not None
    *batch, row, column = point
    if reader.space.extents[reader.key] == 1:  # the one key leaves no mark in an index
        side = int(reader.sizes.shape(op.outputs[0])[-1] == 1)
    elif reader.key not in axes_of(point):
        raise Decline(Reason.ONE_COLUMN)
    elif reader.key in axes_of(batch) or row.axes & column.axes:
        raise Decline(Reason.NO_KEY_SIDE)
    else:
        side = int(reader.key in column.axes)
    if any(Op.LOAD in variable.ops for index in point for variable, _ in index.terms):
        raise Decline(Reason.GATHERED_SCORES)
    size = reader.sizes.shape(matrices(op)[0])[-1]
    if size == 0:
        raise Decline(Reason.EMPTY_PRODUCT)
    feature = reader.space.axis(f"d{op.time}", size)
    reader.features.add(feature)
    inner = reader.space.along(feature)
    query = _factor(reader, op, 1 - side, point, inner, Role.QUERY)
    key = _factor(reader, op, side, point, inner, Role.KEY)
    product, scale = unscaled_product(reader.key, feature, query, key, moderate=reader.of_sizes)
    if reader.rounds_as_eager and op.outputs[0].dtype != torch.float32:  # a scaled query is rounded
        product, scale = build.dot(feature, query, key), expr.ONE
    reader.origins.setdefault(product, []).append(op.outputs[0])
    return product * scale


@rule(*SOFTMAXES)
def _softmax(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if role is not Role.SCORE or reader.key is None or not point:
        raise Decline(Reason.COMPUTED_ONCE)
    dim = op.named["dim"]
    others = replaced(point, dim)
    offset = point[dim] + reader.space.along(reader.key) * -1
    if offset.terms or reader.key in axes_of(others) or not isinstance(offset.offset, int):
        raise Decline(Reason.OTHER_AXIS)
    reader.sink_columns_before = offset.offset
    score, sinks = _row(reader, op, dim, point)
    if result.dtype not in FLOAT_DTYPES:
        raise Decline(Reason.DTYPE, result.dtype)
    sink = [functools.reduce(logaddexp, sinks)] if sinks else []
    return Expr(Op.SOFTMAX, "float", (score, *sink), op.name == "_safe_softmax")


@rule("sum", "mean", "amax", "max", "logsumexp")
def _statistic(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    if op is reader.sum_of_features and role is Role.SCORE and reader.is_quadratic(point):
        return summed_by_feature(reader, op, point)
    dims = op.named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or []
    simple = (
        len(dims) == 1
        and result is op.outputs[0]
        and result.dtype in FLOAT_DTYPES
        and op.args[0].sizes
    )
    if role is not Role.SCORE or reader.key is None or not simple or reader.key in axes_of(point):
        raise Decline(Reason.OTHER_REDUCTION, op.describe())
    dim = dims[0] % len(op.args[0].sizes)
    full = point if op.named["keepdim"] else (*point[:dim], Index(), *point[dim:])
    body, sinks = _row(reader, op, dim, full)
    if not is_scored(body):
        raise Decline(Reason.COMPUTED_ONCE)
    kind = RowOp.FIRST_MAX if op.name == "max" else STATISTICS[op.name]
    body = (
        body
        if result.dtype == torch.float32
        else cast(reader, body, op.args[0].dtype, result.dtype)
    )
    found = functools.reduce(_JOIN[kind], sinks, Expr(Op.REDUCE, "float", (reader.key, body), kind))
    count = reader.space.scalar(reader.sizes.shape(op.args[0])[dim] if op.name == "mean" else 1)
    return found / build.convert(count, "float")


@rule("_log_softmax")
def _log_softmax(reader: Reader, op: AtenOp, result: Value, point: Point, role: Role) -> Expr:
    weight = _softmax(reader, op, result, point, role)
    if len(weight.args) > 1 or not is_scored(weight.args[0]):
        raise Decline(Reason.COMPUTED_ONCE)
    assert reader.key is not None
    return weight.args[0] - Expr(Op.REDUCE, "float", (reader.key, *weight.args), RowOp.LOGSUMEXP)


def _row(reader: Reader, op: AtenOp, dim: int, point: Point) -> tuple[Expr, list[Expr]]:
    """What `op` reduces: the element for each key, and those in any further columns."""
    assert reader.key is not None
    keys, length = reader.space.extents[reader.key], reader.sizes.shape(op.args[0])[dim]
    extra = 0 if reader.sizes.same(length, keys) else tidy(length - keys)
    before = reader.sink_columns_before if extra else 0
    if not isinstance(extra, int) or not 0 <= before <= extra <= _MOST_SINKS:
        raise Decline(Reason.OTHER_KEYS)

    def element(index: Index) -> Expr:
        return reader.read(op.args[0], replaced(point, dim, index), op.time)

    columns: list[Size] = [n if n < before else keys + n for n in range(extra)]
    return element(reader.space.along(reader.key) + before), [element(Index() + n) for n in columns]
