"""What autograd and `nn.Module` know about a tensor, and do not tell."""

import gc
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch._dynamo import mark_static as mark_static
from torch.autograd import forward_ad

Home = tuple[dict[str, Any], str]  # a module's parameters or buffers, and a name among them


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents, of which Dynamo's examples show nothing."""
    return forward_ad._current_level >= 0


def version(tensor: Tensor) -> int | None:
    """Rises with each edit in place. None for an inference tensor, whose edits are not counted."""
    return None if tensor.is_inference() else tensor._version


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


def have_one_base(tensors: Sequence[Tensor]) -> bool:
    """Whether autograd knows them as views of one tensor. It loses track of a view in inference
    mode, through `view(dtype)`, and in a pickle."""
    bases = [tensor if tensor._base is None else tensor._base for tensor in tensors]
    return all(base is bases[0] for base in bases)
