"""Everything about a call but its tensors' contents, checked once against the program."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from attnfuse.errors import ProgramError
from attnfuse.ir import limits
from attnfuse.ir.expr import Expr, find
from attnfuse.ir.integers import intervals, value_of
from attnfuse.ir.program import Program, Site, index_error


@dataclass(frozen=True)
class Geometry:
    ints: tuple[int, ...]
    shapes: tuple[tuple[int, ...], ...]  # one for each operand
    strides: tuple[tuple[int, ...], ...]
    device: torch.device

    def size(self, axis: Expr) -> int:
        return value_of(axis.size, self.ints)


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
        _check_accesses(program, geometry)
    except ZeroDivisionError:
        raise ProgramError("attnfuse: a size is divided by zero") from None
    return geometry


def _check_accesses(program: Program, geometry: Geometry) -> None:
    ints = geometry.ints
    for axis in find("axis", *program.expressions):
        if geometry.size(axis) < 0:
            raise ProgramError(f"attnfuse: axis {axis.value} has a negative size")
    shapes = dict(zip(program.operands, geometry.shapes))
    accesses = [(node.value.name, node.args, shapes[node.value]) for node in program.loads]
    if isinstance(program, Site):
        for feature in (program.feature, *(product.args[0] for product in program.products)):
            limits.check("head size", geometry.size(feature))
        layouts = [layout for layout in (program.out, program.stats) if layout is not None]
        accesses += [("the result", part.index, tuple(part.sizes(ints))) for part in layouts]
    known = intervals([entry for _, index, _ in accesses for entry in index], ints)
    for name, index, shape in accesses:
        if len(index) != len(shape):
            raise ProgramError(f"attnfuse: {name} needs {len(index)} dimensions, not {len(shape)}")
        if any(geometry.size(axis) == 0 for entry in index for axis in entry.axes):
            continue
        for dim, (entry, size) in enumerate(zip(index, shape)):
            if entry.op == "checked" and size == 0:
                raise index_error(entry, ints)
            if known[entry][0] < 0 or known[entry][1] >= size:
                raise ProgramError(
                    f"attnfuse: index {entry} may leave dimension {dim} of {name}, of size {size}"
                )
