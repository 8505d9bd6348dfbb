"""Inductor moves the read of a buffer before the write that it must follow (before torch 2.14).

A CPU loop that is reshaped to fuse with another forgets its explicit orders. 2.13 keeps those, but
still goes back to a written buffer's old name. The scheduler is mended for marked graphs alone.
"""

import functools
from typing import Any

import torch


def keep_order_in(graph: Any) -> None:
    if torch.__version__ < "2.14":  # it compares as a version
        _wrap_scheduler()
        graph.attnfuse_keeps_order = True


@functools.cache
def _wrap_scheduler() -> None:
    from torch._inductor.dependencies import StarDep, WeakDep
    from torch._inductor.scheduler import SchedulerNode
    from torch._inductor.virtualized import V
    from torch.utils._ordered_set import OrderedSet

    reshape = SchedulerNode.recompute_size_and_body

    def in_order(node: Any, *args: Any, **kwargs: Any) -> None:
        orders = OrderedSet(x for x in node.read_writes.reads if isinstance(x, StarDep | WeakDep))
        reshape(node, *args, **kwargs)
        if getattr(V.graph, "attnfuse_keeps_order", False):
            node.set_read_writes(node.read_writes.with_read(orders).rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = in_order  # type: ignore[method-assign,assignment]
