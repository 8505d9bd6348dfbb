"""Inductor moves the read of a buffer before the write that it must follow (before torch 2.14).

A CPU loop that is reshaped to fuse with another forgets its explicit orders. 2.13 keeps those, but
still goes back to a written buffer's old name. The scheduler is corrected only while it works on a
graph that holds one of attnfuse's ops.
"""

from typing import Any

import torch

from attnfuse.compat import patches


def keep_order_in(graph: Any) -> None:
    """Call while Inductor lowers the graph. Both of these methods run its scheduler."""
    from torch._inductor.scheduler import SchedulerNode

    if torch.__version__ < "2.14" and "codegen" not in vars(graph):  # it compares as a version
        corrected = patches.replaced(SchedulerNode, "recompute_size_and_body", _in_order)
        graph.codegen = corrected(graph.codegen)
        graph.codegen_subgraph = corrected(graph.codegen_subgraph)


def _in_order(reshape: Any, node: Any, *args: Any, **kwargs: Any) -> None:
    from torch._inductor.dependencies import StarDep, WeakDep
    from torch.utils._ordered_set import OrderedSet

    orders = OrderedSet(x for x in node.read_writes.reads if isinstance(x, StarDep | WeakDep))
    reshape(node, *args, **kwargs)
    node.set_read_writes(node.read_writes.with_read(orders).rename(node.mutation_renames))
