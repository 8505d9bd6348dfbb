"""Everything about a call but its tensors' contents, checked once against the program."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attnfuse.errors import ProgramError
from attnfuse.ir.bounds import check_bounds
from attnfuse.ir.expr import Expr
from attnfuse.ir.integers import value_of
from attnfuse.ir.program import Program


@dataclass(frozen=True)
class Geometry:
    ints: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]  # one for each operand
    strides: tuple[tuple[int, ...], ...]
    device: torch.device

    def size(self, axis: Expr) -> int:
        return value_of(axis.size, self.ints)


def contiguous(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def bind(program: Program, tensors: Sequence[torch.Tensor], ints: Sequence[int]) -> Geometry:
    """Prove that no access of the program can leave these tensors."""
    if len(tensors) != len(program.operands) or len(ints) < program.int_count or not tensors:
        raise ProgramError(
            f"attnfuse: the program takes {len(program.operands)} tensors and "
            f"{program.int_count} ints, not {len(tensors)} and {len(ints)}"
        )
    device = tensors[0].device
    for operand, tensor in zip(program.operands, tensors):
        if tensor.dtype != operand.dtype or tensor.device != device:
            raise ProgramError(
                f"attnfuse: {operand.name} must be {operand.dtype} on {device}, "
                f"not {tensor.dtype} on {tensor.device}"
            )
    shapes = tuple(tuple(tensor.shape) for tensor in tensors)
    geometry = Geometry(tuple(ints), shapes, tuple(t.stride() for t in tensors), device)
    try:
        check_bounds(program, shapes, ints)
    except ZeroDivisionError:
        raise ProgramError("attnfuse: a size is divided by zero") from None
    return geometry
