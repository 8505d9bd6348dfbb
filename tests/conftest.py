"""Fixtures that isolate each test, and run it on each lowering, on the device that suits it."""

import importlib.util
import itertools
import os
import typing
import warnings

import pytest
import torch

from tests import simulated_gpu

simulated_gpu.install()
# Triton reads this when it is imported, and one process cannot both interpret and compile.
if not torch.cuda.is_available() and not simulated_gpu.CAPABILITY:
    os.environ["TRITON_INTERPRET"] = "1"

importlib.import_module("attnfuse")  # registers the backends where the package is not installed
HAS_TRITON = importlib.util.find_spec("triton") is not None
if HAS_TRITON and os.environ.get("TRITON_INTERPRET") == "1":
    from tests import interpreter

    interpreter.install()

_TRITON = pytest.mark.skipif(not HAS_TRITON, reason="triton is not installed")
collect_ignore = [] if HAS_TRITON else ["kernels/triton"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    from torch._dynamo.utils import counters  # it imports Triton

    torch.compiler.reset()
    counters.clear()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def no_unasked_fallback(monkeypatch):
    """Running on the reference, or an internal error, fails any test that does not expect it."""
    from attnfuse.runtime import lowerings

    monkeypatch.setattr(lowerings, "_warned", set())  # or only the first test would be warned
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "attnfuse: (running unfused|an internal error)")
        yield


@pytest.fixture(scope="session")
def ours_run_by_default():
    from attnfuse.ir.work import Work
    from attnfuse.runtime import choices

    calls = itertools.product((torch.float32, torch.bfloat16), typing.get_args(Work))
    return all(choices.choose("measured", torch.device("cpu"), *call).is_ours for call in calls)


@pytest.fixture(autouse=True)
def default_preference(ours_run_by_default, monkeypatch):
    """Tests get users' settings, except on a CPU where those would pass our kernels by."""
    if not ours_run_by_default:
        monkeypatch.setenv("ATTNFUSE_PREFER", "attnfuse")


@pytest.fixture(params=["attnfuse", "pytorch"])
def preference(request, default_preference, monkeypatch):
    """Both routes. "pytorch" is what every GPU and every Arm CPU takes by default."""
    monkeypatch.setenv("ATTNFUSE_PREFER", request.param)
    return request.param


@pytest.fixture(params=["reference", "cpu", pytest.param("triton", marks=_TRITON)])
def kernel(request, monkeypatch):
    """The name of the lowering that every op takes during the test."""
    monkeypatch.setenv("ATTNFUSE_KERNEL", request.param)
    return request.param


@pytest.fixture
def device(kernel):
    compiled = kernel == "triton" and os.environ.get("TRITON_INTERPRET") != "1"
    return torch.device("cuda" if compiled and torch.cuda.is_available() else "cpu")
