"""What autograd saves, and the modes that change what it does."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx
from torch.utils.checkpoint import CheckpointPolicy

from attnfuse.torch_internals import ENTER_INFERENCE_MODE, EXIT_INFERENCE_MODE, SET_GRAD_ENABLED


def saved_by(result: Tensor, reach: int) -> Iterator[Tensor]:
    """What the nearest `reach` steps of a result's backward have saved."""
    seen = {result.grad_fn}
    pending = deque(filter(None, seen))
    while pending and len(seen) <= reach:
        step: Any = pending.popleft()
        for name in dir(step):
            found = getattr(step, name) if name.startswith("_raw_saved_") else ()
            for saved in found if isinstance(found, tuple) else [found]:
                if isinstance(getattr(saved, "data", None), Tensor):
                    yield saved.data
        earlier = [node for node, _ in step.next_functions if node and node not in seen]
        seen.update(earlier)
        pending.extend(earlier)


def enters_forward_mode(node: fx.Node) -> bool:
    """By name, since each release of PyTorch keeps the function in another module."""
    return getattr(node.target, "__name__", None) == "_enter_dual_level"


def guard_forward_mode() -> None:
    """Have Dynamo compile again when `tensors.in_forward_mode` changes."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import GlobalStateSource

    if torch._guards.TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))


def replace_inference_mode(module: fx.GraphModule) -> bool:
    """Turn each `inference_mode` region into `no_grad`, and say if all the graph's work is in one.

    AOTAutograd (torch 2.11 to 2.14) fails on a view of an ordinary tensor in such a region, with
    "Cannot set version_counter for inference tensor".
    """
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    is_whole, *_ = [_replace_regions(part) for part in parts]
    return is_whole


def _replace_regions(module: fx.GraphModule) -> bool:
    graph, modes, inside = module.graph, [False], []
    for node in graph.nodes:
        if node.target is ENTER_INFERENCE_MODE:
            modes.append(node.args[0])
        elif node.target is EXIT_INFERENCE_MODE:
            modes.pop()
        elif node.op.startswith("call"):
            inside.append(modes[-1])
            if modes[-1] and node.target is SET_GRAD_ENABLED:  # nothing is recorded even then
                node.args = (False,)
    entries = graph.find_nodes(op="call_function", target=ENTER_INFERENCE_MODE)
    for node in entries:
        with graph.inserting_before(node):
            before = graph.call_function(torch.is_grad_enabled)
            graph.call_function(SET_GRAD_ENABLED, (not node.args[0],))
        for leaving in list(node.users):
            with graph.inserting_before(leaving):
                graph.call_function(SET_GRAD_ENABLED, (before,))
            graph.erase_node(leaving)
        graph.erase_node(node)
    if entries:
        module.recompile()
    return bool(inside) and all(inside)


@contextmanager
def never_recomputing(*ops: Any) -> Iterator[None]:
    """Have backward keep the results of these ops and of random ones, whatever the memory budget.

    Under `activation_memory_budget`, AOTAutograd (torch 2.11 to 2.14) recomputes them, so that
    backward draws another dropout mask. A checkpoint restores the generator, and is left to that.
    """
    from torch._functorch import partitioners

    choose = partitioners.choose_saved_values_set
    replayed = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)

    def is_kept(node: fx.Node) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        return (is_random or node.target in ops) and node.meta.get("recompute") not in replayed

    def with_kept(graph: fx.Graph, info: Any, memory_budget: float = 1) -> list[fx.Node]:
        saved = choose(graph, info, memory_budget)
        for node in filter(is_kept, info.required_fw_nodes if memory_budget < 1 else ()):
            parts = node.users if isinstance(node.meta.get("val"), tuple | list) else [node]
            saved = saved + [part for part in parts if part not in saved]
        return saved

    with mock.patch.object(partitioners, "choose_saved_values_set", with_kept):
        yield
