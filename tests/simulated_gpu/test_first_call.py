"""A program's first launch is compared with the reference, and a planted miscompile is found."""

import re

import pytest
import torch

from tests.simulated_gpu import CAPABILITY

if CAPABILITY < 80:
    pytest.skip("they need a simulated GPU that has our kernels", allow_module_level=True)

from triton.backends.nvidia.driver import CudaUtils

from attnfuse.ir import recurrence as definition
from attnfuse.kernels import reference
from attnfuse.kernels.triton.device import backward, forward, recurrence
from attnfuse.runtime import call_cache, first_call, ops
from attnfuse.runtime.recurrence import carried
from tests.kernels import programs, test_gradients
from tests.kernels.programs import F16, Shape, assert_accurate

DEVICE = torch.device("cuda" if torch.version.cuda else "cpu")
NAMED = r"wrong result on simulated sm_\d+ with torch [\d.]+.*triton [\d.]+"
WRONG = f"running unfused.*{NAMED}"


def case(keys=150):
    return programs.causal(Shape(70, keys, batch=3, size=32, dtype=F16))


def restart():
    """As a new process finds things."""
    call_cache.clear()
    first_call._verdict.cache_clear()
    for kernel in (
        forward.attend,
        backward.row_gradients,
        backward.key_gradients,
        recurrence.carry,
    ):
        kernel.device_caches.clear()


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "triton")
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path))
    restart()
    yield tmp_path
    restart()


@pytest.fixture
def comparisons(monkeypatch):
    found, attention = [], reference.attention
    monkeypatch.setattr(reference, "attention", lambda *a: (found.append(a), attention(*a))[1])
    return found


def miscompile(monkeypatch, kernel):
    """As the binary is loaded, each of its exponentials becomes an absolute value."""
    utils = CudaUtils()
    load = utils.load_binary

    def load_wrongly(name, ptx, *rest):
        if name == kernel:
            ptx, count = re.subn(rb"\bex2\.approx", b"abs", ptx.replace(b".ftz.f32", b".f32"))
            assert count
        return load(name, ptx, *rest)

    monkeypatch.setattr(utils, "load_binary", load_wrongly)


def test_a_pass_is_remembered_between_processes(cache, comparisons):
    case().check(DEVICE)
    case(keys=151).check(DEVICE)
    assert len(comparisons) == len(list(cache.glob("checked-*"))) == 1
    restart()
    case().check(DEVICE)
    assert len(comparisons) == 1


def test_a_wrong_forward_warns_and_falls_back(monkeypatch, cache):
    miscompile(monkeypatch, "attend")
    with pytest.warns(RuntimeWarning, match=WRONG) as caught:
        for keys in (150, 150, 151):
            case(keys).check(DEVICE)
    assert len(caught) == 1 and not list(cache.glob("checked-*"))


def test_without_the_comparison_the_planted_fault_is_a_wrong_answer(monkeypatch):
    miscompile(monkeypatch, "attend")
    monkeypatch.setattr(first_call, "checking", lambda kernel, *_: kernel)
    with pytest.raises(AssertionError, match="the result"):
        case().check(DEVICE)


@pytest.mark.parametrize("kernel", ["row_gradients", "key_gradients"])
def test_a_wrong_backward_warns_and_falls_back(kernel, monkeypatch, cache):
    miscompile(monkeypatch, kernel)
    with pytest.warns(RuntimeWarning, match=WRONG):
        test_gradients.check(case(), DEVICE)
    assert len(list(cache.glob("checked-*"))) == 1  # that of the forward pass


@pytest.mark.parametrize("reverse", [False, True])
def test_a_wrong_recurrence_warns_and_falls_back(reverse, monkeypatch, cache):
    given, mode = (*torch.randn(3, 3, 50, 16), -torch.rand(3, 50, 1)), definition.Mode(reverse)
    expected = definition.reference(definition.Sequences(*given, None), mode).out
    inputs = definition.Sequences(*(x.to(DEVICE) for x in given), None)
    with monkeypatch.context() as planted, pytest.warns(RuntimeWarning, match=NAMED):
        miscompile(planted, "carry")
        torch.testing.assert_close(carried(inputs, mode).out.cpu(), expected)
    assert not list(cache.glob("checked-*"))
    restart()
    carried(inputs, mode)
    assert list(cache.glob("checked-*"))


def test_a_call_on_zeros_proves_nothing(cache):
    empty = case()
    empty.tensors["v"].zero_()
    empty.check(DEVICE)
    assert not list(cache.glob("checked-*"))
    case().check(DEVICE)
    assert list(cache.glob("checked-*"))


def test_the_random_generator_is_left_alone():
    before = torch.get_rng_state()
    test_gradients.check(case(), DEVICE)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.skipif(DEVICE.type == "cpu", reason="only a CUDA build has graphs")
def test_nothing_is_compared_during_a_capture(comparisons):
    one, graph = case(), torch.cuda.CUDAGraph()
    arguments = one.arguments(DEVICE)
    with torch.cuda.graph(graph):
        out, _ = ops.attention_with_stats(*arguments)
    graph.replay()
    assert not comparisons
    assert_accurate(out.cpu(), one.dense(**one.doubled()), one.dense(**one.tensors))


@pytest.mark.skipif(DEVICE.type == "cpu", reason="only a CUDA build has graphs")
def test_the_reference_refuses_a_capture_and_says_why(monkeypatch):
    miscompile(monkeypatch, "attend")
    arguments = case().arguments(DEVICE)
    with pytest.warns(RuntimeWarning, match=WRONG):
        ops.attention_with_stats(*arguments)
    with (
        pytest.raises(RuntimeError, match=r"wrong result.*without CUDA graphs"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        ops.attention_with_stats(*arguments)
