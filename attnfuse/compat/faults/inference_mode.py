"""AOTAutograd fails on `inference_mode` inside a function (torch 2.11 to 2.14).

A view of an ordinary tensor there raises "Cannot set version_counter for inference tensor".

https://github.com/pytorch/pytorch/pull/181106
"""

import torch
from torch import fx

from attnfuse.compat.dynamo import ENTER_INFERENCE_MODE, EXIT_INFERENCE_MODE, SET_GRAD_ENABLED


def replace_inference_mode(module: fx.GraphModule) -> bool:
    """Turn each such region into `no_grad`, and say if all the graph's work is in one."""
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
