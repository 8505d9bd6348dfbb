"""A structured mask's summary from bounds over each tile, without looking at every pair.

Whatever depends only on the row, or only on the key, is computed once, and reduced to its least and
greatest value in each tile. Interval arithmetic then says whether the mask may hold there, and
whether it must. That never hides a visible key, and for windows and sorted ids it is exact.
"""

import itertools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import COMPUTE_DTYPES, FALSE, TRUE, Expr, Operand
from attnfuse.ir.intervals import rules_for
from attnfuse.ir.primitives import PRIMITIVES, Op
from attnfuse.ir.program import KEY_TILE, SOME_MASKED, SOME_VISIBLE, SUMMARY_ROWS, Summary
from attnfuse.ir.traversal import walk
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import SummaryKernel, Tensors

FEWEST_PAIRS = 2**25  # a kernel scans fewer in a millisecond or two
_DENSEST = 0.125  # with more tiles to attend, an exact scan costs little beside them
_SAFE = 2**30  # no sum or product of two such integers overflows

Bounds = tuple[Tensor, Tensor]


class _NeedsAScan(Exception):
    pass


def _extreme(op: Op) -> object:
    return lambda x, y: op.reference(x, torch.as_tensor(y))


_RULES = rules_for(
    {op: op.reference for op in PRIMITIVES.values()} | {op: _extreme(op) for op in (Op.MIN, Op.MAX)}  # type: ignore[arg-type, operator]
)
_ON_INTEGERS = {Op.ADD, Op.SUB, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.MUL, Op.WHERE}
_ON_INTEGERS |= {Op.LT, Op.LE, Op.EQ, Op.AND, Op.OR, Op.NOT}


def from_bounds(summary: Summary, geometry: Geometry, scan: SummaryKernel) -> SummaryKernel:
    """Deciding between the two reads a tensor, which a GPU would have to wait for."""
    pairs = math.prod(map(geometry.size, (*summary.rows, summary.key)))
    if geometry.device.type != "cpu" or not summary.rows or pairs < FEWEST_PAIRS:
        return scan

    def run(tensors: Tensors, result: Tensor) -> None:
        bounds = _Tiles(summary, geometry, dict(zip(summary.operands, tensors)))
        try:
            may_be_seen = bounds(summary.visible)[1]
            is_sparse = int(may_be_seen.count_nonzero()) <= _DENSEST * may_be_seen.numel()
        except _NeedsAScan:
            is_sparse = False
        if not is_sparse:
            return scan(tensors, result)
        is_masked = ~bounds(summary.unmasked)[0]
        entries = may_be_seen.byte() * SOME_VISIBLE + is_masked.byte() * SOME_MASKED
        result.zero_()[:, : bounds.blocks] = entries

    return run


class _Tiles:
    """Each bound is a tensor that broadcasts to [batch entries, blocks of rows, tiles of keys]."""

    def __init__(
        self, summary: Summary, geometry: Geometry, tensors: Mapping[Operand, Tensor]
    ) -> None:
        self.summary, self.tensors = summary, tensors
        axes = (*summary.batch, *summary.rows, summary.key)
        self.at = Evaluator(axes, tensors, geometry.ints, geometry.device)
        rows = math.prod(map(geometry.size, summary.rows))
        self.height = math.ceil(rows / SUMMARY_ROWS)
        self.blocks = math.ceil(rows / self.height)
        self._either = self.at(FALSE).view(1, 1, 1), self.at(TRUE).view(1, 1, 1)
        self.known: dict[Expr, Bounds | None] = {}

    def __call__(self, condition: Expr) -> Bounds:
        for node in walk(condition, stop=self._is_of_one_side):
            if node not in self.known:
                found = self._reduced(node) if self._is_of_one_side(node) else self._derived(node)
                if found and node.kind == "int" and max(-found[0].min(), found[1].max()) > _SAFE:
                    found = None
                self.known[node] = self._either if found is None and node.kind == "bool" else found
        return self.known[condition]  # type: ignore[return-value]

    def _is_of_one_side(self, node: Expr) -> bool:
        return self.summary.key not in node.axes or node.axes.isdisjoint(self.summary.rows)

    def _reduced(self, node: Expr) -> Bounds | None:
        if node.kind == "float":
            return None
        for check in (x for x in walk(node) if x.op == Op.CHECKED):
            if not torch.equal(*torch.broadcast_tensors(self.at(check), self.at(check.args[0]))):
                raise _NeedsAScan  # the scan raises the error
        x, summary = self.at(node), self.summary
        groups = [g for g in (summary.batch, summary.rows, [summary.key]) if node.axes & set(g)]
        x = x.expand(self.at.shape([axis for group in groups for axis in group]))
        x = x.reshape(math.prod(x.shape[: len(summary.batch)]), -1, x.shape[-1])
        dim, size = (2, KEY_TILE) if summary.key in node.axes else (1, self.height)
        if x.shape[dim] == 1:
            return x, x
        last = x.shape[dim] - 1
        places = torch.arange(math.ceil(x.shape[dim] / size) * size, device=x.device).clamp(
            max=last
        )
        tiled = x.index_select(dim, places).unflatten(dim, (-1, size))
        return tiled.amin(dim + 1), tiled.amax(dim + 1)

    def _derived(self, node: Expr) -> Bounds | None:
        args = [self.known[arg] for arg in node.args]
        if node.op == Op.CHECKED:
            raise _NeedsAScan
        if None in args or node.kind == "float":
            return None
        if node.op == Op.LOAD:
            return self._looked_up(node, args)  # type: ignore[arg-type]
        return _RULES[node.op](*args) if node.op in _ON_INTEGERS else None

    def _looked_up(self, node: Expr, index: list[Bounds]) -> Bounds | None:
        """A table of blocks, such as a BlockMask's. A tile may lie across two entries each way."""
        if node.kind != "bool":
            return None
        spans = [high - low for low, high in index]
        if any(span.max() > 1 for span in spans):
            return None
        corners = itertools.product(*(ends[: 1 + bool(s.any())] for ends, s in zip(index, spans)))
        table = self.tensors[node.value].to(COMPUTE_DTYPES[node.kind])
        found = torch.stack(torch.broadcast_tensors(*(table[corner] for corner in corners)))
        return found.all(0), found.any(0)
