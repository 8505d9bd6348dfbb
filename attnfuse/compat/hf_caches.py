"""Who else holds the memory of a cache's tensor."""

import torch
from torch import Tensor


def _users(tensor: Tensor) -> int:
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata)


_ALONE = _users(torch.empty(1, device="cpu"))


def is_shared(tensor: Tensor) -> bool:
    """Whether any other tensor, such as a view, uses its storage."""
    return _users(tensor) > _ALONE
