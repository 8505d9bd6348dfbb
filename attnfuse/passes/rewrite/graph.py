"""The whole pass: capture, plan and splice. A graph is changed only once all three have worked."""

import re
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import fx

from attnfuse.compat import dispatch
from attnfuse.compat.dynamo import written_inputs
from attnfuse.ir.work import Work
from attnfuse.passes.blocks.stage import BlockSettings
from attnfuse.passes.capture import flex
from attnfuse.passes.capture.interpreter import capture
from attnfuse.passes.capture.trace import AtenOp, Storage, Trace, Value, collecting
from attnfuse.passes.indexing.sizes import Sizes
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.rewrite.liveness import Liveness
from attnfuse.passes.rewrite.plan import Plan, make_plan
from attnfuse.passes.rewrite.splice import Splicer

# A graph that calls nothing of the kind, and writes to no input, is not worth tracing.
_OF_INTEREST = re.compile(
    r"softm|exp(?!and)|attention|encoder_layer|matmul|mm$|einsum|cdist|linear|cross_entropy"
    r"|setitem|copy|put|scatter|[a-z]_$|^i(add|sub|mul)"
)


@dataclass
class Rewrite:
    """What happened to one graph: the top one, or the body of a checkpoint."""

    plan: Plan
    before: fx.Graph
    after: fx.Graph
    live: Liveness | None = None  # None if the graph is unchanged
    emitted_for: dict[AtenOp, list[fx.Node]] = field(default_factory=dict)
    made_for: dict[fx.Node, list[fx.Node]] = field(default_factory=dict)
    node_of: dict[Value, fx.Node] = field(default_factory=dict)


@dataclass
class Outcome:
    rewrites: list[Rewrite] = field(default_factory=list)
    errors: list[Exception] = field(default_factory=list)  # internal ones
    inputs: dict[int, Storage] = field(default_factory=dict)  # the plain tensors, by position

    @property
    def has_writes(self) -> bool:
        return any(rewrite.plan.writes for rewrite in self.rewrites)

    @property
    def failure(self) -> str | None:
        if not self.errors:
            return None
        cause = f"{type(self.errors[0]).__name__}: {self.errors[0]}"
        return f"an internal error left some code as it was ({cause}); strict mode shows where"


class Kernels(Protocol):
    """What the pass asks of the run time, which it does not import."""

    @property
    def blocks(self) -> BlockSettings: ...

    def choose(self, device: torch.device, dtype: torch.dtype, work: Work) -> tuple[bool, str]: ...

    def obstacle(self, call: Call, sizes: Sizes) -> str | None:
        """Why our kernel cannot run the call."""


def rewrite(module: fx.GraphModule, kernels: Kernels) -> Outcome:
    outcome, trace = Outcome(), None
    with collecting(outcome.errors):
        trace = capture(module) if _is_of_interest(module) else None
    if trace is None:
        return outcome
    given = enumerate(trace.results[node] for node in module.graph.find_nodes(op="placeholder"))
    outcome.inputs = {n: value.storage for n, value in given if isinstance(value, Value)}
    for part in trace.with_bodies():
        with collecting(outcome.errors):
            outcome.rewrites.append(_rewritten(part, kernels, rewrite_caches=part is trace))
            outcome.errors += outcome.rewrites[-1].plan.errors
    for done in outcome.rewrites:
        if done.after is not done.before:
            done.plan.trace.module.graph = done.after
    return outcome


def _is_of_interest(module: fx.GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    targets = {node.target for g in graphs for node in g.nodes if node.op.startswith("call")}
    return (
        any(_OF_INTEREST.search(getattr(t, "__name__", str(t))) for t in targets)
        or any(map(dispatch.mutates, filter(dispatch.is_operator, targets)))
        or bool(written_inputs(module))
    )


def _rewritten(trace: Trace, kernels: Kernels, rewrite_caches: bool) -> Rewrite:
    plan, sizes = (
        make_plan(trace, kernels.choose, kernels.blocks, rewrite_caches),
        Sizes(trace.fake_mode),
    )
    # What has no kernel stays the user's own code.
    calls = (
        (f, call)
        for f in plan.fusions
        if f.choice.is_ours
        for x in (f.launcher, *f.launcher.sources)
        for call in x.calls
    )
    failed: dict[AtenOp, Exception] = {
        fusion.candidate.product: Decline(Reason.NO_KERNEL, why)
        for fusion, call in calls
        if (why := kernels.obstacle(call, sizes))
    }
    can_write = not any(kernels.obstacle(write.call, sizes) for write in plan.writes if write.call)
    if failed or not can_write:
        rewrite_caches &= can_write
        plan = make_plan(trace, kernels.choose, kernels.blocks, rewrite_caches, failed)
    errors: list[Exception] = []
    with collecting(errors):
        return _spliced(plan)
    # Try again without the sites that fail alone or, if none does, without the cache writes.
    known = len(failed)
    for fusion in plan.fusions:
        own: list[Exception] = []
        with collecting(own):
            _spliced(Plan(trace, [f for f in plan.fusions if f.candidate is fusion.candidate]))
        if own:
            failed[fusion.candidate.product] = own[0]
    for region in plan.regions:
        own = []
        with collecting(own):
            _spliced(Plan(trace, regions=[region]))
        if own:
            failed[region.ends[0]] = own[0]
    plan = make_plan(
        trace, kernels.choose, kernels.blocks, rewrite_caches and len(failed) > known, failed
    )
    plan.errors = plan.errors or errors
    return _spliced(plan)


def _spliced(plan: Plan) -> Rewrite:
    before = plan.trace.module.graph
    if not plan.replacements and not any(map(flex.is_beyond_inductor, before.nodes)):
        return Rewrite(plan, before, before)
    splicer = Splicer(plan.trace, plan.replacements, plan.delays)
    after, made = splicer.build(), (splicer.emitted_for, splicer.made_for, splicer.values)
    return Rewrite(plan, before, after, splicer.live, *made)
