"""A result is a view, and a written tensor's version moves, exactly when eager's does."""

import pytest
import torch
import torch.nn.functional as F

from tests.invariants.calls import attend, both_backends, learnt, qkv, sites_if_equal


@pytest.mark.parametrize(
    "function",
    [
        attend,
        F.scaled_dot_product_attention,
        lambda *x: attend(*x).transpose(1, 2).contiguous(),
        lambda *x: attend(*x).mT.clone(),
        lambda *x: attend(*x).mT,
    ],
    ids=["matmul", "SDPA", "contiguous", "permuted copy", "a view"],
)
@pytest.mark.parametrize("grad", [False, True])
def test_the_result_is_a_view_only_if_eagers_is(function, grad):
    args = qkv(grad=grad)
    found = torch.compile(lambda *x: function(*x), backend="attnfuse_eager")(*args)
    assert found._is_view() == function(*args)._is_view()


@both_backends
def test_a_result_made_under_no_grad_takes_a_learnt_term_in_place(backend):
    def function(q, k, v, shift):
        with torch.no_grad():
            out = attend(q, k, v).transpose(1, 2).contiguous()
        return out.add_(shift)

    assert sites_if_equal(function, lambda: (*qkv(), learnt(8)), backend=backend) == 1


@both_backends
def test_autograd_notices_a_write_to_a_cache_that_it_saved(backend):
    def step(q, cache, position):
        return attend(q, cache.index_copy_(1, position, q), cache)

    cache = torch.randn(2, 9, 8)
    earlier = (learnt() * cache).sum()
    torch.compile(step, backend=backend)(torch.randn(2, 1, 8), cache, torch.tensor([4]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        earlier.backward()


def test_queries_chosen_by_a_mask_keep_eagers_strides():
    def function(q, k, v, chosen):
        return attend(q[:, :, chosen], k, v)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert sites_if_equal(function, lambda: (*qkv(), torch.arange(10) % 3 == 0)) == 1


@pytest.mark.parametrize("change", [lambda x: x.unsqueeze_(0), torch.Tensor.t_], ids=["rank", "t"])
def test_a_masks_shape_is_changed_in_place(change):
    def function(q, k, v, noise):
        mask = noise > 0.5
        row = mask[1]
        change(mask)
        return (q @ k.mT + row).masked_fill(mask, -1e4).softmax(-1) @ v

    assert sites_if_equal(function, lambda: (*qkv(), torch.randn(10, 10))) == 1
