"""A CPU's limits, as contenders that take turns with the code that is measured.

On a shared machine, a limit that was measured a minute earlier can be off by a third.
"""

import ctypes
import functools
import os
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor

_SINK = (ctypes.c_float * 3)(0.5, 1)


def computing(operations: float) -> Callable[[], object]:
    """Only this many float32 operations, at the peak."""
    amount = ctypes.c_double(operations)
    return functools.partial(_library().compute, amount, torch.get_num_threads(), _SINK)


def reading(tensors: Sequence[Tensor]) -> Callable[[], object]:
    """Only reading these dense tensors once."""
    starts = (ctypes.c_void_p * len(tensors))(*(tensor.data_ptr() for tensor in tensors))
    sizes = (ctypes.c_int64 * len(tensors))(*(tensor.nbytes for tensor in tensors))
    read, threads = _library().read_all, torch.get_num_threads()
    return lambda: read(starts, sizes, ctypes.c_int64(len(tensors)), threads, _SINK)


@functools.cache
def _library() -> ctypes.CDLL:
    flags = ["-O3", "-march=native", "-ffp-contract=fast", "-fopenmp", "-shared", "-fPIC"]
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/limits.so"
        subprocess.run([os.environ.get("CXX", "c++"), *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)
