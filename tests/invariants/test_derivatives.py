"""A derivative is simplified only where the term that is dropped lies below rounding."""

import pytest
import torch

from tests.invariants.calls import qkv, sites_if_equal


def test_a_confident_mistake_still_has_a_gradient(kernel, device):
    def function(q, k, labels):
        return -((q @ k.mT).softmax(-1) @ labels)[:, 1].log()

    def make():
        return torch.tensor([[20.0, 0]], requires_grad=True), torch.eye(2), torch.eye(2)

    with device:
        assert sites_if_equal(function, make) == 1


def relative_error_of_the_queries_gradient(function):
    """In bfloat16, where keys and values share an offset, as after a bias."""

    def gradient(dtype):
        torch.manual_seed(0)
        q, k, v, seed = torch.randn(4, 2, 3, 70, 64).bfloat16()
        q, k, v = (x.to(dtype).requires_grad_() for x in (q * 0.1, k + 20, v + 1))
        run = function if dtype == torch.bfloat16 else getattr(function, "__wrapped__", function)
        return torch.autograd.grad(run(q, k, v), q, seed.to(dtype))[0].double()

    exact = gradient(torch.float64)
    return (gradient(torch.bfloat16) - exact).norm() / exact.norm()


@pytest.mark.parametrize("diagonal", [1, 70], ids=["causal", "unmasked"])
def test_an_offset_of_the_keys_costs_the_queries_no_digits(preference, diagonal):
    def function(q, k, v):
        scores = q @ k.mT / 4
        if diagonal < 70:
            scores = scores.masked_fill(torch.ones(70, 70).triu(diagonal).bool(), -torch.inf)
        return scores.softmax(-1) @ v

    compiled = torch.compile(function, backend="attnfuse_eager", options={"strict": True})
    ours, eager = map(relative_error_of_the_queries_gradient, (compiled, function))
    assert ours < 2 * eager


def test_nor_does_it_by_name_in_transformers():
    from attnfuse.hf import attention

    def by_name(q, k, v):
        return attention.attend(torch.nn.Module(), q, k, v, scaling=0.25)[0].transpose(1, 2)

    def plain(q, k, v):
        return (q @ k.mT / 4).softmax(-1) @ v

    by_name.__wrapped__ = plain
    ours, eager = map(relative_error_of_the_queries_gradient, (by_name, plain))
    assert ours < 2 * eager


@pytest.mark.parametrize(
    "largest",
    [lambda s: s.max(-1, keepdim=True).values, lambda s: s.amax(-1, keepdim=True)],
    ids=["the first", "all"],
)
def test_equal_maxima_share_a_gradient_as_in_eager(largest):
    def function(q, k, v):
        scores = q @ k.mT / 4
        return scores.softmax(-1) @ v + largest(scores)

    def make():
        q, k, v = (x.round() for x in qkv(70))  # so that eager's equal scores are equal
        k[:, :, 40:] = k[:, :, 40:41]
        return [x.requires_grad_() for x in (q, k, v)]

    assert sites_if_equal(function, make) == 1
