"""What `nn.Module` keeps to itself."""

from typing import Any

import torch
from torch import nn
from torch._dynamo import mark_static as mark_static


def has_global_hooks() -> bool:
    """Dynamo has no guard on the hooks that are registered for all modules."""
    hooks = torch.nn.modules.module
    return bool(
        hooks._global_forward_hooks
        or hooks._global_forward_pre_hooks
        or hooks._global_backward_hooks
        or hooks._global_backward_pre_hooks
    )


def has_hooks_or_children(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks or module._modules)


def children(module: nn.Module) -> list[nn.Module]:
    """Several times as fast as `module.children()`."""
    return [child for child in module._modules.values() if child is not None]


def weight_and_bias(layer: nn.Module) -> tuple[Any, Any]:
    """Several times as fast as the attributes, which a module finds only after a failed search."""
    table = layer._parameters
    if "weight" in table and "bias" in table and vars(layer).keys().isdisjoint(table):
        return table["weight"], table["bias"]
    return layer.weight, layer.bias
