"""An identity on floats is used only where it holds for NaN, infinity and saturation too."""

import pytest
import torch

from tests.invariants.calls import attend, hidden, learnt, qkv, sites_if_equal


def steep(scale=5.0):
    return [(x * scale).requires_grad_() for x in qkv()[:1]] + qkv(grad=True)[1:]


@pytest.mark.parametrize("weigh", [torch.exp, lambda scores: scores.softmax(-1)], ids=["exp", "p"])
def test_a_row_that_a_masked_key_saturates_is_normalised_again(weigh, kernel, device):
    def function(q, k, v):
        weights = weigh(q @ k.mT) * ~hidden()
        return weights / weights.sum(-1, keepdim=True) @ v

    with device:
        assert sites_if_equal(function, lambda: steep(3.0)) >= 1


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "mask", [lambda p, given: p.tril(), lambda p, given: p * given], ids=["tril", "a tensor"]
)
def test_keys_that_are_masked_after_exp_do_not_set_the_maximum(mask, grad):
    def function(q, k, v, given):
        position = torch.arange(150)
        weights = mask((q @ k.mT / 4 + (position - position[:, None]) * 0.55 - 20).exp(), given)
        return weights @ v / weights.sum(-1, keepdim=True)

    assert sites_if_equal(function, lambda: (*qkv(150, grad), (~hidden(150)).float())) >= 1


@pytest.mark.parametrize("padding", [100.0, torch.nan])
def test_padding_that_is_masked_after_exp_and_then_divided(padding):
    def function(q, k, v, divisor):
        weights = (q @ k.mT).exp().masked_fill(torch.arange(10) >= 7, 0) / divisor
        return weights / weights.sum(-1, keepdim=True) @ v

    q, k, v = qkv()
    args = q, k.index_fill(2, torch.arange(7, 10), padding), v, torch.rand(10) + 1
    found = torch.compile(function, backend="attnfuse_eager", options={"strict": True})(*args)
    torch.testing.assert_close(found, function(*args))


def lonely():
    """Node 2 has no edges."""
    return *qkv(), (~hidden()).float().index_fill(0, torch.tensor([2]), 0)


@pytest.mark.parametrize(
    "then", [lambda s: s + torch.arange(150) / 64, lambda s: s / 16], ids=["a bias", "a scale"]
)
def test_a_later_fill_uncovers_keys_that_were_hidden(then, kernel, device):
    def function(q, k, v):
        scores = (q @ k.mT).masked_fill(hidden(150), -torch.inf)
        return then(scores.masked_fill(torch.arange(150) % 4 < 3, -1024.0)).softmax(-1) @ v

    with device:
        assert sites_if_equal(function, lambda: qkv(150, grad=True)) == 1


def test_nan_that_a_factor_makes_is_cleared():
    def function(q, k, v, edges):
        weights = (q @ k.mT).softmax(-1) * edges / edges.sum(-1, keepdim=True)
        return weights.nan_to_num() @ v

    assert sites_if_equal(function, lonely) == 2  # one finds the rows that are NaN


def test_an_infinite_factor_stays_under_its_mask():
    def function(q, k, v, edges):
        weights = (q @ k.mT).softmax(-1) / edges.sum(-1, keepdim=True)
        return torch.where(edges > 0, weights, 0) @ v

    assert sites_if_equal(function, lonely) == 1


def test_a_shift_that_differs_by_key_is_no_statistic():
    def function(q, k, v, prior):
        scores = q @ k.mT
        return (scores - (scores.logsumexp(-1, keepdim=True) + prior)).exp() @ v

    assert sites_if_equal(function, lambda: (*qkv(), torch.randn(10))) == 2


def test_a_scale_that_keeps_a_product_in_range_stays_where_it_is():
    def function(*vast):
        return attend(*(x * 1e-20 for x in vast))

    assert sites_if_equal(function, lambda: [x * 1e20 for x in qkv()]) == 1


def test_a_scale_in_a_tensor_may_keep_a_product_in_range_too():
    def function(q, k, v, scale):
        return attend(q * scale, k * scale, v)

    def make():
        q, k, v = qkv()
        return q * 1e20, k * 1e20, v, torch.tensor(1e-20)

    assert sites_if_equal(function, make) == 1


def test_a_symbolic_int32_wraps_round():
    def function(q, k, v, seed):
        hashed = (torch.arange(10, dtype=torch.int32) + seed + seed) % 7
        return (q @ k.mT).masked_fill(hashed < 3, -torch.inf).softmax(-1) @ v

    compiled = torch.compile(function, backend="attnfuse_eager", options={"strict": True})
    args = qkv()
    for seed in (3, 4, 2**30 + 5):
        torch.testing.assert_close(compiled(*args, seed), function(*args, seed))


@pytest.mark.parametrize("test", ["eq_", "ne_", "lt_", "ge_"])
def test_a_comparison_in_place_keeps_its_dtype(test):
    def function(q, k, v, kept):
        return (q @ k.mT - 3 * getattr(kept * kept[:, None], test)(0)).softmax(-1) @ v

    assert sites_if_equal(function, lambda: (*qkv(), torch.arange(10.0) - 4)) == 1


@pytest.mark.parametrize("start", [2**62 + 1, -(2**62) - 1])
def test_positions_near_the_ends_of_int64(start, kernel, device):
    def function(q, k, v, start):
        position = start + torch.arange(10)
        return (q @ k.mT).masked_fill(position > position[:, None], -torch.inf).softmax(-1) @ v

    with device:
        assert sites_if_equal(function, lambda: (*qkv(), torch.tensor(start))) == 1


@pytest.mark.parametrize("order", [torch.gt, torch.le, lambda x, y: x.clamp(min=y) & ~y])
def test_booleans_are_ordered(order):
    def function(q, k, v, is_text):
        return (q @ k.mT).masked_fill(order(is_text, is_text[:, None]), -1e4).softmax(-1) @ v

    assert sites_if_equal(function, lambda: (*qkv(), torch.randn(10) > 0)) == 1


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_the_default_dtype_is_not_assumed(dtype, kernel, device):
    def function(q, k, v, gain):
        block = torch.arange(130) // 40
        return (q @ k.mT * gain).masked_fill(block != block[:, None], -torch.inf).softmax(-1) @ v

    torch.set_default_dtype(dtype)
    try:
        with device:
            assert sites_if_equal(function, lambda: [x.float() for x in (*qkv(130), learnt())]) == 1
    finally:
        torch.set_default_dtype(torch.float32)
