"""From a candidate product to the ops that replace it.

    scores = q @ repeat_kv(k).mT * scale + mask
    out = scores.softmax(-1) @ repeat_kv(v)
        ->  out = attnfuse.attention(site, [q, k, v, mask])

The result is read at a symbolic point, which composes every view and pointwise operator between
it and its operands. Which axes are batch, row and feature then follows from what depends on them.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch, dynamo
from attnfuse.ir import limits
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import FLOAT_DTYPES, Layout, Site
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.ir.traversal import find, substitute, walk
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import PRODUCTS, AtenOp, Value
from attnfuse.passes.indexing.indices import Grid, Index, Space, Split
from attnfuse.passes.indexing.sizes import Size, tidy
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise import rules, sdpa
from attnfuse.passes.recognise.candidates import Candidate, Survey
from attnfuse.passes.recognise.distances import tabulate_distances
from attnfuse.passes.recognise.operands import Call, Operands
from attnfuse.passes.recognise.reader import Reader, Role, needs_exact_bits
from attnfuse.passes.recognise.rows import Reduction, bare
from attnfuse.passes.recognise.saved import Exposure, Saved
from attnfuse.passes.recognise.summaries import summary_for
from attnfuse.passes.recognise.weights import KernelWork, resolve
from attnfuse.passes.recognise.work import require_no_more_work

_MOST_ATTEMPTS = 32


@dataclass(eq=False)
class Fusion:
    candidate: Candidate
    root: Value  # the value that is replaced
    result: Value | None  # None where the user's own SDPA call stays
    calls: list[Call]
    consumed: list[Value]  # scores and weights, which must die for the fusion to save anything
    delayed: list[AtenOp]  # writes that now run after it
    group: Size  # how many query heads share their keys
    obstacles: dict[Value, Decline]  # where reading stopped, and why
    repeats_scores: bool  # a view has cut its features, and each piece computes the scores anew
    is_ours: bool  # False if PyTorch's kernel runs it
    why: str  # that kernel does


# (device, dtype, "prefill", "decode" or "training") -> whether our kernel is preferred, and why
Choose = Callable[[torch.device, torch.dtype, Any], tuple[bool, str]]


class _Stop(Exception):
    """Start again, with these values left as operands."""


def recognise(exposure: Exposure, survey: Survey, candidate: Candidate, choose: Choose) -> Fusion:
    shapes = map(exposure.sizes.shape, rules.reductions.matrices(candidate.product))
    if any(0 in shape for shape in shapes):
        raise Decline(Reason.EMPTY)
    if exposure.trace.has_tangents:
        raise Decline(Reason.FORWARD_MODE)
    wasteful: list[Fusion] = []
    declines: list[Decline] = []
    for root in survey.roots(candidate.product):
        try:
            fusion = _recognise_at(exposure, survey, candidate, root, choose)
        except Decline as decline:
            declines.append(decline)
            continue
        if not fusion.repeats_scores:
            return fusion
        wasteful.append(fusion)
    if wasteful:
        return wasteful[0]
    # Short of the division that normalises them, no weights are normalised.
    raise next((d for d in reversed(declines) if d.reason != Reason.NOT_NORMALISED), declines[-1])


def _recognise_at(
    exposure: Exposure, survey: Survey, candidate: Candidate, root: Value, choose: Choose
) -> Fusion:
    assert root.op is not None
    trace, sizes = exposure.trace, exposure.sizes
    grid, stops = Grid(sizes.shape(root)), set[Value]()
    needs_grad = root.op.grad_enabled and root.storage.requires_grad
    saved = Saved(exposure, root.op) if needs_grad else None
    for _ in range(_MOST_ATTEMPTS):
        space = Space(sizes)
        point = grid.lay_out(space)
        reader = Reader(Operands(trace, space, root.op, root.device, saved), stops)
        reader.product, reader.weights_side = candidate.product, candidate.side
        reader.key = space.axis(
            "j", sizes.shape(rules.reductions.matrices(candidate.product)[0])[-1]
        )
        try:
            result = reader.computed(root, point, Role.SCORE)
            return _SiteBuilder(reader, root, grid).fusion(candidate, result, choose)
        except Split as request:
            grid.split(request)
        except _Stop as request:
            stops.update(request.args)
        except Decline as decline:
            raise _explained(decline, reader, survey, candidate) from None
    raise Decline(Reason.TANGLED)


def _explained(decline: Decline, reader: Reader, survey: Survey, candidate: Candidate) -> Decline:
    """Where reading stopped short of the softmax or the scores, that is the real reason."""
    softmaxes = [op.outputs[0] for op in candidate.weights if op.outputs]
    reached = any(value in values for values in reader.origins.values() for value in softmaxes)
    if reached and decline.reason not in (Reason.NO_PRODUCT, Reason.NOT_NORMALISED):
        return decline
    for value, obstacle in reader.obstacles.items():
        flow = survey.flow(value)
        on_the_way = flow.products if reached else flow.weights.keys() & set(candidate.weights)
        if on_the_way and obstacle.reason != Reason.COMPUTED_ONCE:
            return obstacle
    return decline


class _SiteBuilder:
    def __init__(self, reader: Reader, root: Value, grid: Grid) -> None:
        assert reader.key is not None
        self.reader, self.root, self.key = reader, root, reader.key
        self.operands, self.space = reader.operands, reader.space
        self.order = root.memory_order()
        self.axes = [axis for dim in self.order for axis in grid.axes[dim]]
        self.calls: list[Call] = []
        self.group: Size = 1
        self.repeats_scores = False
        self.is_ours, self.why = True, "PyTorch's kernel cannot express it as it stands"

    def fusion(self, candidate: Candidate, result: Expr, choose: Choose) -> Fusion:
        if not any(node.value == Reduction.ATTEND for node in find(Op.REDUCE, result)):
            raise Decline(Reason.UNREADABLE_PRODUCT)
        self._set_aside_projections(result)
        resolved, attentions = resolve(result, self.key, self.operands.is_learnt)
        if bare(resolved).op == Op.RESULT and self.root.dtype in FLOAT_DTYPES:
            value = self._direct(attentions[0], candidate, choose)
        else:
            flat = self.operands.tabulate(self._with_kernels(resolved, attentions), self.axes)
            value = derive(self.operands.trace, self._shaped_like_root, flat, False)
        origins = self.reader.origins
        quadratic = [
            n for n in walk(result) if n.op in (Op.DOT, Op.SOFTMAX, Op.EXP) and Op.DOT in n.ops
        ]
        consumed = [value for node in quadratic for value in origins.get(node, [])]
        products = {v.op for v in consumed if v.op is not None and v.op.name in PRODUCTS}
        replaced = {candidate.product, *candidate.weights, *products}
        require_no_more_work(self.space.sizes, self.calls, replaced)
        delayed = self.operands.delayed_writes(result)
        return Fusion(
            candidate,
            self.root,
            value,
            self.calls,
            consumed,
            delayed,
            self.group,
            self.reader.obstacles,
            self.repeats_scores,
            self.is_ours,
            self.why,
        )

    def _direct(self, attention: KernelWork, candidate: Candidate, choose: Choose) -> Value | None:
        """The result, from whichever kernel is chosen."""
        trace, node = self.operands.trace, candidate.product.owner
        site = self._site(attention, self.axes, self.root.dtype, self.reader.needs_grad)
        call = self._call(site)
        rows = math.prod(self.space.extents[axis] for axis in site.rows)
        work = "decode" if tidy(rows - self.group) == 0 else "prefill"
        is_ours, why = choose(
            self.root.device, site.dtype, "training" if self.reader.needs_grad else work
        )
        if is_ours:
            self.why = why
        elif node is not None and len(site.products) == 1:
            is_fused = sdpa.is_already_fused(site, self.operands, node)
            repeats_heads = self.group != 1 and not node.kwargs.get("enable_gqa")
            may_rewrite = (repeats_heads or not is_fused) and not self._crosses_autocast(node)
            flat = sdpa.as_sdpa(site, self.operands, self.axes) if may_rewrite else None
            if is_fused or flat is not None:
                self.is_ours, self.why = False, why
                return flat and derive(trace, self._shaped_like_root, flat, False)
        return derive(trace, self._shaped_like_root, self._launch(site, call)[0], True)

    def _crosses_autocast(self, node: fx.Node) -> bool:
        """SDPA would run where the root does, and autocast might change its dtype there."""
        assert self.root.op is not None
        while node is not self.root.op.owner and node.target not in dynamo.AUTOCAST_SWITCHES:
            node = node.next
        return node is not self.root.op.owner

    def _set_aside_projections(self, result: Expr) -> None:
        """A bias that a linear layer makes for each key, or each pair, is not a score product."""
        products = find(Op.DOT, result)
        spans = {product: product.args[1].axes & self.reader.rows for product in products}
        widths = {product: len(product.args[1].axes) for product in products}
        best = max(products, key=lambda p: (len(spans[p]), widths[p]), default=None)
        minor = [p for p in products if best is not None and spans[p] < spans[best]]
        if minor:
            raise _Stop(*(value for product in minor for value in self.reader.origins[product]))

    def _with_kernels(self, resolved: Expr, attentions: list[KernelWork]) -> Expr:
        loads: dict[Expr, Expr] = {}
        nodes = set(walk(resolved))
        for attention in attentions:
            used = attention.score.axes | attention.value.axes | attention.weight.axes
            used |= attention.keeps_nan.axes | (
                attention.sink.axes if attention.sink is not None else set()
            )
            axes = [axis for axis in self.axes if axis in used]
            statistics = [attention.part(Op.ROW_MAX), attention.part(Op.ROW_SUM)]
            with_stats = bool(nodes & set(statistics)) or self.reader.needs_grad
            site = self._site(attention, axes, torch.float32, with_stats)
            (out, stats), feature = self._launch(site, self._call(site)), site.feature
            point = [self.space.along(axis) for axis in dict.fromkeys([*axes, feature])]
            loads[attention.part(Op.RESULT)] = self.operands.load(out, tuple(point), None)
            rows = [self.space.along(axis) for axis in axes if axis is not feature]
            for half, node in enumerate(statistics if stats is not None else []):
                loads[node] = self.operands.load(stats, (Index(offset=half), *rows), None)
        return substitute(resolved, loads)

    def _call(self, site: Site) -> Call:
        self.calls.append(self.operands.call(site, self._names(site)))
        return self.calls[-1]

    def _launch(self, site: Site, call: Call) -> tuple[Value, Value]:
        """The result, with one dimension for each axis, and the stats."""
        summary = summary_for(call, self.operands)
        ints = [self.space.sizes.symint(size) for size in call.ints]
        ops = torch.ops.attnfuse
        op = ops.attention if site.stats is None else ops.attention_with_stats
        found = derive(self.operands.trace, op, call.text, list(call.values), ints, summary)
        return found if site.stats is not None else (found, None)  # type: ignore[return-value]

    def _site(
        self, attention: KernelWork, axes: list[Expr], dtype: torch.dtype, stats: bool
    ) -> Site:
        score, weight = (self._robust(x) for x in (attention.score, attention.weight))
        products = find(Op.DOT, score)
        self._require_shared_keys(products, attention.value)
        weighing = score.axes | weight.axes | attention.keeps_nan.axes
        weighing |= attention.sink.axes if attention.sink is not None else set()
        features = [axis for axis in axes if axis in attention.value.axes - weighing]
        feature = features[-1] if features else self.space.axis("e", 1)
        self.repeats_scores |= len(features) > 1
        keyed = attention.value.axes.union(*(product.args[2].axes for product in products))
        outer = [axis for axis in axes if axis is not feature]
        for axis in (feature, *(product.args[0] for product in products)):
            self._limit_head_size(axis)
        dims = list(dict.fromkeys([*axes, feature]))

        def site(rows: list[Expr]) -> Site:
            return Site(
                operands=(),
                batch=tuple(axis for axis in outer if axis in keyed),
                rows=tuple(rows),
                key=self.key,
                feature=feature,
                score=score,
                value=attention.value,
                dtype=dtype,
                out=Layout(tuple(axis.size for axis in dims), tuple(dims)),
                stats=Layout(tuple(axis.size for axis in outer), tuple(outer)) if stats else None,
                weight=weight,
                sink=attention.sink,
                empty_is_zero=attention.empty_is_zero,
                keeps_nan=attention.keeps_nan,
            )

        # Rows that see the same keys go next to each other, so that they share their tiles.
        rows = [axis for axis in outer if axis not in keyed]
        positions = [axis for axis in self.space.extents if axis in self.reader.rows][-1:]
        self.group = tidy(math.prod(self.space.extents[a] for a in rows if a not in positions))
        seen = visibility(site(rows))
        masking = seen.first.axes | seen.stop.axes | set(seen.summary.rows if seen.summary else ())
        return site(sorted(rows, key=lambda axis: axis not in masking))

    def _require_shared_keys(self, products: list[Expr], value: Expr) -> None:
        """In talking heads, the last product takes the scores for keys, and they stay quadratic."""
        own = self.reader.rows - value.axes
        keys = [product.args[2] for product in products]
        if all(key.axes & own and len(find(Op.LOAD, key)) == 1 for key in keys):
            raise Decline(Reason.TALKING_HEADS)

    def _robust(self, x: Expr) -> Expr:
        x = tabulate_distances(self.reader, x)
        inexact = [node for node in walk(x) if Op.DOT not in node.ops and needs_exact_bits(node)]
        if inexact:  # PyTorch must compute it, to get eager's very bits
            sources = [v for node in inexact for v in self.reader.origins.get(node, [])]
            if not set(sources) - self.reader.stops:
                raise Decline(Reason.LAST_BIT)
            raise _Stop(*sources)
        return x

    def _limit_head_size(self, feature: Expr) -> None:
        size, most = self.space.extents[feature], limits.LIMITS["head size"]
        if self.space.sizes.is_negative(most - size):
            raise Decline(Reason.HEAD_SIZE, most)

    def _names(self, site: Site) -> dict[Operand | str, str]:
        names: dict[Operand | str, str] = {site.feature.value: "e"}
        parts = [(stem, p.args[side]) for stem, side in (("q", 1), ("k", 2)) for p in site.products]
        for stem, x in (*parts, ("v", site.value)):
            for node in find(Op.LOAD, x):
                if node.kind == "float" and node.axes & self.reader.features:
                    names.setdefault(node.value, stem)
        features = [product.args[0] for product in site.products]
        for stem, group in (("b", site.batch), ("i", site.rows), ("d", features)):
            names |= {axis.value: f"{stem}{n}" for n, axis in enumerate(group)}
        return names

    def _shaped_like_root(self, flat: Tensor, direct: bool) -> Tensor:
        """With the root's shape and strides. Like it, this is no view where the user could tell."""
        root, saved = self.root, self.operands.saved
        if not direct:
            flat = flat.to(root.dtype).clone(memory_format=torch.contiguous_format)
        sizes = [root.sizes[dim] for dim in self.order]
        at_risk = saved is not None and saved.result_is_at_risk(root)
        if self.order == sorted(self.order) and not at_risk:
            return dispatch.untracked_view(flat, sizes)
        shaped = flat.view(sizes).permute([self.order.index(dim) for dim in sorted(self.order)])
        if at_risk:
            return torch.ops.attnfuse.snapshot(shaped)
        return shaped.clone() if root.storage.escapes or root.storage.writes else shaped
