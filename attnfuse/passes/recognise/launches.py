"""From the algebra's kernel work to ops in the trace."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from attnfuse.ir import limits
from attnfuse.ir.build import all_of, dot
from attnfuse.ir.expr import ONE, TRUE, ZERO, Expr, Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Layout, Site
from attnfuse.ir.reducer import reducer
from attnfuse.ir.reductions import MAXIMUM, MOST_PLACES, REDUCTIONS, SOFTMAX, SUM, Reduction
from attnfuse.ir.transforms.visibility import MARGIN, hidden_unless, visibility
from attnfuse.ir.traversal import find, rewrite, substitute, walk
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import Value
from attnfuse.passes.indexing.indices import Index
from attnfuse.passes.indexing.sizes import Size, tidy
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise import shared_stats
from attnfuse.passes.recognise.distances import tabulate_distances
from attnfuse.passes.recognise.listed import key_list
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.recognise.reader import Reader, needs_exact_bits
from attnfuse.passes.recognise.rules.patterns import is_made_by_a_pattern
from attnfuse.passes.recognise.shared_stats import LaunchedStats, SharedStats, Signature
from attnfuse.passes.recognise.states.calls import StateCall, call_for, is_by_feature
from attnfuse.passes.recognise.summaries import summary_for
from attnfuse.passes.recognise.weights import KernelWork

_PATTERNS = frozenset({Op.SEGMENT_SUM, Op.LISTED})


class Stop(Exception):
    """Start again, with these values left as operands."""


def reads_an_earlier_pass(x: Expr) -> bool:
    """Whether some kernel's scores meet a maximum or a sum that another kernel found for them."""
    works = (node.value.work for node in find(Op.OUTPUT, x))
    return any((work.score.ops | work.weight.ops) & {Op.SOFTMAX, Op.OUTPUT} for work in works)


def _reductions(work: KernelWork, names: set[str]) -> tuple[Reduction, ...]:
    """The fewest that give these outputs."""
    if work.sink is None and names <= {"top", *MAXIMUM.results}:
        return (MAXIMUM,)
    joining = (each for each in REDUCTIONS.values() if each.may_follow)
    return work.reduction, *(each for each in joining if not names.isdisjoint(each.results))


class Launcher:
    """`axes` are those that a result may have, outermost first."""

    def __init__(self, reader: Reader, axes: Sequence[Expr], shared: SharedStats) -> None:
        assert reader.key is not None
        self.reader, self.operands, self.space = reader, reader.operands, reader.space
        self.key, self.axes, self.shared = reader.key, list(axes), shared
        self.label = ZERO  # the key that each row picks
        self.is_statistic = False  # of another site's scores
        self.same_bits = False  # of the scores, in every pass
        self.ignores_masked = False
        self.calls: list[Call] = []
        self.passes: list[tuple[KernelWork, Site]] = []  # the same, for the report
        self.stats: dict[Signature, LaunchedStats] = {}  # of these calls
        self.sources: list[Launcher] = []  # of other sites, whose stats are read
        self.group: Size = 1
        self.repeats_scores = False
        self.states: list[StateCall] = []  # work that takes linear time, and has no site
        self.why_no_state: Decline | None = None
        self._loads: dict[Expr, Expr] = {}  # of the outputs
        self._wanted: dict[KernelWork, set[str]] = {}

    def expect(self, *results: Expr) -> None:
        """Note all the outputs that these need, so that each kernel is launched once."""
        self.same_bits |= any(map(reads_an_earlier_pass, results))
        for work, name in (node.value for node in find(Op.OUTPUT, *results)):
            self._wanted.setdefault(work, set()).add(name)

    def loaded(self, x: Expr) -> Expr:
        """`x`, with loads in the place of kernels' outputs, and its softmaxes spelled out."""
        self.expect(x)
        for node in sorted(find(Op.OUTPUT, x), key=lambda node: node.value.name != "out"):
            if node not in self._loads:
                work = node.value.work
                self._loads |= {work.output(n): load for n, load in self._outputs(work).items()}
        found = substitute(x, self._loads)
        return rewrite(found, lambda node: self._softmax(node) if node.op == Op.SOFTMAX else None)

    def _outputs(self, work: KernelWork) -> dict[str, Expr]:
        names = self._wanted[work]
        names -= {"out"} if work.output() in self._loads else set()
        if loads := self.by_a_state(work):
            return loads
        if names.isdisjoint(("out", "picked")):
            if self.is_statistic:
                self.shared.ask(work, self.reader, names, self.same_bits)
            others = self.shared.launched if self.is_statistic else {}
            found, loads = shared_stats.find_stats(work, self.reader, self.stats | others) or (
                None,
                {},
            )
            if found and names <= loads.keys() and found.call.program.same_bits >= self.same_bits:
                self.sources += [] if found.launcher is self else [found.launcher]
                return loads
        site = self.site(work, None, torch.float32, names)
        out, stats = self.launch(work, site, self.call(work, site))
        loads = {"out": self._element(out, site.out.index)} if "out" in names else {}
        for n, name in enumerate(site.reducer.stats):
            if site.stats is not None:
                loads[name] = self._element(stats, site.stats.index, Index(offset=n))
        return loads

    def by_a_state(self, work: KernelWork) -> dict[str, Expr]:
        """The wanted outputs of a plain sum, if its keys fold into a state."""
        if work.reduction is not SUM or work.key is not self.key or self.same_bits:
            return {}
        names = [
            name for name in sorted(self._wanted[work]) if work.output(name) not in self._loads
        ]
        values = [work.value if name == "out" else ONE for name in names]
        try:
            calls = [call_for(self.reader, self.position, self.axes, work.score, x) for x in values]
        except Decline as decline:
            self.why_no_state = decline
            return {}
        loads = dict(zip(names, map(self.of_a_state, calls)))
        self._loads |= {work.output(name): load for name, load in loads.items()}
        return loads

    def of_a_state(self, call: StateCall) -> Expr:
        self.states.append(call)
        return self._element(call.result, call.axes)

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
        total, top = (self.loaded(work.output(name)) for name in ("total", "top"))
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
        self, work: KernelWork, axes: list[Expr] | None, dtype: torch.dtype, names: set[str]
    ) -> Site:
        """One that gives the named outputs. Without `axes`, it has those that the work spans."""
        asked, same_bits = self.shared.asked_of(work, self.reader)
        names, result, learns = names | asked, "out" in names, self.reader.needs_grad
        reductions, stats = _reductions(work, names), learns or names != {"out"}
        label = self.label if "picked" in names else ZERO
        # Backward finds equal maxima by their scores.
        same_bits |= self.same_bits or (learns and "maximum" in names)
        work = work if result else replace(work, value=ONE, weight=ONE, keeps_nan=TRUE)
        if is_by_feature(work.score, self.key):
            raise Decline(Reason.BY_FEATURE)
        score, weight = (self.loaded(x) for x in (work.score, work.weight))
        is_plain = reductions == (SOFTMAX,) and work.key is self.key and work.keeps_nan is TRUE
        listed = key_list(self.space, score, self.key) if is_plain and not same_bits else None
        if listed is None or find(Op.SEGMENT_SUM, score, weight) or find(Op.LISTED, weight):
            self._read_again_without_patterns(score, weight, work.keeps_nan)
        if listed is None:
            score, weight = map(self._robust, (score, weight))
        else:
            score, weight = (self._exact(x) for x in (listed.score(score), listed.other(weight)))
        if work.key is not self.key:  # along the queries, which take the keys' place
            sides = {p: p.args for p in find(Op.DOT, score)}
            score = substitute(score, {p: dot(f, k, q) for p, (f, q, k) in sides.items()})
        products = find(Op.DOT, score)
        transforms = self.operands.trace.transforms.get(self.operands.at.owner, ())
        if len(products) > 1 and set(transforms) - {"vmap"}:  # each has three in its tangent
            raise Decline(Reason.FORWARD_MODE)
        if reducer(reductions).reads_keys:
            self._limit_keys(work.key)
        if listed is not None:
            work = replace(work, key=listed.axis, value=listed.other(work.value))
        elif work.key is self.key:
            self._require_shared_keys(products, work.value)
        weighing = score.axes | weight.axes | work.keeps_nan.axes | label.axes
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
                reductions=reductions,
                label=label,
                same_bits=same_bits,
                unrounded=learns and work.reduction is SOFTMAX and dtype != torch.float32,
                ignores_masked=self.ignores_masked,
                unsummarized=listed is not None and listed.has_other_keys,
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

    def _read_again_without_patterns(self, *roots: Expr) -> None:
        """See `rules/patterns.py`."""
        if any(root.ops & _PATTERNS for root in roots):
            made = (
                value
                for x, values in self.reader.origins.items()
                if x.ops & _PATTERNS
                for value in values
            )
            raise Stop(*filter(is_made_by_a_pattern, made))

    def _robust(self, x: Expr) -> Expr:
        return self._exact(tabulate_distances(self.reader, x))

    def _exact(self, x: Expr) -> Expr:
        inexact = [node for node in walk(x) if Op.DOT not in node.ops and needs_exact_bits(node)]
        if inexact:  # PyTorch must compute it, to get eager's very bits
            sources = [v for node in inexact for v in self.reader.origins.get(node, [])]
            if not set(sources) - self.reader.stops:
                raise Decline(Reason.LAST_BIT)
            raise Stop(*sources)
        return x

    def _limit_head_size(self, feature: Expr) -> None:
        most = limits.LIMITS["head size"]
        if self.space.sizes.is_negative(most - self.space.extents[feature]):
            raise Decline(Reason.HEAD_SIZE, most)

    def _limit_keys(self, key: Expr) -> None:
        """A float32 holds the index of only so many. With no guard, a launch checks that."""
        sizes, spare = self.space.sizes, MOST_PLACES - self.space.extents[key]
        if sizes.may_guard and sizes.example(spare) is not None and sizes.is_negative(spare):
            raise Decline(Reason.BEYOND_KERNELS, f"it has more than {MOST_PLACES} keys")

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
