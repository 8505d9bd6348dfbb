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
from attnfuse.ir.expr import Expr, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.ir.transforms.visibility import hidden_unless
from attnfuse.ir.traversal import walk
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp
from attnfuse.passes.indexing.indices import Grid
from attnfuse.passes.indexing.views import replaced
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.candidates import Candidate
from attnfuse.passes.recognise.launches import Launcher, reads_an_earlier_pass
from attnfuse.passes.recognise.reader import Reader
from attnfuse.passes.recognise.rows import STATISTICS, Reduction, shifted
from attnfuse.passes.recognise.sites import (
    Context,
    Fusion,
    attempted,
    consumed_by,
    set_aside_projections,
)
from attnfuse.passes.recognise.weights import resolve

# A softmax of scores that fall by this much from key to key has weight only at the first.
_STEEP = 128.0
_NO_TIES = -1e4  # for the logarithm of a count of zero, whose gradient would be NaN


def recognise_statistic(context: Context, op: AtenOp, site: Candidate) -> Fusion:
    """`site` is the attention whose scores `op` reduces."""
    source, rank = op.args[0], len(op.args[0].sizes)
    dims = op.named.get("dim")
    dims = {dim % rank - rank for dim in ([dims] if isinstance(dims, int) else dims or range(rank))}
    is_count = op.name == "sum" and source.dtype == torch.bool
    has_indices = any(value.users for value in op.outputs[1:])
    if rank < 2 or not dims & {-1, -2} or has_indices or op.written:
        raise Decline(Reason.OTHER_REDUCTION, op.describe())
    if not (is_count or {source.dtype, op.outputs[0].dtype} <= set(FLOAT_DTYPES)):
        raise Decline(Reason.DTYPE, op.outputs[0].dtype)
    try:
        return _with_keys_at(context, op, site, dims, -1)
    except Decline as first:
        try:
            return _with_keys_at(context, op, site, dims, -2)
        except Decline:
            raise first from None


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
    grid = Grid(replaced(shape, dim, 1))  # type: ignore[arg-type]

    def attempt(reader: Reader) -> Fusion:
        point, space = grid.lay_out(reader.space), reader.space
        examples = dispatch.tensors_in(dynamo.example(op.owner))
        if not any(example.requires_grad for example in examples):  # as after `detach`
            reader.operands.saved, reader.needs_grad = None, False
        reader.rounds_as_eager = context.feeds_back(site)
        reader.key, reader.rows = space.axis("j", shape[dim]), point[other].axes
        body = reader.read(source, replaced(point, dim, space.along(reader.key)), op.time)
        axes = [[reader.key] if n == len(shape) + dim else own for n, own in enumerate(grid.axes)]
        for obstacle in reversed(reader.obstacles.values()):  # the outermost first
            if obstacle.reason == Reason.OTHER_AXIS or Op.DOT not in body.ops:
                raise obstacle
        set_aside_projections(reader, body)
        inner = axes[along][-1]
        reduced = _reduced(op, inner, build.convert(body, "float"), reader)
        launcher = Launcher(
            reader, [axis for own in grid.axes for axis in own], context.stats, False
        )
        kept = [axis for own in axes for axis in own if axis is not inner]
        resolved = [resolve(x, reader.key, reader.operands.is_learnt) for x in reduced]
        is_met_again = op in context.survey.fed_back or any(map(reads_an_earlier_pass, resolved))
        launcher.same_bits = is_met_again
        parts = [reader.operands.tabulate(launcher.loaded(x), kept) for x in resolved]
        sizes = list(source.sizes)
        sizes[along] = space.sizes.symint(space.sizes.quotient(shape[along], space.extents[inner]))

        def finish(partial: Tensor, ties: Tensor | None = None) -> Any:
            if op.name == "mean":
                partial = partial / space.sizes.symint(space.extents[inner])
            options = {name: x for name, x in op.kwargs.items() if name != "dtype"}
            partial = partial.reshape(sizes).to(
                root.dtype if source.dtype == torch.bool else partial.dtype
            )
            if ties is not None:
                partial = _with_gradient(op, dims, partial, ties.reshape(sizes))
            whole = op.target(partial, *op.args[1:], **options)
            return (whole if isinstance(whole, Tensor) else whole[0]).to(root.dtype).contiguous()

        value = derive(context.exposure.trace, finish, *parts)
        consumed = consumed_by(reader, body)
        products = {v.op for v in consumed if v.op is not None and v.op.name in PRODUCTS}
        delayed = reader.operands.delayed_writes(body)
        return Fusion(site, root, value, launcher, consumed, {op, *products}, delayed)

    return attempted(context.exposure, root, grid, attempt)


def _reduced(op: AtenOp, axis: Expr, body: Expr, reader: Reader) -> list[Expr]:
    """Along one axis. An extreme that has a gradient is followed by its `_ties`."""
    kind = STATISTICS[op.name]
    if kind != Reduction.MAX:
        return [_along(axis, kind, body)]
    signed = body * _sign(op)
    extreme = apply(Op.DETACH, _along(axis, kind, signed)) * _sign(op)
    if not reader.operands.is_learnt(body):
        return [extreme]
    if op.outputs[0].device.type != "cpu":
        raise Decline(Reason.EXTREME_ON_GPU, op.describe())
    # A row's largest weight is at least one over the number of keys.
    is_large = _sign(op) > 0 and body.op == Op.SOFTMAX and axis is reader.key
    if not is_large and any(Op.DOT in x.ops for x in _exponentials(body)):
        raise Decline(Reason.TINY_EXTREME, op.describe())
    ordered = shifted(signed)[0] if axis is reader.key else signed
    return [extreme, _ties(axis, signed, ordered, _picks_the_first(op))]


def _along(axis: Expr, kind: Reduction, x: Expr) -> Expr:
    return Expr(Op.REDUCE, "float", (axis, x), kind)


def _sign(op: AtenOp) -> float:
    return -1.0 if op.name in ("amin", "min") else 1.0


def _picks_the_first(op: AtenOp) -> bool:
    """`max(dim)` gives the gradient to the index that it returns. The others share it evenly."""
    return len(op.outputs) > 1


def _ties(axis: Expr, x: Expr, ordered: Expr, first_only: bool) -> Expr:
    """The logarithm of how many elements are the largest. Its gradient is that of their mean, or
    of the first. `ordered` is `x` less anything that is the same for all of them."""
    top = apply(Op.DETACH, _along(axis, Reduction.MAX, ordered))
    zero = x - apply(Op.DETACH, x)
    share = zero - build.convert(axis, "float") * _STEEP if first_only else zero
    is_top = apply(Op.EQ, ordered, top) & (apply(Op.ABS, top) < torch.inf)
    score = where(is_top, share, -torch.inf)
    conditions, ceiling = hidden_unless(ordered, axis)
    if ceiling == -torch.inf:  # so that hidden tiles are skipped
        score = where(build.all_of(conditions), score, -torch.inf)
    return _along(axis, Reduction.LOGSUMEXP, score)


def _with_gradient(op: AtenOp, dims: set[int], extremes: Tensor, ties: Tensor) -> Tensor:
    """The extremes of the parts, such that `op` on them has eager's gradient."""
    ties = torch.where(ties.abs() < torch.inf, ties, _NO_TIES)
    if not _picks_the_first(op):  # parts that tie share by their counts, whichever `op` takes
        signed = extremes * _sign(op)
        is_top = signed == signed.amax(sorted(dims), keepdim=True)
        ties = torch.where(is_top, ties, _NO_TIES).logsumexp(sorted(dims), keepdim=True)
    return extremes + (ties - ties.detach()) * _sign(op)


def _exponentials(x: Expr) -> list[Expr]:
    """Those that no logarithm undoes."""
    nodes = walk(x, stop=lambda node: node.op in (Op.LOG, Op.REDUCE))
    return [node for node in nodes if node.op in (Op.EXP, Op.SOFTMAX)]
