"""Backward draws another dropout mask under `activation_memory_budget` (torch 2.11 to 2.14).

AOTAutograd's partitioner recomputes random ops there without restoring the generator.

https://github.com/pytorch/pytorch/issues/190758
"""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import CheckpointPolicy

from attnfuse.compat import patches


def never_recomputing(*ops: Any) -> AbstractContextManager[None]:
    """Have backward keep the results of these ops and of random ones, whatever the memory budget.
    A checkpoint does restore the generator, and is left to that."""
    from torch._functorch import partitioners

    replayed = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)

    def is_kept(node: fx.Node) -> bool:
        is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        return (is_random or node.target in ops) and node.meta.get("recompute") not in replayed

    def with_kept(
        choose: Any, graph: fx.Graph, info: Any, memory_budget: float = 1
    ) -> list[fx.Node]:
        saved = choose(graph, info, memory_budget)
        for node in filter(is_kept, info.required_fw_nodes if memory_budget < 1 else ()):
            parts = node.users if isinstance(node.meta.get("val"), tuple | list) else [node]
            saved = saved + [part for part in parts if part not in saved]
        return saved

    return patches.replaced(partitioners, "choose_saved_values_set", with_kept)
