"""The matrix of MLA's `kv_b_proj`."""

from typing import Any

import torch
from torch import Tensor, nn

from attnfuse.torch_internals.tensors import version


def plain_weight(projection: nn.Module) -> Tensor | None:
    """The weight, if it is the whole matrix: not quantised, and with no adapter beside it."""
    weight = getattr(projection, "weight", None)
    if not isinstance(weight, Tensor) or weight.itemsize == 1 or not weight.is_floating_point():
        return None
    return None if projection._modules else weight


class ProbedMatrix:
    """Any other projection reveals its matrix when applied to the identity. That is slow, so the
    result is kept until one of the projection's tensors is edited or replaced."""

    def __init__(self) -> None:
        self.matrix: Tensor | None = None
        self.stamp: list[Any] = []
        self.sources: list[Tensor] = []  # kept alive, so that no new tensor gets their addresses

    def __reduce__(self) -> tuple[Any, ...]:
        return ProbedMatrix, ()  # a copy's tensors lie elsewhere

    def of(self, projection: nn.Module, rank: int, like: Tensor) -> Tensor:
        sources = [
            x
            for module in projection.modules()
            for table in (module._parameters, module._buffers, vars(module))
            for x in table.values()
            if isinstance(x, Tensor)
        ]
        stamp = [id(projection), like.dtype, like.device]
        stamp += [(id(x), x.data_ptr(), version(x)) for x in sources]
        if self.matrix is None or stamp != self.stamp:
            weight = getattr(projection, "weight", None)
            is_float = isinstance(weight, Tensor) and weight.is_floating_point()
            dtype = weight.dtype if is_float and weight.itemsize > 1 else like.dtype  # type: ignore[union-attr]
            with torch.no_grad():
                found = projection(torch.eye(rank, dtype=dtype, device=like.device))
            matrix = (found[0] if isinstance(found, tuple) else found).T
            self.matrix = matrix.to(like.dtype).contiguous()
            self.stamp, self.sources = stamp, sources
        return self.matrix
