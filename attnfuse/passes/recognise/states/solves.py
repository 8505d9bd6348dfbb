"""The delta rule's triangular system, whose matrix is a product of keys.

solve_triangular(beta * k @ k.mT, v, upper=False, unitriangular=True) -> attnfuse.linear_attention
"""

import math

from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.passes.capture.trace import AtenOp
from attnfuse.passes.indexing import views
from attnfuse.passes.indexing.indices import Grid
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.candidates import Candidate
from attnfuse.passes.recognise.reader import Reader, Role
from attnfuse.passes.recognise.sites import (
    Context,
    Fusion,
    Placement,
    SiteBuilder,
    attempted,
    consumed_by,
    set_aside_projections,
)
from attnfuse.passes.recognise.states.calls import call_for
from attnfuse.passes.recognise.states.distances import Distance, is_one_on_the_diagonal

SOLVE = "linalg_solve_triangular"


def recognise_solve(context: Context, op: AtenOp, product: AtenOp) -> Fusion:
    (matrix, right), root, sizes = op.args[:2], op.outputs[0], context.exposure.sizes
    *_, tokens, width = shape = sizes.shape(root)
    is_usual = op.named["left"] and root.dtype in FLOAT_DTYPES and "out" not in op.kwargs
    if not is_usual or 0 in shape or tokens == 1 or (width == tokens and width != 1):
        raise Decline(Reason.NO_STATE)
    candidate, grid = Candidate(product, 0, (op,), makes_scores=True), Grid(shape)

    def build(reader: Reader) -> Fusion:
        *batch, row, column = grid.lay_out(reader.space)
        reader.space.splittable -= row.axes | column.axes
        reader.key, reader.rows = reader.space.axis("j", tokens), row.axes
        reader.features |= column.axes
        key, (position,) = reader.space.along(reader.key), row.axes
        weight = reader.argument(op, matrix, (*batch, row, key))
        there = views.broadcast(reader.space, (*batch, key, column), right)
        value = reader.read(right, there, op.time, Role.KEY)
        set_aside_projections(reader, weight)
        distance = Distance(position, reader.key)
        if not (op.named["unitriangular"] or is_one_on_the_diagonal(weight, distance)):
            raise Decline(Reason.NO_STATE)
        builder = SiteBuilder(context, reader, root, grid, candidate)
        span = (-math.inf, -1) if op.named["upper"] else (1, math.inf)
        call = call_for(reader, position, builder.axes, weight, value, span)
        flat = reader.operands.tabulate(builder.launcher.of_a_state(call), builder.axes)
        result, consumed = builder.shaped(flat, direct=False), consumed_by(reader, weight)
        replaced, choice = {op, product}, Placement(result)
        return Fusion(candidate, root, (result,), builder.launcher, consumed, replaced, [], choice)

    return attempted(context.exposure, root, grid, build)
