"""From the algebra's kernel work to ops in the trace."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnfuse.ir import limits
from attnfuse.ir.build import all_of, dot
from attnfuse.ir.expr import ONE, Expr, Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Layout, Site
from attnfuse.ir.transforms.visibility import MARGIN, hidden_unless, visibility
from attnfuse.ir.traversal import find, rewrite, substitute, walk
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import Value
from attnfuse.passes.indexing.indices import Index
from attnfuse.passes.indexing.sizes import Size, tidy
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise import shared_stats
from attnfuse.passes.recognise.distances import tabulate_distances
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.recognise.reader import Reader, needs_exact_bits
from attnfuse.passes.recognise.summaries import summary_for
from attnfuse.passes.recognise.weights import KernelWork

_STATS = (Op.ROW_MAX, Op.ROW_SUM)


class Stop(Exception):
    """Start again, with these values left as operands."""


def reads_an_earlier_pass(x: Expr) -> bool:
    """Whether some kernel's scores meet a maximum or a sum that another kernel found for them."""
    works = (node.value for node in walk(x) if isinstance(node.value, KernelWork))
    return any((w.score.ops | w.weight.ops) & {Op.SOFTMAX, Op.RESULT, *_STATS} for w in works)


class Launcher:
    """`axes` are those that a result may have, outermost first."""

    def __init__(
        self, reader: Reader, axes: Sequence[Expr], known: shared_stats.Known, keeps_stats: bool
    ) -> None:
        assert reader.key is not None
        self.reader, self.operands, self.space = reader, reader.operands, reader.space
        self.key, self.axes, self.known = reader.key, list(axes), known
        self.with_stats = keeps_stats or reader.needs_grad
        self.same_bits = False  # of the scores, in every pass
        self.ignores_masked = False
        self.calls: list[Call] = []
        self.passes: list[tuple[KernelWork, Site]] = []  # the same, for the report
        self.stats: shared_stats.Known = {}  # of these calls
        self.lenders: list[Launcher] = []  # of other sites, whose stats are read
        self.group: Size = 1
        self.repeats_scores = False
        self._parts: dict[Expr, Expr] = {}

    def loaded(self, x: Expr) -> Expr:
        """`x`, with loads in the place of kernels' parts, and its softmaxes spelled out."""
        self.same_bits |= reads_an_earlier_pass(x)
        parts = [node for node in walk(x) if isinstance(node.value, KernelWork)]
        wanted = {node.value for node in parts if node.op in _STATS}
        for node in sorted(parts, key=lambda node: node.op in _STATS):
            if node not in self._parts:
                self._compute(node, node.value in wanted)
        found = substitute(x, self._parts)
        return rewrite(found, lambda node: self._softmax(node) if node.op == Op.SOFTMAX else None)

    def _compute(self, node: Expr, wants_stats: bool) -> None:
        work: KernelWork = node.value
        halves = [work.part(op) for op in _STATS]
        if node.op != Op.RESULT:
            found = shared_stats.find_stats(work, self.reader, self.stats | self.known)
            if found is not None and found[0].same_bits >= self.same_bits:
                self.lenders += [] if found[0] is self else [found[0]]
                self._parts.update(zip(halves, found[1:]))
                return
        site = self.site(work, None, torch.float32, wants_stats, node.op == Op.RESULT)
        out, stats = self.launch(work, site, self.call(work, site))
        if node.op == Op.RESULT:
            self._parts[node] = self._element(out, site.out.index)
        for half, part in enumerate(halves if site.stats is not None else ()):
            self._parts[part] = self._element(stats, site.stats.index, Index(offset=half))  # type: ignore[union-attr]

    def _element(self, value: Value, axes: Sequence[Expr], *before: Index) -> Expr:
        return self.operands.load(value, (*before, *map(self.space.along, axes)), None)

    def _computed_once(self, x: Expr) -> Expr:
        axes = [axis for axis in self.axes if axis in x.axes]
        return self._element(self.operands.tabulate(x, axes), axes)

    def _softmax(self, node: Expr) -> Expr:
        """From the stats of an earlier pass."""
        score, sink = (*node.args, None)[:2]
        assert score is not None
        if Op.DOT not in score.ops:
            raise Decline(Reason.NO_PRODUCT)
        work = KernelWork(self.key, score, sink=sink)
        top, total = (self.loaded(work.part(op)) for op in _STATS)
        is_empty = apply(Op.EQ, total, 0.0)
        top = apply(Op.DETACH, top)
        exponent = score - self._computed_once(where(is_empty, 0.0, top))
        exponent -= apply(Op.DETACH, apply(Op.MAX, exponent, 0.0))  # this pass may round otherwise
        weight = apply(Op.EXP, exponent) * self._computed_once(1.0 / where(is_empty, 1.0, total))
        is_sound = (total > 0) | (is_empty & bool(node.value))
        weight += self._computed_once(where(is_sound, 0.0, math.nan))
        # Hidden keys weigh nothing, unless some row is NaN or has nothing higher to see.
        conditions, ceiling = hidden_unless(score, self.key)
        if not conditions:
            return weight
        is_usual = is_sound if ceiling == -math.inf else (total > 0) & (top > ceiling + MARGIN)
        unusual = self.operands.tabulate(~is_usual, [a for a in self.axes if a in is_usual.axes])
        is_lifted = self._element(self.operands.shared(Tensor.any, unusual), ())
        return where(all_of(condition | is_lifted for condition in conditions), weight, 0.0)

    def call(self, work: KernelWork, site: Site) -> Call:
        self.calls.append(self.operands.call(site, self._names(site)))
        self.passes.append((work, site))
        return self.calls[-1]

    def launch(self, work: KernelWork, site: Site, call: Call) -> tuple[Value, Value]:
        """The result, with one dimension for each axis, and the stats."""
        summary = summary_for(call, self.operands)
        ints = [self.space.sizes.symint(size) for size in call.ints]
        ops = torch.ops.attnfuse
        op = ops.attention if site.stats is None else ops.attention_with_stats
        found = derive(self.operands.trace, op, call.text, list(call.values), ints, summary)
        if site.stats is None:
            return found, None  # type: ignore[return-value]
        self.stats |= shared_stats.entries(
            work, self.reader, self, call, found[1], site.stats.index
        )
        return found

    def site(
        self,
        work: KernelWork,
        axes: list[Expr] | None,
        dtype: torch.dtype,
        stats: bool,
        result: bool = True,
    ) -> Site:
        """Without `axes`, the result has those that the work depends on."""
        work = work if result else replace(work, value=ONE)  # the kernel then skips that product
        score, weight = (self._robust(self.loaded(x)) for x in (work.score, work.weight))
        if work.key is not self.key:  # along the queries, which take the keys' place
            sides = {p: p.args for p in find(Op.DOT, score)}
            score = substitute(score, {p: dot(f, k, q) for p, (f, q, k) in sides.items()})
        stats |= self.with_stats
        products = find(Op.DOT, score)
        if work.key is self.key:
            self._require_shared_keys(products, work.value)
        weighing = score.axes | weight.axes | work.keeps_nan.axes
        weighing |= work.sink.axes if work.sink is not None else set()
        if axes is None:
            used = (weighing | work.value.axes) - {work.key}
            axes = [axis for axis in (*self.axes, self.key) if axis in used]
        features = [axis for axis in axes if axis in work.value.axes - weighing]
        feature = features[-1] if features else self.space.axis("e", int(result))
        self.repeats_scores |= len(features) > 1
        keyed = work.value.axes.union(*(product.args[2].axes for product in products))
        outer = [axis for axis in axes if axis is not feature]
        for axis in (feature, *(product.args[0] for product in products)):
            self._limit_head_size(axis)
        dims = list(dict.fromkeys([*axes, feature]))

        def site(rows: list[Expr]) -> Site:
            return Site(
                operands=(),
                batch=tuple(axis for axis in outer if axis in keyed),
                rows=tuple(rows),
                key=work.key,
                feature=feature,
                score=score,
                value=work.value,
                dtype=dtype,
                out=Layout(tuple(axis.size for axis in dims), tuple(dims)),
                stats=Layout(tuple(axis.size for axis in outer), tuple(outer)) if stats else None,
                weight=weight,
                sink=work.sink,
                empty_is_zero=work.empty_is_zero,
                keeps_nan=work.keeps_nan,
                softmax=work.softmax,
                same_bits=self.same_bits,
                unrounded=self.reader.needs_grad and work.softmax and dtype != torch.float32,
                ignores_masked=self.ignores_masked,
            )

        # Rows that see the same keys go next to each other, so that they share their tiles.
        rows = [axis for axis in outer if axis not in keyed]
        if work.value.axes:
            self.group = tidy(
                math.prod(self.space.extents[a] for a in rows if a is not self.position)
            )
        seen = visibility(site(rows))
        masking = seen.first.axes | seen.stop.axes | set(seen.summary.rows if seen.summary else ())
        return site(sorted(rows, key=lambda axis: axis not in masking))

    @property
    def position(self) -> Expr | None:
        """The axis of the queries. Other rows are heads that share their keys."""
        return next(
            (axis for axis in reversed(self.space.extents) if axis in self.reader.rows), None
        )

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
            raise Stop(*sources)
        return x

    def _limit_head_size(self, feature: Expr) -> None:
        size, most = self.space.extents[feature], limits.LIMITS["head size"]
        if self.space.sizes.is_negative(most - size):
            raise Decline(Reason.HEAD_SIZE, most)

    def _names(self, site: Site) -> dict[Operand | str, str]:
        names: dict[Operand | str, str] = {site.feature.value: "e", site.key.value: "j"}
        parts = [(stem, p.args[side]) for stem, side in (("q", 1), ("k", 2)) for p in site.products]
        for stem, x in (*parts, ("v", site.value)):
            for node in find(Op.LOAD, x):
                if node.kind == "float" and node.axes & self.reader.features:
                    names.setdefault(node.value, stem)
        features = [product.args[0] for product in site.products]
        for stem, group in (("b", site.batch), ("i", site.rows), ("d", features)):
            names |= {axis.value: f"{stem}{n}" for n, axis in enumerate(group)}
        return names
