"""Sums, means and maxima of any pointwise function of a site's scores and weights.

    weights.sum(-2)    ->  attnfuse.attention(with the queries as its keys)[..., None, :].sum(-2)

A kernel reduces along the keys or along the queries. The user's own operator then finishes on that
result, in which the dimension is left with size one.
"""

from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import dispatch, dynamo
from attnfuse.ir import build
from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp
from attnfuse.passes.indexing.indices import Grid
from attnfuse.passes.indexing.views import replaced
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.candidates import Candidate
from attnfuse.passes.recognise.launches import Launcher
from attnfuse.passes.recognise.reader import Reader, is_scored
from attnfuse.passes.recognise.rows import STATISTICS, RowOp
from attnfuse.passes.recognise.sites import (
    Context,
    Fusion,
    attempted,
    consumed_by,
    set_aside_projections,
)
from attnfuse.passes.recognise.weights import resolve


def recognise_statistic(context: Context, op: AtenOp, site: Candidate) -> Fusion:
    """`site` is the attention whose scores `op` reduces."""
    source, rank = op.args[0], len(op.args[0].sizes)
    dims = op.named.get("dim")
    dims = {dim % rank - rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
    is_count = op.name == "sum" and source.dtype == torch.bool
    if op.name == "gather" and not is_a_pick(op):
        raise Decline(Reason.GATHERED_SCORES)
    if rank < 2 or not dims & {-1, -2} or op.written:
        raise Decline(Reason.OTHER_REDUCTION, op.describe())
    dtype = source.dtype if _gives_places(op) else op.outputs[0].dtype
    if not (is_count or {source.dtype, dtype} <= set(FLOAT_DTYPES)):
        raise Decline(Reason.DTYPE, dtype)
    try:
        return _with_keys_at(context, op, site, dims, -1)
    except Decline as first:
        try:
            return _with_keys_at(context, op, site, dims, -2)
        except Decline:
            raise first from None


def is_a_pick(op: AtenOp) -> bool:
    """Whether it gathers one element of each row, as a loss does."""
    if op.name != "gather" or op.named["sparse_grad"]:
        return False
    x, dim, index = op.args[:3]
    sizes = [1 if n == dim % len(x.sizes) else size for n, size in enumerate(x.sizes)]
    return x.dtype.is_floating_point and str(sizes) == str(list(index.sizes))


def _with_keys_at(
    context: Context, op: AtenOp, site: Candidate, dims: set[int], dim: int
) -> Fusion:
    source, root, other = op.args[0], op.outputs[0], -3 - dim
    shape = context.exposure.sizes.shape(source)
    along = dim if dim in dims else other
    if shape[along] == 1:
        raise Decline(Reason.ONE_QUERY, op.describe(), "key" if along == dim else "query")
    if 0 in shape:
        raise Decline(Reason.EMPTY)
    if op.name == "gather" and along != dim:
        raise Decline(Reason.GATHERED_SCORES)
    if _gives_places(op) and len(dims) > 1 and along != -1:  # another would be first among equals
        raise Decline(Reason.OTHER_REDUCTION, op.describe())
    grid = Grid(replaced(shape, dim, 1))  # type: ignore[arg-type]

    def attempt(reader: Reader) -> Fusion:
        point, space = grid.lay_out(reader.space), reader.space
        examples = dispatch.tensors_in(dynamo.example(op.owner))
        is_learnt_inside = op.owner in context.exposure.trace.transforms
        if not (is_learnt_inside or any(x.requires_grad for x in examples)):  # as after `detach`
            reader.operands.saved, reader.needs_grad = None, False
        reader.rounds_as_eager = context.feeds_back(site) or _gives_places(op)
        reader.key, reader.rows = space.axis("j", shape[dim]), point[other].axes
        body = reader.read(source, replaced(point, dim, space.along(reader.key)), op.time)
        axes = [[reader.key] if n == len(shape) + dim else own for n, own in enumerate(grid.axes)]
        for obstacle in reversed(reader.obstacles.values()):  # the outermost first
            if obstacle.reason == Reason.OTHER_AXIS or Op.DOT not in body.ops:
                raise obstacle
        set_aside_projections(reader, body)
        inner = axes[along][-1]
        is_learnt = reader.operands.is_learnt
        reduced = _reduced(op, inner, build.convert(body, "float"), is_learnt(body))
        launcher = Launcher(reader, [axis for own in grid.axes for axis in own], context.stats)
        launcher.is_statistic, launcher.same_bits = True, op in context.survey.fed_back
        launcher.same_bits |= reader.rounds_as_eager and source.dtype != torch.float32
        if op.name == "gather":
            label = reader.read(op.named["index"], point, op.time)
            if is_scored(label):
                raise Decline(Reason.PICKED_BY_SCORE, op.describe())
            launcher.label = space.expr(space.checked(label, shape[dim], wraps=False))
        kept = [axis for own in axes for axis in own if axis is not inner]
        resolved = [resolve(x, reader.key, is_learnt) for x in reduced.values()]
        launcher.expect(*resolved)
        parts = [reader.operands.tabulate(launcher.loaded(x), kept) for x in resolved]
        sizes, length = list(source.sizes), space.sizes.symint(space.extents[inner])
        sizes[along] = space.sizes.symint(space.sizes.quotient(shape[along], space.extents[inner]))

        def finish(*tensors: Tensor) -> Any:
            found = {name: x.reshape(sizes) for name, x in zip(reduced, tensors)}
            partial = found["partial"] / length if op.name == "mean" else found["partial"]
            partial = partial.to(root.dtype) if source.dtype == torch.bool else partial
            if "counts" in found:
                partial = _shared_by_count(op, sorted(dims), partial, found["counts"])
            if op.name == "gather":
                return (partial.to(root.dtype, copy=True),)
            options = {name: x for name, x in op.kwargs.items() if name != "dtype"}
            whole = dispatch.tensors_in(op.target(partial, *op.args[1:], **options))
            if "places" in found:
                whole[-1] = _indices(op.named["dim"], whole[-1], found["places"], length)
            used = whole if "places" in found else whole[:1]
            return tuple(x.to(like.dtype).contiguous() for x, like in zip(used, op.outputs))

        value = derive(context.exposure.trace, finish, *parts)
        consumed = consumed_by(reader, body)
        products = {v.op for v in consumed if v.op is not None and v.op.name in PRODUCTS}
        delayed = reader.operands.delayed_writes(body, launcher.label)
        return Fusion(site, root, value, launcher, consumed, {op, *products}, delayed)

    return attempted(context.exposure, root, grid, attempt)


def _reduced(op: AtenOp, axis: Expr, body: Expr, is_learnt: bool) -> dict[str, Expr]:
    """Along one axis: the statistic, and what else `op` needs to know of a maximum."""
    kind = STATISTICS.get(op.name, RowOp.PICK)
    if kind not in (RowOp.MAX, RowOp.ARGMAX):
        return {"partial": Expr(Op.REDUCE, "float", (axis, body), kind)}

    def along(kind: RowOp) -> Expr:
        return Expr(Op.REDUCE, "float", (axis, body * _sign(op)), kind)

    picks_the_first = len(op.outputs) > 1  # `max(dim)` gives its gradient to the index it returns
    found = {"partial": along(RowOp.FIRST_MAX if picks_the_first else RowOp.MAX) * _sign(op)}
    if _gives_places(op):
        found["places"] = along(RowOp.ARGMAX)
    elif is_learnt and not picks_the_first:
        found["counts"] = along(RowOp.MAX_COUNT)
    return found


def _gives_places(op: AtenOp) -> bool:
    return STATISTICS.get(op.name) == RowOp.ARGMAX or any(value.users for value in op.outputs[1:])


def _sign(op: AtenOp) -> float:
    return -1.0 if op.name.endswith("min") else 1.0


def _shared_by_count(op: AtenOp, dims: list[int], extremes: Tensor, counts: Tensor) -> Tensor:
    """`op` shares its gradient among equal parts, where eager shares it among their elements."""
    plain = extremes.detach()
    is_top = plain * _sign(op) == (plain * _sign(op)).amax(dims, keepdim=True)
    counts = torch.where(is_top, counts.detach(), 0.0)
    share = counts * is_top.sum(dims, keepdim=True) / counts.sum(dims, keepdim=True).clamp(min=1)
    return torch.where(plain.isfinite(), plain + (extremes - plain) * share, extremes)


def _indices(dim: int | None, parts: Tensor, places: Tensor, length: Any) -> Tensor:
    """From the index of a part of this length, and the place of the extreme within each part."""
    places, dim = (places.detach().flatten(), 0) if dim is None else (places.detach(), dim)
    picks = parts.reshape([1 if n == dim % places.ndim else s for n, s in enumerate(places.shape)])
    return (picks * length + places.gather(dim, picks).long()).reshape(parts.shape)
