"""Dynamo's graph, run as it is, differs from the function (torch 2.11 to 2.14).

It counts on AOTAutograd for two things. Its checkpoint draws another dropout mask for backward, and
`module.to()` becomes a `set_` of each parameter to itself, which cuts it off from earlier graphs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from attnfuse.compat.dispatch import is_higher_order


def runnable(module: fx.GraphModule) -> Callable[..., Any]:
    def replayed(body: Any, *args: Any, **settings: Any) -> Any:
        return checkpoint(body, *args, use_reentrant=False)

    def set_data(tensor: torch.Tensor, *source: Any) -> torch.Tensor:
        if len(source) != 1 or source[0] is not tensor:
            return tensor.set_(*source)
        torch.autograd.graph.increment_version(tensor)
        return tensor

    for part in (part for part in module.modules() if isinstance(part, fx.GraphModule)):
        for node in part.graph.nodes:
            if is_higher_order(node.target) and node.target.name() == "tag_activation_checkpoint":
                node.target = replayed
            elif node.target is torch.Tensor.set_ and not node.kwargs:
                node.target = set_data
        part.recompile()
    return module.forward
