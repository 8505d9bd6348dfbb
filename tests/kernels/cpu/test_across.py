"""Decoding from caches whose keys, and not whose features, lie side by side."""

import math

import pytest
import torch

from tests.kernels import programs, test_gradients
from tests.kernels.cpu.workloads import CPU
from tests.kernels.programs import BF16, F32, Shape, keys_innermost


@pytest.mark.parametrize("group", [1, 3, 6])
@pytest.mark.parametrize("keys", [2, 17, 64, 195])
def test_any_number_of_rows_and_keys(group, keys):
    shape = Shape(2, keys, heads=2, group=group, size=141, value_size=21)
    keys_innermost(programs.window(shape, width=100)).check(CPU)


@pytest.mark.parametrize("page", [5, 16, 32])
def test_pages(page):
    keys_innermost(programs.paged(Shape(1, 203, batch=2, heads=2), page)).check(CPU)


@pytest.mark.parametrize("names", ["k", "v"])
def test_one_side_of_an_fp8_cache(names):
    keys_innermost(programs.fp8(Shape(1, 131, size=32, dtype=BF16)), names).check(CPU)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_stale_nans_outside_the_window(dtype):
    case = keys_innermost(programs.window(Shape(1, 195, dtype=dtype), width=100))
    expected = case.run(CPU)
    for name in "kv":
        case.tensors[name][:, :, :95] = math.nan
    assert torch.equal(case.run(CPU), expected)


def test_backward_repeats_huge_scores():
    case = keys_innermost(programs.causal(Shape(3, 131, size=64)))
    for name in "qk":
        case.tensors[name] *= 1e4
    test_gradients.check(case, CPU, ["v"])
