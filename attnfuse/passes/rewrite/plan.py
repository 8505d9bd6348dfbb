"""Everything that will be rewritten in one traced graph, and why the rest will not."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

from attnfuse.passes.blocks.regions import (
    Region,
    may_be_large,
    regions,
    takes_few_rows,
)
from attnfuse.passes.blocks.stage import BlockSettings
from attnfuse.passes.capture.trace import AtenOp, Trace, Value, collecting
from attnfuse.passes.indexing.sizes import Sizes
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.candidates import Survey
from attnfuse.passes.recognise.saved import Exposure
from attnfuse.passes.recognise.sites import Context, Fusion, recognise
from attnfuse.passes.recognise.states.solves import SOLVE, recognise_solve
from attnfuse.passes.recognise.statistics import recognise_statistic
from attnfuse.passes.recognise.work import require_no_more_work
from attnfuse.passes.rewrite import large
from attnfuse.passes.rewrite.choice import Choose, chosen
from attnfuse.passes.rewrite.left_alone import Unfused, left_alone, other_reader
from attnfuse.passes.rewrite.liveness import Liveness, StandIn
from attnfuse.passes.rewrite.overlaps import protect
from attnfuse.passes.rewrite.writes import Write, is_cache_write, rewrite_writes

# Why a statistic was declined, where that says more than that it needs the scores.
_TELLING = (
    Reason.ONE_QUERY,
    Reason.MORE_WORK,
    Reason.NO_RULE,
    Reason.TIE,
    Reason.INPUT_OVERWRITTEN,
    Reason.INTERNAL_ERROR,
)


@dataclass
class Plan:
    trace: Trace
    fusions: list[Fusion] = field(default_factory=list)
    kept: list[Fusion] = field(default_factory=list)  # SDPA calls that stay as they are
    regions: list[Region] = field(default_factory=list)  # that run in blocks
    reasons: dict[AtenOp, Decline] = field(default_factory=dict)  # why weights got no kernel
    writes: list[Write] = field(default_factory=list)
    protected: dict[AtenOp, AtenOp | Value] = field(default_factory=dict)  # see overlaps.py
    left_alone: list[Unfused] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)  # internal ones

    @property
    def replacements(self) -> dict[AtenOp, StandIn]:
        found: dict[AtenOp, StandIn] = dict(self.protected)
        for region in self.regions:
            found |= region.replacements
        for write in self.writes:
            found |= dict.fromkeys(write.originals) | {write.originals[-1]: write.replacement}
        return found | {f.root.op: f.results for f in self.fusions if f.root.op is not None}

    @property
    def delays(self) -> dict[AtenOp, AtenOp]:
        """Each delayed write, in its original order, with the last site that it waits for."""
        found = {write: f.root.op for f in self.fusions for write in f.delayed if f.root.op}
        return {write: found[write] for write in sorted(found, key=lambda op: op.time)}


def make_plan(
    trace: Trace,
    choose: Choose,
    blocks: BlockSettings,
    rewrite_caches: bool,
    failed: Mapping[AtenOp, Exception] | None = None,
) -> Plan:
    """`failed` holds the products of sites that an earlier plan could not build or splice."""
    sizes, survey, plan = Sizes(trace.fake_mode), Survey(trace), Plan(trace)
    sizes.may_guard &= blocks.may_guard
    context = Context(Exposure(trace, sizes), survey, partial(chosen, choose))
    reasons = plan.reasons
    _find_sites(plan, context, reasons, failed or {})
    if statistics := _statistics_of_sites(plan, survey):
        context.observers = list(statistics)
        _find_statistics(plan, context, {}, statistics)  # to learn what they ask of the sites
        _find_sites(plan, context, reasons, failed or {})
        _find_statistics(plan, context, reasons, statistics)
    _find_solves(plan, context, failed or {})
    plan.fusions.sort(key=lambda fusion: fusion.root.op.time if fusion.root.op else 0)
    is_of_interest = not trace.has_tangents and any(
        may_be_large(sizes, op, blocks) for op in trace.ops
    )
    if is_of_interest and plan.fusions:
        _find_large(plan, context, blocks, failed or {}, only_slices=True)
    live = _drop_shared_scores(plan, reasons)
    if is_of_interest:
        plan.regions = [r for r in plan.regions if r.product not in live.ops]
        _find_large(plan, context, blocks, failed or {}, only_slices=False)
        live = Liveness(trace, plan.replacements)
    for op in (op for fusion in plan.fusions for op in fusion.candidate.weights if op in live.ops):
        reasons.setdefault(op, Decline(Reason.POSITIONS))
    if rewrite_caches and not trace.has_tangents:
        writes = [op for op in trace.ops if is_cache_write(op, bool(survey.candidates))]
        writes = [op for op in writes if op.owner not in trace.transforms]
        with collecting(plan.errors):
            plan.writes = rewrite_writes(trace, sizes, writes, plan.delays, live)
    taken = plan.replacements
    guarded = {op: protect(trace, op) for op in trace.ops if op in live.ops and op not in taken}
    plan.protected = {op: safe for op, safe in guarded.items() if safe is not None}
    served = {op for fusion in plan.kept for op in fusion.candidate.weights}
    plan.left_alone = [
        s for s in left_alone(trace, survey, live, reasons) if s.softmax not in served
    ]
    return plan


def _find_sites(
    plan: Plan, context: Context, reasons: dict[AtenOp, Decline], failed: Mapping[AtenOp, Exception]
) -> None:
    live, fused = Liveness(plan.trace, {}), set[AtenOp]()
    plan.fusions, plan.kept, plan.errors = [], [], []
    observed = {
        p for op, flow in context.survey.statistics.items() if op in live.ops for p in flow.products
    }
    for candidate in context.survey.candidates:
        # A site whose result is dropped may still have statistics.
        is_used = candidate.product in live.ops
        if (
            is_used or observed & context.survey.sources(candidate)
        ) and candidate.product not in fused:
            problems = [failed[candidate.product]] if candidate.product in failed else []
            if not problems:
                with collecting(problems):
                    fusion = recognise(context, candidate)
                    (plan.fusions if fusion.results else plan.kept if is_used else []).append(
                        fusion
                    )
                    fused.add(candidate.product)
            for problem in problems if is_used else ():
                decline = _as_reason(problem, plan)
                reasons |= {op: decline for op in candidate.weights if op not in reasons}


def _find_solves(plan: Plan, context: Context, failed: Mapping[AtenOp, Exception]) -> None:
    solves = (op for op in plan.trace.ops if op.name == SOLVE and not plan.trace.has_tangents)
    for op in solves:
        products = context.survey.flow(op.args[0]).products
        if products and (product := min(products, key=products.__getitem__)) not in failed:
            problems: list[Exception] = []
            with collecting(problems):
                plan.fusions.append(recognise_solve(context, op, product))
            for problem in problems:
                _as_reason(problem, plan)


def _statistics_of_sites(plan: Plan, survey: Survey) -> dict[AtenOp, AtenOp]:
    """Each reduction that keeps a site's scores alive, latest first, with the site's product."""
    live = Liveness(plan.trace, plan.replacements)
    sites = {
        value.op: fusion.candidate.product
        for fusion in plan.fusions
        for value in fusion.consumed
        if value in live.needed_by
    }
    pairs = ((op, p) for op, flow in reversed(survey.statistics.items()) for p in flow.products)
    return {
        op: sites[p] for op, p in pairs if p in sites and op in live.ops and op not in live.replaced
    }


def _find_statistics(
    plan: Plan,
    context: Context,
    reasons: dict[AtenOp, Decline],
    statistics: Mapping[AtenOp, AtenOp],
) -> None:
    sites = {fusion.candidate.product: [fusion] for fusion in plan.fusions}
    context.stats.launched = {k: v for f in plan.fusions for k, v in f.launcher.stats.items()}
    for op, product in statistics.items():
        if product in sites and op in Liveness(plan.trace, plan.replacements).ops:
            problems: list[Exception] = []
            group = sites[product]
            with collecting(problems):
                found = recognise_statistic(context, op, group[0].candidate)
                calls = [call for fusion in (*group, found) for call in fusion.calls]
                replaced = found.replaced.union(*(fusion.replaced for fusion in group))
                require_no_more_work(context.exposure.sizes, calls, replaced)
                group.append(found)
                plan.fusions.append(found)
            for decline in (_as_reason(problem, plan) for problem in problems):
                if decline.reason in _TELLING:
                    reasons |= dict.fromkeys(group[0].candidate.weights, decline)


def _find_large(
    plan: Plan,
    context: Context,
    settings: BlockSettings,
    failed: Mapping[AtenOp, Exception],
    only_slices: bool,
) -> None:
    """With `only_slices`, just the few rows of weights that would keep a fused site's alive."""
    trace, sizes = plan.trace, context.exposure.sizes
    live = Liveness(trace, plan.replacements)
    for region in regions(trace, sizes, context.survey, live.ops - live.replaced, settings):
        problems: list[Exception] = []
        fusions: list[Fusion] = []
        if not only_slices and region.product not in failed:
            with collecting(problems):
                fusions = large.on_kernels(context, region, settings, plan.replacements)
        plan.fusions += fusions
        is_wanted = takes_few_rows(region) if only_slices else not fusions
        if is_wanted and region.ends[0] not in failed:
            with collecting(problems):
                if large.in_blocks(context, region, settings, plan.replacements, only_slices):
                    plan.regions.append(region)
        for problem in problems:
            _as_reason(problem, plan)


def _as_reason(problem: Exception, plan: Plan) -> Decline:
    if isinstance(problem, Decline):
        return problem
    plan.errors.append(problem)
    return Decline(Reason.INTERNAL_ERROR, type(problem).__name__, problem)


def _drop_shared_scores(plan: Plan, reasons: dict[AtenOp, Decline]) -> Liveness:
    """A site whose scores something else needs would only compute them twice."""
    while True:
        live = Liveness(plan.trace, plan.replacements)
        wanted = [f for f in plan.fusions if f.root.op in live.ops]
        shared = {f: v for f in wanted for v in f.consumed if v in live.needed_by}
        # A site and its statistics stand or fall together.
        lost = {fusion.candidate for fusion in shared}
        plan.fusions = [fusion for fusion in wanted if fusion.candidate not in lost]
        if not shared:
            return live
        for fusion, value in shared.items():
            for op in fusion.candidate.weights:
                if op not in reasons or reasons[op].reason not in _TELLING:
                    reasons[op] = other_reader(
                        plan.trace, value, live, fusion.launcher.reader.obstacles
                    )
