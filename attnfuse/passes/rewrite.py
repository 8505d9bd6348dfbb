"""The whole pass: capture, plan and splice. A graph is changed only once all three have worked."""

import re
from dataclasses import dataclass, field

from torch import fx

from attnfuse import torch_internals as internals
from attnfuse.passes.capture import capture
from attnfuse.passes.liveness import Liveness
from attnfuse.passes.plan import Plan, make_plan
from attnfuse.passes.splice import Splicer
from attnfuse.passes.trace import Op, Storage, values_in

# A graph that calls nothing of the kind is not worth tracing.
_OF_INTEREST = re.compile(
    r"softm|exp(?!and)|attention|encoder_layer|setitem|copy|put|scatter|[a-z]_$|^i(add|sub|mul)"
)


@dataclass
class Rewrite:
    """What happened to one graph: the top one, or the body of a checkpoint."""

    plan: Plan
    before: fx.Graph
    after: fx.Graph
    live: Liveness | None = None  # None if the graph is unchanged
    emitted_for: dict[Op, list[fx.Node]] = field(default_factory=dict)


@dataclass
class Outcome:
    rewrites: list[Rewrite] = field(default_factory=list)
    error: Exception | None = None

    @property
    def leaves_attention(self) -> bool:
        left = (site for rewrite in self.rewrites for site in rewrite.plan.left_alone)
        return self.error is not None or any(site.meets_values for site in left)

    @property
    def has_writes(self) -> bool:
        return any(rewrite.plan.writes for rewrite in self.rewrites)

    @property
    def shared_inputs(self) -> list[list[int]]:
        """The positions of the inputs that share each written storage."""
        groups: dict[Storage, list[int]] = {}
        for done in self.rewrites[:1]:
            for position, node in enumerate(done.before.find_nodes(op="placeholder")):
                for value in values_in(done.plan.trace.results[node]):
                    groups.setdefault(value.storage, []).append(position)
        return [group for storage, group in groups.items() if storage.writes and len(group) > 1]

    @property
    def failure(self) -> str | None:
        if self.error is None:
            return None
        cause = f"{type(self.error).__name__}: {self.error}"
        return f"an internal error left a graph as it was ({cause}); strict mode shows where"


def rewrite(module: fx.GraphModule) -> Outcome:
    try:
        trace = capture(module) if _is_of_interest(module) else None
        parts = [] if trace is None else trace.with_bodies()
        rewrites = [_spliced(make_plan(part, rewrite_caches=part is trace)) for part in parts]
    except internals.RESTARTS:
        raise
    except Exception as error:
        return Outcome(error=error)
    for done in rewrites:
        if done.after is not done.before:
            done.plan.trace.module.graph = done.after
    return Outcome(rewrites)


def _is_of_interest(module: fx.GraphModule) -> bool:
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    targets = {node.target for g in graphs for node in g.nodes if node.op.startswith("call")}
    return any(_OF_INTEREST.search(getattr(t, "__name__", str(t))) for t in targets)


def _spliced(plan: Plan) -> Rewrite:
    before = plan.trace.module.graph
    if not plan.replacements:
        return Rewrite(plan, before, before)
    splicer = Splicer(plan.trace, plan.replacements, plan.delays)
    return Rewrite(plan, before, splicer.build(), splicer.live, splicer.emitted_for)
