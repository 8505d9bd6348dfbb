"""Linear layers: our product for a few rows, and PyTorch's by a table for more."""

import math

import pytest
import torch
import torch.nn.functional as F

from attnfuse.compat import onednn
from attnfuse.kernels.cpu import compiler, isa, tape
from attnfuse.kernels.cpu import linear as few_rows
from attnfuse.kernels.lowering import Unavailable
from attnfuse.runtime import call_cache, linear
from tests.probes import largest_allocation, ops_run

each_dtype = pytest.mark.parametrize("dtype", few_rows.FLOAT_DTYPES, ids=str)
each_orientation = pytest.mark.parametrize("transposed", [False, True])


@pytest.fixture(autouse=True)
def no_earlier_choices():
    call_cache.clear()
    yield
    call_cache.clear()


def weight(outputs, inputs, dtype, transposed=False):
    """A view, with NaN all round it."""
    shape = (inputs, outputs) if transposed else (outputs, inputs)
    view = torch.full([n + 2 for n in shape], math.nan, dtype=dtype)[1:-1, 1:-1].normal_()
    return view.T if transposed else view


def assert_rounded_once(found, x, weight, bias):
    exact = F.linear(x.double(), weight.double(), None if bias is None else bias.double())
    assert found.dtype == x.dtype and found.is_contiguous()
    bounds = {"rtol": torch.finfo(x.dtype).eps * 0.51, "atol": 2e-7 * x.shape[-1] + 1e-6}
    torch.testing.assert_close(found.double(), exact, **bounds)


def check_few_rows(dtype, transposed):
    for rows, inputs in [(1, 1), (1, 576), (2, 31), (3, 200), (7, 64), (16, 333)]:
        x = torch.randn(inputs, 1, rows).to(dtype).permute(2, 1, 0)
        weights = [weight(outputs, inputs, dtype, transposed) for outputs in (67, 2, 128)]
        biases = [torch.randn(67).to(dtype), None, torch.randn(128).to(dtype)]
        with ops_run() as names:
            results = linear.apply_all(x, weights, biases)
        assert not names["aten::linear"]
        for found, *layer in zip(results, weights, biases, strict=True):
            assert_rounded_once(found, x, *layer)


@each_dtype
@each_orientation
@pytest.mark.parametrize("instructions", isa.supported())
def test_a_few_rows_are_summed_in_float32(dtype, transposed, instructions, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", instructions)
    check_few_rows(dtype, transposed)


@each_orientation
def test_threads_share_the_work(transposed, monkeypatch):
    x, weights = torch.randn(5, 700), [weight(n, 700, torch.float32, transposed) for n in (900, 1)]
    for threads in (2, 3, 7):
        monkeypatch.setattr(few_rows.runtime, "thread_count", lambda: threads)  # noqa: B023
        for found, layer in zip(linear.apply_all(x, weights, [None, None]), weights):
            assert_rounded_once(found, x, layer, None)


@each_dtype
@each_orientation
def test_a_row_does_not_depend_on_the_others(dtype, transposed):
    x, layer = torch.randn(9, 300).to(dtype), weight(70, 300, dtype, transposed)
    x[0, 5] = math.nan
    together = linear.apply(x, layer, None)
    assert together[0].isnan().all()
    assert all(torch.equal(linear.apply(x[n], layer, None), together[n]) for n in range(1, 9))


@each_dtype
@each_orientation
def test_no_weight_is_copied(dtype, transposed):
    x, layer = torch.randn(4, 512).to(dtype), weight(512, 512, dtype, transposed)
    assert largest_allocation(lambda: linear.apply(x, layer, None)) <= x.nbytes


@each_dtype
@pytest.mark.parametrize("shape", [(0, 300), (65, 300), (2, 70, 300)])
@pytest.mark.parametrize("onednn_from", [1, math.inf])
def test_more_rows_go_to_pytorch(dtype, shape, onednn_from, monkeypatch):
    monkeypatch.setattr(linear, "onednn_from", lambda: onednn_from)
    monkeypatch.setattr(onednn, "multiplies", lambda dtype: False)
    monkeypatch.setattr(linear, "_WIDENED_AT_ONCE", 1)
    x, layer, bias = (torch.randn(size).to(dtype) for size in (shape, (600, 300), 600))
    with ops_run() as names:
        assert_rounded_once(linear.apply(x, layer, bias), x, layer, bias)
    is_onednn = dtype == torch.float32 and onednn_from == 1 and x.numel() > 0
    assert names["mkldnn::_linear_pointwise"] == is_onednn


@each_dtype
@each_orientation
@pytest.mark.parametrize("instructions", isa.supported())
def test_the_table_may_give_the_kernel_more_rows(dtype, transposed, instructions, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_CPU_ISA", instructions)
    monkeypatch.setattr(few_rows, "most_rows", lambda dtype: 64)
    for rows in (17, 47, 64):
        x, layer = torch.randn(rows, 333).to(dtype), weight(67, 333, dtype, transposed)
        with ops_run() as names:
            found = linear.apply(x, layer, None)
        assert names["aten::linear"] == transposed
        if not transposed:
            assert_rounded_once(found, x, layer, None)


def test_an_emulated_bfloat16_product_is_not_used(monkeypatch):
    monkeypatch.setattr(onednn, "multiplies", lambda dtype: True)
    monkeypatch.setattr(isa, "emulates_bf16", lambda: True)
    seen, stock = [], F.linear
    monkeypatch.setattr(F, "linear", lambda *args: seen.append(args[0].dtype) or stock(*args))
    linear.apply(torch.ones(100, 8).bfloat16(), torch.ones(4, 8).bfloat16(), None)
    assert seen == [torch.float32] and linear.differs_from_stock(torch.bfloat16, 100)


def test_bad_shapes_raise_as_in_pytorch():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        linear.linear(torch.ones(1, 8), torch.ones(4, 9), None)
    with pytest.raises(RuntimeError, match="dtype"):
        linear.linear(torch.ones(1, 8), torch.ones(4, 8).half(), None)
    with pytest.raises(ValueError, match="1 weights and 0 biases"):
        linear.linears(torch.ones(1, 8), [torch.ones(4, 8)], [])


def test_with_no_compiler_it_warns_and_is_right(monkeypatch):
    def refuse(*args):
        raise Unavailable("no C++ compiler was found")

    monkeypatch.setattr(compiler, "load", refuse)
    tape.entry.cache_clear()
    x, layer = torch.randn(1, 64), torch.randn(8, 64)
    with pytest.warns(RuntimeWarning, match="run on PyTorch's product, because no C"):
        assert_rounded_once(linear.apply(x, layer, None), x, layer, None)
