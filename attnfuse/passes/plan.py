"""Everything that will be rewritten in one traced graph, and why the rest will not."""

from dataclasses import dataclass, field

from attnfuse.passes.candidates import Survey
from attnfuse.passes.liveness import Liveness
from attnfuse.passes.recognise import Fusion, Trivial, recognise
from attnfuse.passes.sizes import Sizes
from attnfuse.passes.trace import SOFTMAXES, Decline, Op, Trace, Value
from attnfuse.passes.writes import Write, is_cache_write, rewrite_writes


@dataclass(frozen=True)
class LeftAlone:
    softmax: Op
    decline: Decline
    is_attention: bool


@dataclass
class Plan:
    trace: Trace
    fusions: list[Fusion] = field(default_factory=list)
    writes: list[Write] = field(default_factory=list)
    left_alone: list[LeftAlone] = field(default_factory=list)

    @property
    def replacements(self) -> dict[Op, Op | Value | None]:
        found: dict[Op, Op | Value | None] = {}
        for write in self.writes:
            found |= dict.fromkeys(write.originals) | {write.originals[-1]: write.replacement}
        return found | {f.root.op: f.result for f in self.fusions if f.root.op is not None}

    @property
    def delays(self) -> dict[Op, Op]:
        """Each delayed write, in its original order, with the last site that it waits for."""
        found = {write: f.root.op for f in self.fusions for write in f.delayed if f.root.op}
        return {write: found[write] for write in sorted(found, key=lambda op: op.time)}


def make_plan(trace: Trace, rewrite_caches: bool) -> Plan:
    sizes, survey, plan = Sizes(trace.fake_mode.shape_env), Survey(trace), Plan(trace)
    live = Liveness(trace, {})
    reasons: dict[Op, Decline] = {}
    for candidate in survey.candidates:
        taken = any(fusion.candidate.product is candidate.product for fusion in plan.fusions)
        if candidate.product in live.ops and not taken:
            try:
                plan.fusions.append(recognise(trace, sizes, survey, candidate))
            except Decline as decline:
                reasons |= {op: decline for op in candidate.weights if op not in reasons}
    plan.fusions.sort(key=lambda fusion: fusion.root.op.time if fusion.root.op else 0)
    live = _drop_shared_scores(plan, reasons)
    if rewrite_caches:
        writes = [op for op in trace.ops if is_cache_write(op)]
        if (
            not survey.candidates
        ):  # a write that reads its own cache is one that Inductor gets wrong
            writes = [op for op in writes if op.written[0].storage.reads[0] is not op]
        plan.writes = rewrite_writes(trace, sizes, writes, plan.delays)
    plan.left_alone = [
        found
        for op in survey.softmaxes
        if op in live.ops and (found := _left_alone(op, survey, reasons))
    ]
    return plan


def _drop_shared_scores(plan: Plan, reasons: dict[Op, Decline]) -> Liveness:
    """A site whose scores something else needs would only compute them twice."""
    while True:
        live = Liveness(plan.trace, plan.replacements)
        wanted = [f for f in plan.fusions if f.root.op in live.ops]
        shared = {f: v for f in wanted for v in f.consumed if v in live.needed_by}
        plan.fusions = [fusion for fusion in wanted if fusion not in shared]
        if not shared:
            return live
        for fusion, value in shared.items():
            for op in fusion.candidate.weights:
                reasons.setdefault(op, _other_reader(value, live))


def _other_reader(value: Value, live: Liveness) -> Decline:
    what = "scores" if value.op is not None and value.op.name not in SOFTMAXES else "weights"
    reader = live.reader_of(value)
    if reader.owner is not None and reader.owner.op == "output":
        return Decline(
            f"its {what} leave the graph: they are returned, or live across a graph break",
            f"do not return the {what} (in transformers: output_attentions=False)",
        )
    return Decline(
        f"`{reader.describe()}` needs its {what} too", f"use the {what} only for this attention"
    )


def _left_alone(op: Op, survey: Survey, reasons: dict[Op, Decline]) -> LeftAlone | None:
    source = survey.softmaxes[op]
    if op.name not in SOFTMAXES:  # an exp is a softmax only if something normalises it
        result = (op.outputs or op.written)[0]
        if op not in reasons or not (
            source.statistics or any(r.name == "sum" for r in result.storage.reads)
        ):
            return None
    split = (
        "remove the graph break (TORCH_LOGS=graph_breaks shows it), or compile the whole attention"
    )
    is_matrix = len(op.args[0].sizes) > 2
    if op in reasons and not source.products and source.from_outside:
        return LeftAlone(op, Decline("its scores come from outside the graph", split), is_matrix)
    if op in reasons:
        return LeftAlone(
            op, reasons[op], bool(source.products) and not isinstance(reasons[op], Trivial)
        )
    if op in survey.returned and any(
        product.name in ("bmm", "baddbmm") for product in source.products
    ):
        return LeftAlone(
            op, Decline("its weights leave the graph before they meet any values", split), is_matrix
        )
    return LeftAlone(
        op, Decline("its result is not multiplied with values, so it is not attention"), False
    )
