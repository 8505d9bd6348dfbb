"""The matrix of MLA's `kv_b_proj`."""

from typing import Any

import torch
from torch import Tensor, nn

from attnfuse.compat.autograd import version
from attnfuse.compat.modules import has_hooks_or_children


def plain_weight(projection: nn.Module) -> Tensor | None:
    """The weight, if it is the whole matrix: not quantised, and with no code that adds to it."""
    weight = getattr(projection, "weight", None)
    if not isinstance(weight, Tensor) or weight.itemsize == 1 or not weight.is_floating_point():
        return None
    is_linear = type(projection).forward in (nn.Linear.forward, nn.Module.forward)
    is_altered = has_hooks_or_children(projection) or "forward" in vars(projection)
    return weight if is_linear and not is_altered else None


class ProbedMatrix:
    """The matrix of a projection with no plain weight, found by applying it to the identity. That
    is slow, so it is kept until one of the projection's tensors or settings changes."""

    def __init__(self) -> None:
        self.matrix: Tensor | None = None
        self.stamp: list[Any] = []
        self.sources: list[Any] = []  # kept alive, so that nothing new gets their addresses

    def of(self, projection: nn.Module, rank: int, like: Tensor) -> Tensor:
        if self.matrix is None or _stamp(projection, like) != self.stamp:
            weight = getattr(projection, "weight", None)
            is_float = isinstance(weight, Tensor) and weight.is_floating_point()
            dtype = weight.dtype if is_float and weight.itemsize > 1 else like.dtype  # type: ignore[union-attr]
            with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
                found = projection(torch.eye(rank, dtype=dtype, device=like.device))
            matrix = (found[0] if isinstance(found, tuple) else found).T
            self.matrix = matrix.to(like.dtype).contiguous()
            # Only now, since a hook may have made the weight anew.
            self.stamp, self.sources = _stamp(projection, like), _attributes(projection)
        return self.matrix


def _attributes(projection: nn.Module) -> list[Any]:
    """Its tensors, and settings such as which adapter is on."""
    found: list[Any] = []
    for module in projection.modules():
        for value in vars(module).values():
            if isinstance(value, dict):
                found += value.values()
            else:
                found += value if isinstance(value, list) else [value]
    return found


def _stamp(projection: nn.Module, like: Tensor) -> list[Any]:
    def mark(x: Any) -> Any:
        if isinstance(x, Tensor):
            return id(x), x.data_ptr(), version(x)
        return x if isinstance(x, int | float | str) else id(x)

    return [id(projection), like.dtype, like.device, *map(mark, _attributes(projection))]
