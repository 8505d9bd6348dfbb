"""A narrow product that is only reduced runs on the kernels, with no values."""

import math

import pytest
import torch
import torch.nn.functional as F

import attnfuse
from tests.compare import assert_same
from tests.passes.blocks.programs import SMALL, future, inputs_for, scores
from tests.passes.blocks.test_blocks import check, compiled
from tests.probes import fused, ops_run


def cross_entropy(x, w, labels):
    return F.cross_entropy(F.linear(x, w).flatten(0, 1), labels.flatten())


def capped_with_weights_and_a_z_loss(x, w, labels):
    z = 30 * torch.tanh(F.linear(x, w).float() / 30).flatten(0, 1)
    weights = torch.linspace(0.5, 2, len(w), device=x.device)
    return F.cross_entropy(z, labels.flatten(), weights, reduction="sum") + z.logsumexp(-1).mean()


def log_probabilities_and_entropy(x, w, labels):
    logp = (x @ w.T / 0.7).log_softmax(-1)
    return logp.gather(-1, labels.clamp(min=0)[..., None])[..., 0], -(logp.exp() * logp).sum(-1)


def clip(a, b):
    s, index = a @ b.T * 3, torch.arange(len(a), device=a.device)
    return F.cross_entropy(s, index) + F.cross_entropy(s.T, index)


def siglip(a, b):
    signs = 2 * torch.eye(len(a), device=a.device) - 1
    return -F.logsigmoid(signs * (a @ b.T - 2)).sum() / len(a)


def max_sim(q, k):
    return torch.einsum("ald,btd->ablt", q[0], k[1]).amax(-1).sum(-1)


def sinkhorn(a, b):
    cost, g = torch.cdist(a, b).square(), a.new_zeros(len(b))
    for _ in range(2):
        f = -(g - cost).logsumexp(1)
        g = -(f[:, None] - cost).logsumexp(0)
    return f, g


def importance_of_keys(q, k):
    return scores(q, k).masked_fill(future(q), -math.inf).softmax(-1).sum(-2)


CALLS = {
    cross_entropy: 1,
    capped_with_weights_and_a_z_loss: 1,
    log_probabilities_and_entropy: 1,
    clip: 2,
    siglip: 1,
    max_sim: 1,
    sinkhorn: 4,
    importance_of_keys: 2,
}


def kernel_calls(function, args, **settings):
    run = compiled(function, **settings)
    assert check(run, function, args) == 0
    with ops_run() as names:
        run(*args)
    return fused(names)


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", CALLS, ids=lambda f: f.__name__)
def test_it_trains(function, dynamic, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    assert kernel_calls(function, inputs_for(function), dynamic=dynamic) == CALLS[function]


def test_a_loss_trains_on_each_kernel(kernel, device):
    function = log_probabilities_and_entropy
    assert kernel_calls(function, [x.to(device) for x in inputs_for(function)]) == 1


def test_a_loss_near_zero_keeps_its_digits():
    x, w, labels = inputs_for(cross_entropy)
    labels = labels.clamp(min=0)
    x, w = F.normalize(w, dim=-1)[labels] * 200, F.normalize(w, dim=-1)
    found, expected = compiled(cross_entropy)(x, w, labels), cross_entropy(x, w, labels)
    assert 0 <= found < 1e-4
    torch.testing.assert_close(found, expected, rtol=1e-2, atol=1e-9)


@pytest.mark.parametrize("width", [16, 300])
def test_a_label_out_of_range_raises(width):
    x, w, labels = torch.randn(2, 96, width), torch.randn(700, width), torch.full((2, 96), 700)
    with pytest.raises(IndexError):
        compiled(cross_entropy)(x, w, labels)


def test_a_label_under_a_finite_mask_gives_that_number():
    def function(x, w, labels):
        logits = F.linear(x, w).masked_fill(torch.arange(len(w)) >= 128, -1e4)
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")

    args = inputs_for(function)
    assert_same(compiled(function)(*args), function(*args))


def test_a_small_classifier_is_left_as_it_is():
    args = inputs_for(cross_entropy)
    report = attnfuse.explain(cross_entropy)(*args)
    assert not report.sites and not report.blocks
    assert len(attnfuse.explain(cross_entropy, **SMALL)(*args).sites) == 1
