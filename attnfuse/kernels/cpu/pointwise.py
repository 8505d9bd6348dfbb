"""Arithmetic, activations and norms on a tape: the calls of `templates/pointwise.h`."""

import struct
from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor

from attnfuse.kernels.cpu import isa, tape

_DIMS = 4
_TYPES = (torch.float32, torch.bfloat16, torch.float16)
_ALONG_A_ROW = ("sum", "mean", "layer_norm")
OPERATORS = (
    *("copy", "add", "sub", "mul", "div", "neg", "square", "cube", "rsqrt", "tanh", "sigmoid"),
    *("silu", "gelu_tanh", "relu", *_ALONG_A_ROW),
)

_Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]


def launch(
    operator: str, result: Tensor, inputs: Sequence[Tensor], epsilon: float = 0.0
) -> tape.BoundKernel | None:
    """None if the kernel cannot take these tensors. The inputs are broadcast, and a sum's result
    keeps its last dimension."""
    layouts = tuple((x.dtype, x.shape, x.stride()) for x in (result, *inputs))
    return _launch(operator, layouts, epsilon, isa.chosen())


@lru_cache(maxsize=1024)
def _launch(
    operator: str, layouts: tuple[_Layout, ...], epsilon: float, instructions: isa.InstructionSet
) -> tape.BoundKernel | None:
    is_along_a_row = operator in _ALONG_A_ROW
    shape = layouts[1 if is_along_a_row else 0][1]
    if 0 in shape or any(dtype not in _TYPES for dtype, _, _ in layouts):
        return None
    # The size and each operand's stride, from the last dimension to the first.
    dims: list[tuple[int, list[int]]] = []
    for dim in range(-1, -len(shape) - 1, -1):
        steps = [s[dim] if len(n) >= -dim and n[dim] > 1 else 0 for _, n, s in layouts]
        may_merge = len(dims) > is_along_a_row
        if may_merge and steps == [dims[-1][0] * step for step in dims[-1][1]]:
            dims[-1] = dims[-1][0] * shape[dim], dims[-1][1]
        elif shape[dim] > 1 or (is_along_a_row and dim == -1):
            dims.append((shape[dim], steps))
    if len(dims) > _DIMS:
        return None
    dims = [(1, [0] * len(layouts))] * (_DIMS - len(dims)) + dims[::-1]
    (word,) = struct.unpack("I", struct.pack("f", epsilon))
    numbers = [OPERATORS.index(operator), word, len(layouts), *(size for size, _ in dims)]
    for n, (dtype, _, _) in enumerate(layouts):
        numbers += _TYPES.index(dtype), *(steps[n] for _, steps in dims)
    packed = struct.pack(f"{len(numbers)}q", *numbers)
    return tape.BoundKernel(tape.entry("pointwise", instructions), packed)
