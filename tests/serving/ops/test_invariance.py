"""In batch-invariant mode a request's bits are the same alone, in any batch, on any threads."""

import pytest
import torch

from attnfuse import serving
from tests.serving.layers.test_mla import Latent
from tests.serving.oracle import BF16, F32, Batch, to

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def restore_threads(monkeypatch):
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def results(run, request, kernel):
    """The request's output in several companies and on several thread counts."""
    companies = [([], []), ([(19, 41)], [(1, 70)]), ([(1, 5)] * 2, [(30, 600)])]
    for threads in (1, 2, 5) if kernel == "cpu" else (1,):
        torch.set_num_threads(threads)
        for before, after in companies[: 2 if kernel == "triton" else None]:
            start = sum(queries for queries, _ in before)
            yield run((*before, request, *after))[start : start + request[0]]


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize(
    "own", [(1, 1300), pytest.param((21, 300), marks=pytest.mark.slow)], ids=str
)
def test_varlen(kernel, device, own, dtype):
    def run(lengths):
        call = to(device, Batch(lengths, dtype=dtype).paged())
        return serving.flash_attn_varlen_func(**call, causal=True)

    with serving.set_batch_invariant():
        first, *others = results(run, own, kernel)
    Batch((own,), dtype=dtype).check(first, causal=True)
    assert all(torch.equal(first, other) for other in others)


def test_mla(kernel, device):
    def run(lengths):
        torch.manual_seed(0)
        case = Latent(lengths, device)
        out = case.run()
        torch.testing.assert_close(out, case.expected(causal=True))
        return out

    with serving.set_batch_invariant():
        first, *others = results(run, (1, 150), kernel)
    assert all(torch.equal(first, other) for other in others)


def test_each_way_to_switch_the_mode_reaches_compiled_code(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "cpu")
    call = Batch(((1, 1300),)).paged()
    compiled = torch.compile(serving.flash_attn_varlen_func, backend="aot_eager", fullgraph=True)
    ordinary, whole = (compiled(**call, causal=True, num_splits=n) for n in (0, 1))
    assert not torch.equal(ordinary, whole)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert serving.is_batch_invariant() and torch.equal(compiled(**call, causal=True), whole)
    with serving.set_batch_invariant(False):
        assert torch.equal(compiled(**call, causal=True), ordinary)
    assert serving.is_batch_invariant()
