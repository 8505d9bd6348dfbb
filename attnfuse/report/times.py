"""Timing each site beside the code that it replaced, as eager runs both."""

import copy
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.passes.rewrite.graph import Outcome
from attnfuse.report import describe
from attnfuse.report.records import FusedSite

_RUNS = 4  # the quickest counts


class _Stopwatch(fx.Interpreter):
    def __init__(self, module: fx.GraphModule, graph: fx.Graph) -> None:
        super().__init__(module, graph=graph)
        self.seconds: dict[fx.Node, float] = {}

    def run_node(self, node: fx.Node) -> Any:
        start, result = time.perf_counter(), super().run_node(node)
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        elapsed = time.perf_counter() - start
        self.seconds[node] = min(self.seconds.get(node, elapsed), elapsed)
        return result


def measure(outcome: Outcome, sites: Sequence[FusedSite], inputs: Sequence[Any]) -> None:
    """Both graphs run on copies of the inputs. Sites in a checkpoint's body are not timed."""
    if not sites or outcome.rewrites[0].live is None:
        return
    top = outcome.rewrites[0]
    before, after = (_Stopwatch(top.plan.trace.module, graph) for graph in (top.before, top.after))
    for watch in (before, after) * _RUNS:
        detached = [x.detach() if isinstance(x, Tensor) else x for x in inputs]
        with torch.random.fork_rng(), torch.no_grad():
            watch.run(*copy.deepcopy(detached))  # one copy of them all keeps their sharing
    for (done, fusion), site in zip(describe.fusions(outcome), sites):
        nodes = {op.owner for op in describe.replaced_ops(done, fusion) if op.owner is not None}
        if done is top and nodes:
            site.seconds = sum(after.seconds[new] for node in nodes for new in top.made_for[node])
            site.seconds_before = sum(before.seconds[node] for node in nodes)
