"""x"""

import functools
from typing import Any

import torch


@functools.cache
def _keep_order_when_fusing() -> None:
    """Before torch 2.14, a CPU loop that is reshaped to fuse with another forgets which writes it
    must follow, and can read a cache too early. 2.13 keeps explicit orders, but still goes back to
    a written buffer's old name."""
    if torch.__version__ >= "2.14":  # it compares as a version
        return
    from torch._inductor.dependencies import StarDep, WeakDep
    from torch._inductor.scheduler import SchedulerNode
    from torch.utils._ordered_set import OrderedSet

    reshape = SchedulerNode.recompute_size_and_body

    def in_order(node: Any, *args: Any, **kwargs: Any) -> None:
        orders = OrderedSet(x for x in node.read_writes.reads if isinstance(x, StarDep | WeakDep))
        reshape(node, *args, **kwargs)
        node.set_read_writes(node.read_writes.with_read(orders).rename(node.mutation_renames))

    SchedulerNode.recompute_size_and_body = in_order  # type: ignore[method-assign,assignment]
