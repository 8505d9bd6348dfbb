"""Errors that name the argument at fault."""

from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.compat.autograd import has_tangent, in_forward_mode
from attnfuse.compat.dispatch import assert_on_device
from attnfuse.errors import IndexOutOfRange
from attnfuse.ir.program import FLOAT_DTYPES

FLOATS = FLOAT_DTYPES
INDICES = (torch.int32, torch.int64)


def invalid(name: str, problem: str) -> ValueError:
    return ValueError(f"attnfuse: {name} {problem}")


def expect(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | None] | None = None,  # None stands for any size
    dtypes: Sequence[torch.dtype] | None = None,
    device: torch.device | None = None,
) -> None:
    if shape is not None and not _fits(tensor.shape, shape):
        wanted = ", ".join(["*" if size is None else f"{size}" for size in shape])
        raise invalid(name, f"must have shape [{wanted}], not {list(tensor.shape)}")
    if dtypes is not None and tensor.dtype not in dtypes:
        wanted = " or ".join([str(dtype) for dtype in dtypes])
        raise invalid(name, f"must have dtype {wanted}, not {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise invalid(name, f"must be on device {device}, not {tensor.device}")


def _fits(found: Sequence[int], wanted: Sequence[int | None]) -> bool:
    if len(found) != len(wanted):
        return False
    for size, other in zip(found, wanted):  # noqa: SIM110  (a generator costs twice as much)
        if other is not None and size != other:
            return False
    return True


def refuse_tangents(**tensors: Tensor | None) -> None:
    """An op has no forward-mode rule, and PyTorch would drop the tangent silently."""
    if in_forward_mode():
        for name, tensor in tensors.items():
            if tensor is not None and has_tangent(tensor):
                raise NotImplementedError(
                    f"attnfuse: {name} has a tangent, but the serving ops have no forward-mode AD"
                )


def require(holds: Tensor, name: str, problem: str) -> None:
    """Check a tensor's contents. A GPU asserts on the device, so that the host never waits."""
    if holds.device.type != "cpu":
        assert_on_device(holds.all(), f"attnfuse: {name} {problem}")
    elif not holds.all():
        raise IndexOutOfRange(f"attnfuse: {name} {problem}")
