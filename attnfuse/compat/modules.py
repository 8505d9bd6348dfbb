"""What `nn.Module` keeps to itself."""

import gc
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo import mark_static as mark_static

Home = tuple[dict[str, Any], str]  # a module's parameters or buffers, and a name among them


def home_of(tensor: Tensor) -> Home | None:
    """Where a module keeps this parameter or buffer, and so will keep whatever replaces it.

    A tensor has no link to its module, so the garbage collector is asked who refers to it.
    """
    tables = [found for found in gc.get_referrers(tensor) if issubclass(type(found), dict)]
    for owner in gc.get_referrers(*tables) if tables else ():
        attributes = vars(owner) if issubclass(type(owner), nn.Module) else owner
        if type(attributes) is dict and "_modules" in attributes:
            for table in (attributes.get("_parameters", {}), attributes.get("_buffers", {})):
                for name, held in table.items():
                    if held is tensor:
                        return table, name
    return None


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
