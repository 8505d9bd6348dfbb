"""Timing contenders that have been seen to agree, on the GPU or in a rehearsal."""

import os
import time
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import triton
import triton.testing
from torch import Tensor

from benchmarks.gpu.jobs import Job

REHEARSAL = os.environ.get("ATTNFUSE_REHEARSAL") == "1"
DEVICE = torch.device("cpu" if REHEARSAL else "cuda")
HALF = torch.float16 if REHEARSAL else torch.bfloat16  # the interpreter has no bfloat16
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def random(*shape: int, dtype: torch.dtype = HALF, grad: bool = False) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=DEVICE, requires_grad=grad)


def milliseconds(call: Callable[[], Any]) -> float:
    """On a GPU, the median by events, with the L2 cache cleared before each call."""
    if not REHEARSAL:
        return triton.testing.do_bench(call, warmup=20, rep=100, return_mode="median")
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def race(
    job: Job, contenders: Mapping[str, Callable[[], Tensor]], needed: Collection[str]
) -> dict[str, float]:
    """One that cannot run is left out, unless it is `needed`. Disagreeing is an error."""
    warnings.filterwarnings("error", "attnfuse")  # a fallback must not be timed as the kernel
    name = "interpreter" if REHEARSAL else torch.cuda.get_device_name()
    job.record(device=name, torch=torch.__version__, triton=triton.__version__)
    expected, failures = None, {}
    for who, call in contenders.items():
        try:
            found = call().detach()
            expected = found.float() if expected is None else expected
            error = (found.reshape(expected.shape) - expected).norm() / expected.norm()
            if not error <= _TOLERANCE[found.dtype]:
                failures[who] = f"it is off by {error:.2g} of the norm"
                job.record(error=f"{who} disagrees with {next(iter(contenders))}")
        except Exception as problem:
            failures[who] = f"{type(problem).__name__}: {str(problem)[:300]}"
            if who in needed:
                raise
        job.record(left_out=failures)
    if failures.keys() & needed:
        raise AssertionError(failures)
    job.wait_until_alone()
    times: dict[str, float] = {}
    for who in [who for who in contenders if who not in failures]:
        times[who] = milliseconds(contenders[who])
        job.record(milliseconds=times)
    return times


def differentiated(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """The result, or if the inputs want gradients, a backward pass too and the keys' gradient."""
    out = function(*inputs)
    return torch.autograd.grad(out, inputs, out.detach())[1] if out.requires_grad else out
