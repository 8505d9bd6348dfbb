"""Passes over the same scores see the same bits."""

import pytest
import torch

from tests.compare import assert_same


def qkv(queries, keys, dtype=torch.float32):
    return [torch.randn(2, 2, n, 64).to(dtype) for n in (queries, keys, keys)]


def fused_whole(function):
    return torch.compile(function, backend="attnfuse_eager", options={"strict": True})


@pytest.mark.parametrize("dim", [-1, -2])
def test_no_score_lies_below_the_minimum(kernel, device, dim):
    def function(q, k, v):
        scores = q @ k.mT / 4
        low, high = scores.amin(dim, keepdim=True), scores.amax(dim, keepdim=True)
        return ((scores - low) / (high - low)).sqrt() @ v

    with device:
        args = qkv(3, 200)
    torch.testing.assert_close(fused_whole(function)(*args), function(*args), atol=1e-3, rtol=1e-3)


def test_scores_are_rounded_as_their_minimum_was(kernel, device):
    def function(q, k, v):
        scores = q @ k.mT / 4
        return (scores - scores.amin(-1, keepdim=True)).add(1e-6).log() @ v

    with device:
        args = qkv(20, 70, torch.bfloat16)
    found, expected = fused_whole(function)(*args).float(), function(*args).float()
    assert (found - expected).norm() < 0.02 * expected.norm()


def test_a_weight_of_one_is_one_in_a_second_pass(kernel, device):
    def function(q, k, v):
        weights = (q @ k.mT / 3).softmax(-1)
        return weights @ v, weights.sum(-2)

    with device:
        q, k, v = qkv(3, 300)
    args = q * 100, k * 100, v
    assert_same(fused_whole(function)(*args), function(*args))
