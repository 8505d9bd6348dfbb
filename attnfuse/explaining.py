"""`attnfuse.explain`: run something once under the backend, and report on it."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import fx

from attnfuse import options
from attnfuse.backend import transform
from attnfuse.compat import dispatch, transforms
from attnfuse.compat.faults import eager_graphs
from attnfuse.ir.program import Site
from attnfuse.passes.rewrite.graph import Outcome
from attnfuse.report import describe, dump, times
from attnfuse.report.records import FusedSite, Report
from attnfuse.report.tiles import tile_map
from attnfuse.report.uncompiled import Watcher
from attnfuse.runtime import launch, ops


def explain(
    function: Callable[..., Any],
    *,
    dump_to: str | os.PathLike[str] | None = None,
    dynamic: bool | None = None,
    prefer: str | None = None,
    timed: bool = False,
    blocks_from: int | None = None,
) -> Callable[..., Report]:
    """A function that takes the same arguments, really runs, and returns a Report.

    Like `torch._dynamo.explain`, it resets Dynamo, so compiled functions compile again afterwards.
    """
    settings = options.parse(None, {"dump": dump_to, "prefer": prefer, "blocks_from": blocks_from})

    def explained(*args: Any, **kwargs: Any) -> Report:
        report = Report()

        def attnfuse_explain(module: fx.GraphModule, inputs: Any) -> Callable[..., Any]:
            outcome = transform(module, replace(settings, dump=None))
            breaks = [graph.graph_break for graph in report.graphs if graph.graph_break]
            report.graphs.append(describe.graph(outcome, module, *breaks[-1:]))
            sites = report.graphs[-1].sites
            _draw_tiles(outcome, sites)

            forward = eager_graphs.runnable(module)

            def run(*values: Any) -> Any:
                with dispatch.real_tensors():  # out of the watcher's sight
                    if timed and all(site.seconds is None for site in sites):
                        times.measure(outcome, sites, values)
                    return forward(*values)

            return run

        torch.compiler.reset()
        try:
            with Watcher() as watcher:
                compiled = torch.compile(function, backend=attnfuse_explain, dynamic=dynamic)
                report.output = compiled(*args, **kwargs)
        finally:
            torch.compiler.reset()
        report.not_compiled = watcher.found
        if settings.dump is not None:
            dump.write(settings.dump, report)
        return report

    return explained


def _draw_tiles(outcome: Outcome, sites: list[FusedSite]) -> None:
    """Have each site's op fill in the site's tiles when it first runs."""
    for (done, fusion), site in zip(describe.fusions(outcome), sites):
        family = (
            f.root.op for f in done.plan.fusions if f.candidate is fusion.candidate and f.root.op
        )
        for node in (node for op in family for node in done.emitted_for[op]):
            if node.target in (ops.attention, ops.attention_with_stats):
                node.target = _drawing(node.target, site)  # type: ignore[arg-type]
    for done in outcome.rewrites:
        done.plan.trace.module.recompile()


def _drawing(op: Callable[..., Any], site: FusedSite) -> Callable[..., Any]:
    def draw(program: str, tensors: list[torch.Tensor], ints: list[int], summary: Any) -> Any:
        result = op(program, tensors, ints, summary)
        if site.tiles is None and not transforms.is_active():
            site.tiles = tile_map(launch.parse(program, Site), [t.detach() for t in tensors], ints)
        return result

    return draw
