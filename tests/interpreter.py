"""Patches that make Triton's interpreter a faithful and strict stand-in for a GPU.

As shipped it does bf16 arithmetic on the raw bits, misrounds casts to bf16 and fp8, and lets a
stray load or store pass.
"""

import dataclasses

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

# The floats that numpy lacks: the interpreter keeps their bits in unsigned integers.
_AS_BITS = {
    "bf16": (torch.bfloat16, torch.int16, np.int16, np.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, torch.int8, np.int8, np.uint8),
    "fp8e5": (torch.float8_e5m2, torch.int8, np.int8, np.uint8),
}
_spans: list[tuple[int, int]] = []  # the bytes that the running kernel's tensors cover


def _wrap(owner, name):
    def decorate(replacement):
        original = getattr(owner, name)
        setattr(owner, name, lambda *args, **kwargs: replacement(original, *args, **kwargs))

    return decorate


def _decoded(handle):
    if handle.dtype.scalar.name not in _AS_BITS:
        return handle
    dtype, _, signed, _ = _AS_BITS[handle.dtype.scalar.name]
    bits = torch.from_numpy(np.array(handle.data).view(signed))
    return TensorHandle(bits.view(dtype).float().numpy(), tl.float32)


def _encoded(numbers, target):
    dtype, bits, _, unsigned = _AS_BITS[target.name]
    rounded = torch.from_numpy(np.array(numbers, dtype=np.float32)).to(dtype)
    return TensorHandle(rounded.view(bits).numpy().view(unsigned), target)


def _tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors(item)


def _require_inside(pointers, mask):
    addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
    inside = np.zeros(addresses.shape, dtype=bool)
    for start, stop in _spans:
        inside |= (addresses >= start) & (addresses < stop)
    assert inside.all(), "a kernel touched memory outside its tensors"


def install():
    # The overflow checks are computed even though nothing asserts them.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)

    def cast(self, source, target, rounding=None):
        numbers, target = _decoded(source).data, target.scalar
        if target.name in _AS_BITS:
            return _encoded(numbers, target)
        return TensorHandle(numbers.astype(interpreter._get_np_dtype(target)), target)

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = cast

    @_wrap(InterpreterBuilder, "binary_op")
    def _(original, self, left, right, op):
        result = original(self, _decoded(left), _decoded(right), op)
        if left.dtype.scalar.name in _AS_BITS and result.data.dtype != bool:
            return _encoded(result.data, left.dtype.scalar)
        return result

    def dot(self, left, right, total, *options):
        # Rounded once, as `compat/faults/triton_interpreter.py` does for numpy's own floats.
        left, right = (_decoded(side).data.astype(np.float64) for side in (left, right))
        product = (left @ right).astype(total.data.dtype)
        return TensorHandle(product + total.data, total.dtype.scalar)

    InterpreterBuilder.create_dot = dot

    @_wrap(InterpreterBuilder, "create_masked_load")
    def _(original, self, pointers, mask, other, *rest, **options):
        _require_inside(pointers, mask)
        return original(self, pointers, mask, other, *rest, **options)

    @_wrap(InterpreterBuilder, "create_masked_store")
    def _(original, self, pointers, value, mask, *rest, **options):
        _require_inside(pointers, mask)
        return original(self, pointers, value, mask, *rest, **options)

    @_wrap(InterpreterBuilder, "create_atomic_rmw")
    def _(original, self, op, pointers, value, mask, *rest, **options):
        _require_inside(pointers, mask)
        return original(self, op, pointers, value, mask, *rest, **options)

    @_wrap(GridExecutor, "__call__")
    def _(original, self, *args, **kwargs):
        _spans.clear()
        for tensor in _tensors((*args, *kwargs.values())):
            last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
            length = (last + 1) * tensor.element_size() if tensor.numel() else 0
            _spans.append((tensor.data_ptr(), tensor.data_ptr() + length))
        return original(self, *args, **kwargs)
