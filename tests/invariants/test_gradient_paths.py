"""The gradient takes the paths that it took in eager, or the site is left alone."""

import pytest
import torch
from torch._higher_order_ops import scan
from torch.autograd import forward_ad

import attnfuse
from tests.invariants.calls import attend, both_backends, hidden, learnt, qkv, sites_if_equal


def test_a_write_under_no_grad_passes_no_gradient_to_its_source():
    def function(q, k, v, bias, mask):
        mask = mask / 2
        with torch.no_grad():
            mask -= bias
        return (q @ k.mT + mask).softmax(-1) @ v

    def make():
        return *qkv(grad=True), learnt(10, 10), torch.randn(10, 10)

    assert sites_if_equal(function, make) == 1


def test_scores_made_under_no_grad_leave_the_result_without_a_gradient():
    def function(q, k, v):
        with torch.no_grad():
            scores = q @ k.mT
        return scores.softmax(-1) @ v

    assert sites_if_equal(function, lambda: (learnt(2, 2, 10, 8), *qkv()[1:])) == 1


def test_detach_in_place_cuts_the_tensor_and_not_its_earlier_views():
    def function(q, k, v):
        k = k / 2
        earlier = k[:, :]
        k.detach_()
        return attend(q, k, earlier)

    assert sites_if_equal(function, lambda: qkv(grad=True)) == 1


def test_a_scans_carry_needs_a_gradient_from_its_second_turn():
    def function(q, k, v, weights):
        def layer(x, weight):
            x = attend(x, k, v) @ weight
            return x, x.mean()

        return scan(layer, q, weights)[0]

    def make():
        return *qkv(), learnt(3, 8, 8)

    assert sites_if_equal(function, make, backend="attnfuse", fullgraph=True) >= 3


def test_a_region_that_is_called_twice_passes_gradients_on():
    @torch.compiler.nested_compile_region
    def layer(q, k, v):
        return (q @ k.transpose(-1, -2)).softmax(-1) @ v

    def function(q, k, v):
        return layer(layer(q, k, v), k, v) + q

    assert sites_if_equal(function, lambda: qkv(grad=True), backend="attnfuse") == 2


@pytest.mark.parametrize("step", [torch.mul, torch.div, lambda x, gain: x.square() * gain])
def test_a_slice_is_not_differentiated_at_the_masked_scores_beside_it(step, kernel, device):
    def function(q, k, v, gain):
        scores = (q @ k.mT).masked_fill(hidden(), -torch.inf)
        scores[..., :1] = step(scores[..., :1].clone(), gain)
        return scores.softmax(-1) @ v

    with device:
        assert sites_if_equal(function, lambda: (*qkv(grad=True), learnt())) == 1


def with_a_tangent(function, q, k, v):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(q, v)
        return forward_ad.unpack_dual(function(dual, k, v) + dual).tangent


@both_backends
def test_forward_mode_inside_the_graph(backend):
    assert sites_if_equal(lambda *x: with_a_tangent(attend, *x), qkv, backend=backend) == 0


@both_backends
def test_a_tangent_comes_from_outside_after_a_plain_call(backend):
    args, compiled = qkv(), torch.compile(attend, backend=backend)
    compiled(*args)
    torch.testing.assert_close(with_a_tangent(compiled, *args), with_a_tangent(attend, *args))


def test_forward_mode_is_the_reason_given():
    (site,) = attnfuse.explain(lambda *x: with_a_tangent(attend, *x))(*qkv()).left_alone
    assert "forward-mode" in site.reason
