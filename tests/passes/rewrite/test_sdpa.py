"""Sending a site to PyTorch's kernel changes neither its meaning nor its dtype."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.compare import agree
from tests.kernels.programs import assert_accurate
from tests.passes.recognise.spellings import attend, offsets
from tests.runtime.test_choices import PYTORCH, kernels_run

ON_SDPA = 0, 1, 0


def test_products_that_autocast_leaves_alone_stay_in_float32():
    def function(q, k, v):
        with torch.autocast("cpu"):
            weights = (q[..., None, :] * k[..., None, :, :]).sum(-1).softmax(-1)
            return (weights[..., None] * v[..., None, :, :]).sum(-2)

    assert kernels_run(agree(function, *torch.randn(3, 2, 3, 40, 16), options=PYTORCH)) == ON_SDPA


@pytest.mark.parametrize("grad", [False, True])
def test_the_users_own_call_stays_under_autocast(grad):
    def function(q, k, v):
        with torch.autocast("cpu"):
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    args = [torch.randn(2, 3, 40, 16) for _ in "qkv"]
    assert kernels_run(agree(function, *args, options=PYTORCH, grad=grad)) == ON_SDPA


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("length", [8, 70])
@pytest.mark.parametrize("spoilt, place", [(0, 3), (1, 0), (1, 5)])
def test_a_model_that_has_diverged_does_not_look_healthy(dtype, length, spoilt, place):
    def function(q, k, v):
        return attend((q @ k.mT / 4).masked_fill(offsets(q, k) > 0, -math.inf), v)

    args = [torch.randn(2, 3, length, 16).to(dtype) for _ in "qkv"]
    args[spoilt][:, :, place] = math.nan
    assert kernels_run(agree(function, *args, options=PYTORCH)) == ON_SDPA


def test_a_few_large_keys_do_not_cost_the_others_their_digits():
    def function(q, k, v):
        return attend(q @ k.mT, v)

    q, k, v = torch.randn(3, 1, 2, 64, 16)
    q[..., 0], q[..., 1], k[..., 0], k[..., :4, 1] = 0, 1, 1000, -4000
    q, k, v = (x.bfloat16().requires_grad_() for x in (q, k, v))
    found = torch.compile(function, backend="attnfuse_eager", options=PYTORCH)(q, k, v)
    assert_accurate(found, function(q.double(), k.double(), v.double()), function(q, k, v))
