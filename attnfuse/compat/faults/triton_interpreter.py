"""Triton's interpreter (TRITON_INTERPRET=1) has five faults. Four are mended for each launch.

| what it does wrong                                                       | seen in      |
|--------------------------------------------------------------------------|--------------|
| It types a comparison of scalars as a number, so `&` with a tile fails.  | 3.6 and 3.9  |
| A loop's bound goes through int(array), which numpy 2.4 refuses.         | 3.6          |
| It patches the language again at each call of a jit function: slow.      | 3.6 and 3.9  |
| Its products round by their shape, so backward finds other scores.       | 3.6 and 3.9  |
| It computes in bfloat16 on the raw bits. `computes_bf16` detects that.   | 3.6 and 3.9  |

`tests/kernels/triton/test_interpreter_faults.py` shows each.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

_lock = threading.Lock()  # the interpreter keeps the running program in globals


@triton.jit
def _square_in_bf16(place: tl.tensor) -> None:
    x = tl.full((16, 16), 1.006, tl.float32).to(tl.bfloat16)
    tl.store(place + tl.arange(0, 16), tl.sum(tl.dot(x, x), 1))


ACTIVE = isinstance(_square_in_bf16, interpreter.InterpretedFunction)


@cache
def computes_bf16() -> bool:
    result = torch.zeros(16, dtype=torch.float32, device="cpu")
    with mended():
        _square_in_bf16[(1,)](result)
    return result[0].item() == (16 * 1.0078125) ** 2


@contextmanager
def mended() -> Iterator[None]:
    """For one launch."""
    mends: list[tuple[Any, str, Callable[..., Any]]] = [
        (interpreter.interpreter_builder, "create_splat", _splat),
        (interpreter.interpreter_builder, "create_dot", _dot),
        (interpreter, "_patch_lang_tensor", _patch_tensor),
        (interpreter, "_patch_lang", partial(_patch_language, {})),
    ]
    with _lock, numpy.errstate(all="ignore"), ExitStack() as undo:
        for owner, name, mend in mends:
            original = getattr(owner, name)
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, partial(mend, original))
        yield


def _splat(original: Callable[..., Any], shape: Any, scalar: Any) -> Any:
    """A comparison keeps its arguments' type, so a scalar one would be spread as numbers."""
    if scalar.data.dtype == bool:
        scalar = interpreter.TensorHandle(scalar.data, tl.int1)
    return original(shape, scalar)


def _dot(original: Callable[..., Any], left: Any, right: Any, total: Any, *options: Any) -> Any:
    """Summed in float64, the order leaves no trace in a float32."""
    if left.data.dtype.kind != "f":
        return original(left, right, total, *options)
    product = numpy.matmul(left.data, right.data, dtype=numpy.float64).astype(total.data.dtype)
    return interpreter.TensorHandle(product + total.data, total.dtype.scalar)


def _patch_tensor(original: Callable[..., Any], tensor: Any, scope: Any) -> None:
    """Triton 3.6 calls int() on an array of one element, which numpy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_language(done: dict[str, Any], original: Callable[..., Any], function: Any) -> Any:
    """It would be repeated at every call of a jit function, and take most of the time."""
    if function.__module__ not in done:
        done[function.__module__] = original(function)
    return done[function.__module__]
