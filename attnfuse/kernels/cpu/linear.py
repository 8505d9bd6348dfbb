"""Linear layers on a few rows: the call of `templates/linear.h`."""

import math
import struct
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from attnfuse.compat.dispatch import empty_on_cpu
from attnfuse.ir.expr import DTYPE_NAMES
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.kernels.cpu import isa, runtime, tape
from attnfuse.kernels.geometry import contiguous

_FEW_ROWS = 16
# By the CPU's best instruction set: the rows up to which the kernel was measured to be no slower
# than PyTorch's best product, in float32 and in half precision.
_MORE_ROWS = {"avx2": (_FEW_ROWS, 64), "avx512": (32, 64)}
Biases = Sequence[Tensor | None]
# (input, weights, biases) -> each layer's result
Product = Callable[[Tensor, Sequence[Tensor], Biases], list[Tensor]]


def most_rows(dtype: torch.dtype) -> int:
    return _MORE_ROWS.get(isa.supported()[0], (_FEW_ROWS, _FEW_ROWS))[dtype != torch.float32]


def fits(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> bool:
    tensors = [x, *weights, *(bias for bias in biases if bias is not None)]
    return (
        x.dtype in FLOAT_DTYPES
        and all(t.is_cpu and t.dtype == x.dtype and t.numel() and t.ndim for t in tensors)
        and all(weight.shape[1:] == x.shape[-1:] for weight in weights)
        and math.prod(x.shape[:-1]) <= (_FEW_ROWS if _by_inputs(weights) else most_rows(x.dtype))
        and any(all(weight.stride(dim) == 1 for weight in weights) for dim in (0, 1))
        and all(
            bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous())
            for weight, bias in zip(weights, biases, strict=True)
        )
    )


def product(x: Tensor, weights: Sequence[Tensor]) -> Product:
    """For calls that `fits` accepts, with these shapes and strides. Raises Unavailable."""
    dtype, is_dense = x.dtype, x.is_contiguous()
    call = runtime.caller(*_kernel(x, weights))
    shapes = [(*x.shape[:-1], weight.shape[0]) for weight in weights]
    layouts = [(shape, contiguous(shape)) for shape in shapes]

    def run(x: Tensor, weights: Sequence[Tensor], biases: Biases) -> list[Tensor]:
        x = x if is_dense else x.contiguous()
        results = [empty_on_cpu(shape, strides, dtype) for shape, strides in layouts]
        pointers = [x.data_ptr()]
        for weight, bias, result in zip(weights, biases, results):
            pointers += weight.data_ptr(), 0 if bias is None else bias.data_ptr(), result.data_ptr()
        call(runtime.thread_count(), pointers)
        return results

    return run


def launch(x: Tensor, weights: Sequence[Tensor]) -> tape.BoundKernel:
    """The same on a tape, for a contiguous input. After it come each weight, bias and result."""
    return tape.BoundKernel(*_kernel(x, weights))


def _by_inputs(weights: Sequence[Tensor]) -> bool:
    """Whether they have a line for each input, as GPT-2's have."""
    return any(weight.stride(1) != 1 for weight in weights)


def _kernel(x: Tensor, weights: Sequence[Tensor]) -> tuple[runtime.Entry, bytes]:
    by_inputs = _by_inputs(weights)
    numbers = [math.prod(x.shape[:-1]), x.shape[-1], x.shape[-1], by_inputs, len(weights)]
    for weight in weights:
        numbers += weight.shape[0], weight.stride(int(by_inputs))
    entry = tape.entry("linear", isa.chosen(), DTYPE_NAMES[x.dtype])
    return entry, struct.pack(f"{len(numbers)}q", *numbers)
