"""The backward of a `nested_compile_region` overwrites its arguments (torch 2.11 to 2.14).

Inductor has a list of the backward graph's inputs that it may reuse, by position, and applies the
same list to each region's own arguments. A gradient that is needed again is then lost.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import fx
from torch._functorch import config

from attnfuse.compat.dispatch import is_higher_order


def kept_from_regions(module: fx.GraphModule) -> AbstractContextManager[Any]:
    """Reuse no input, if the graph has a part that Inductor compiles as a function of its own."""
    graphs = [part.graph for part in module.modules() if isinstance(part, fx.GraphModule)]
    names = {n.target.name() for graph in graphs for n in graph.nodes if is_higher_order(n.target)}
    has_regions = names & {"invoke_subgraph", "cond", "while_loop", "scan", "map_impl"}
    return config.patch(donated_buffer=False) if has_regions else nullcontext()
