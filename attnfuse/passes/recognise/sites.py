"""From a candidate product to the ops that replace it.

    scores = q @ repeat_kv(k).mT * scale + mask
    out = scores.softmax(-1) @ repeat_kv(v)
        ->  out = attnfuse.attention(site, [q, k, v, mask])

The result is read at a symbolic point, which composes every view and pointwise operator between
it and its operands. Which axes are batch, row and feature then follows from what depends on them.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from attnfuse.compat import dispatch
from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find, walk
from attnfuse.passes.capture import flex
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp, Value
from attnfuse.passes.indexing.indices import Grid, Space, Split
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.candidates import Candidate, Survey
from attnfuse.passes.recognise.launches import Launcher, Stop
from attnfuse.passes.recognise.operands import Call, Operands
from attnfuse.passes.recognise.reader import Reader, Role
from attnfuse.passes.recognise.rows import RowOp
from attnfuse.passes.recognise.rules.reductions import matrices
from attnfuse.passes.recognise.saved import Exposure, Saved
from attnfuse.passes.recognise.shared_stats import SharedStats
from attnfuse.passes.recognise.weights import resolve
from attnfuse.passes.recognise.work import require_no_more_work

_MOST_ATTEMPTS = 32


class Placement(NamedTuple):
    """Which kernel runs a site, and why."""

    value: Value | None = None  # None where the user's own call of a fused kernel stays
    is_ours: bool = True  # False if PyTorch's kernel runs it
    why: str = ""  # that kernel does
    unread_step: Decline | None = None  # of flex_attention, if it is built for every pair


@dataclass(eq=False)
class Fusion:
    candidate: Candidate
    root: Value  # the value that is replaced
    results: tuple[Value, ...]  # for the outputs of the root's op; none if that stays
    launcher: Launcher
    consumed: list[Value]  # scores and weights, which must die for the fusion to save anything
    replaced: set[AtenOp]  # the products, softmaxes and statistics that it stands in for
    delayed: list[AtenOp] = field(default_factory=list)  # writes that now run after it
    choice: Placement = field(default_factory=Placement)

    @property
    def calls(self) -> list[Call]:
        return self.launcher.calls


@dataclass
class Context:
    """What recognising one site needs to know of its graph."""

    exposure: Exposure
    survey: Survey
    choose: Callable[
        ["SiteBuilder", Expr, Expr], Placement
    ]  # given the result, as read and resolved
    observers: list[AtenOp] = field(default_factory=list)  # statistics of the sites' scores
    stats: SharedStats = field(default_factory=SharedStats)

    def statistics_of(self, candidate: Candidate) -> list[AtenOp]:
        sources, flows = self.survey.sources(candidate), self.survey.statistics
        return [op for op in self.observers if not sources.isdisjoint(flows[op].products)]

    def feeds_back(self, candidate: Candidate) -> bool:
        """Whether its scores meet a statistic of theirs that has been stored in their own dtype.
        They must then be rounded to it too, or some would lie below their minimum."""
        return not self.survey.fed_back.isdisjoint(self.statistics_of(candidate))


def recognise(context: Context, candidate: Candidate) -> Fusion:
    exposure, survey = context.exposure, context.survey
    shapes = map(exposure.sizes.shape, matrices(candidate.product))
    if any(0 in shape for shape in shapes):
        raise Decline(Reason.EMPTY)
    if exposure.trace.has_tangents:
        raise Decline(Reason.FORWARD_MODE)
    wasteful: list[Fusion] = []
    declines: list[Decline] = []
    for root in survey.roots(candidate.product):
        try:
            fusion = _recognise_at(context, candidate, root)
        except Decline as decline:
            declines.append(decline)
            continue
        if not fusion.launcher.repeats_scores:
            return fusion
        wasteful.append(fusion)
    if wasteful:
        return wasteful[0]
    raise declines[-1]


def _recognise_at(context: Context, candidate: Candidate, root: Value) -> Fusion:
    sizes = context.exposure.sizes
    grid = Grid(sizes.shape(root))

    def build(reader: Reader) -> Fusion:
        point = grid.lay_out(reader.space)
        reader.product, reader.weights_side = candidate.product, candidate.side
        reader.sum_of_features = candidate.weights[0] if candidate.is_by_feature else None
        reader.rounds_as_eager = context.feeds_back(candidate)
        reader.key = reader.space.axis("j", sizes.shape(matrices(candidate.product)[0])[-1])
        try:
            result = reader.computed(root, point, Role.SCORE)
            if not any(node.value == RowOp.ATTEND for node in find(Op.REDUCE, result)):
                raise Decline(Reason.UNREADABLE_PRODUCT)
            return SiteBuilder(context, reader, root, grid, candidate).fusion(result)
        except Decline as decline:
            raise _explained(decline, reader, context.survey, candidate) from None

    return attempted(context.exposure, root, grid, build)


def attempted(
    exposure: Exposure, root: Value, grid: Grid, build: Callable[[Reader], Fusion]
) -> Fusion:
    """Reading starts again whenever it finds that an axis must be split, or a value left whole."""
    assert root.op is not None
    needs_grad = root.op.grad_enabled and root.storage.requires_grad
    saved, stops = Saved(exposure, root.op) if needs_grad else None, set[Value]()
    for _ in range(_MOST_ATTEMPTS):
        space = Space(exposure.sizes)
        try:
            return build(
                Reader(Operands(exposure.trace, space, root.op, root.device, saved), stops)
            )
        except Split as request:
            grid.split(request)
        except Stop as request:
            stops.update(request.args)
    raise Decline(Reason.TANGLED)


def set_aside_projections(reader: Reader, result: Expr) -> None:
    """A bias that a linear layer makes for each key, or each pair, is not a score product. Nor does
    a kernel compute a softmax of positions alone."""
    products = find(Op.DOT, result)
    spans = {product: product.args[1].axes & reader.rows for product in products}
    widths = {product: len(product.args[1].axes) for product in products}
    best = max(products, key=lambda p: (len(spans[p]), widths[p]), default=None)
    minor = [p for p in products if best is not None and spans[p] < spans[best]]
    minor += [node for node in find(Op.SOFTMAX, result) if products and Op.DOT not in node.ops]
    if values := {value for node in minor for value in reader.origins.get(node, [])} - reader.stops:
        raise Stop(*values)


def consumed_by(reader: Reader, result: Expr) -> list[Value]:
    nodes = (n for n in walk(result) if n.op in (Op.DOT, Op.SOFTMAX, Op.EXP) and Op.DOT in n.ops)
    return [value for node in nodes for value in reader.origins.get(node, [])]


def _explained(decline: Decline, reader: Reader, survey: Survey, candidate: Candidate) -> Decline:
    """Where reading stopped short of the softmax or the scores, that is the real reason."""
    softmaxes = [op.outputs[0] for op in candidate.weights if op.outputs]
    reached = any(value in values for values in reader.origins.values() for value in softmaxes)
    reached |= candidate.weights[0] in survey.unnormalised
    if reached and decline.reason != Reason.NO_PRODUCT:
        return decline
    # Another axis's statistic can be an operand, so it is the last to blame.
    obstacles = sorted(
        reader.obstacles.items(), key=lambda x: x[1].reason == Reason.OTHER_REDUCTION
    )
    for value, obstacle in obstacles:
        flow = survey.flow(value)
        on_the_way = flow.products if reached else flow.weights.keys() & set(candidate.weights)
        if on_the_way and obstacle.reason != Reason.COMPUTED_ONCE:
            return obstacle
    return decline


class SiteBuilder:
    def __init__(
        self, context: Context, reader: Reader, root: Value, grid: Grid, candidate: Candidate
    ) -> None:
        self.context, self.reader, self.root, self.candidate = context, reader, root, candidate
        self.operands, self.space = reader.operands, reader.space
        self.order = root.memory_order()
        self.axes = [axis for dim in self.order for axis in grid.axes[dim]]
        self.launcher = Launcher(reader, self.axes, context.stats)
        self.launcher.same_bits = context.feeds_back(candidate)
        self.launcher.ignores_masked = flex.has_blocks(candidate.product.owner)

    def fusion(self, result: Expr) -> Fusion:
        reader, launcher, candidate = self.reader, self.launcher, self.candidate
        assert reader.key is not None
        set_aside_projections(reader, result)
        resolved = resolve(result, reader.key, self.operands.is_learnt)
        launcher.expect(resolved)
        choice = self.context.choose(self, result, resolved)
        consumed = consumed_by(reader, result)
        products = {v.op for v in consumed if v.op is not None and v.op.name in PRODUCTS}
        replaced = {candidate.product, *candidate.weights, *products}
        require_no_more_work(self.space.sizes, launcher.calls, replaced)
        delayed = self.operands.delayed_writes(result)
        results = (choice.value,) if choice.value else ()
        return Fusion(candidate, self.root, results, launcher, consumed, replaced, delayed, choice)

    def shaped(self, flat: Value, direct: bool) -> Value:
        """From a dimension for each axis. `direct` says that it is a kernel's own result."""
        return derive(self.operands.trace, self._shaped_like_root, flat, direct)

    def _shaped_like_root(self, flat: Tensor, direct: bool) -> Tensor:
        """With the root's shape and strides. Like it, this is no view where the user could tell."""
        root, saved = self.root, self.operands.saved
        is_cast = flat.dtype != root.dtype  # a copy that Inductor cannot drop
        if is_cast or not direct:
            copy = partial(flat.to, root.dtype) if is_cast else flat.clone
            flat = copy(memory_format=torch.contiguous_format)
        sizes = [root.sizes[dim] for dim in self.order]
        at_risk = saved is not None and not is_cast and saved.result_is_at_risk(root)
        if self.order == sorted(self.order) and not at_risk:
            return dispatch.untracked_view(flat, sizes)
        shaped = flat.view(sizes).permute([self.order.index(dim) for dim in sorted(self.order)])
        if at_risk:
            return torch.ops.attnfuse.snapshot(shaped)
        return shaped.clone() if root.storage.escapes or root.storage.writes else shaped
