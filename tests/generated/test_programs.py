"""Random programs, compiled and compared with eager."""

import copy
import warnings
from collections import Counter

import pytest
import torch
from hypothesis import assume, given
from torch._inductor.exc import InductorError

from attnfuse.runtime import launch
from tests.compare import agree, gradients
from tests.generated.budget import batches, examples
from tests.generated.sources import sources


def runs_in_eager(source):
    """An in-place step can spoil what backward has saved."""
    args = copy.deepcopy(list(source.inputs.values()))
    leaves = [x.requires_grad_() for x in args if x.is_floating_point()]
    try:
        gradients(source.function()(*args), leaves)
    except RuntimeError as error:
        assert "inplace" in str(error)
        return False
    return True


def defeats_inductor_alone(source):
    torch.compiler.reset()
    settings = {"grad": source.grad, "dynamic": source.dynamic}
    try:
        agree(source.function(), *source.inputs.values(), backend="inductor", **settings)
    except InductorError:
        return True
    return False


def check_programs(kernel, backend, budget, monkeypatch, least=0.9):
    """Our kernels must run at least the share `least` of the programs that may be fused."""
    monkeypatch.setenv("ATTNFUSE_KERNEL", kernel)
    launches, attention, legal = [], launch.attention, Counter()
    monkeypatch.setattr(launch, "attention", lambda *a: launches.append(1) or attention(*a))

    @budget
    @given(sources())
    def check(source):
        assume(not source.grad or runs_in_eager(source))
        torch.compiler.reset()
        launches.clear()
        settings = {"backend": backend, "grad": source.grad, "dynamic": source.dynamic}
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "attnfuse")  # an internal error, or a fallback
            try:
                agree(source.function(), *source.inputs.values(), **settings)
            except InductorError:
                assume(not defeats_inductor_alone(source))
                raise
        if source.legal:
            legal[bool(launches)] += 1

    check()
    assert legal[True] >= least * legal.total() > 0


@batches(long=40)
def test_on_the_reference(batch, monkeypatch):
    check_programs("reference", "attnfuse_eager", examples(100, 250), monkeypatch)


@batches(long=10)
def test_where_pytorchs_kernel_is_preferred(batch, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_PREFER", "pytorch")
    check_programs("reference", "attnfuse_eager", examples(40, 250), monkeypatch, least=0.4)


@batches(long=20)
def test_on_the_cpu_kernels_with_inductor(batch, monkeypatch):
    check_programs("cpu", "attnfuse", examples(8, 25), monkeypatch)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs Triton's interpreter")
@batches(long=4)
def test_on_triton(batch, monkeypatch):
    pytest.importorskip("triton")
    check_programs("triton", "attnfuse_eager", examples(8, 25), monkeypatch)
