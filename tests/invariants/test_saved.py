"""Backward reads nothing that eager would have let the user overwrite."""

import pytest
import torch
import torch.nn.functional as F

from attnfuse import serving
from tests.invariants.calls import attend, both_backends, hidden, learnt, qkv, sites_if_equal


def saved_by(function, *args, backend="attnfuse"):
    """The bytes of each storage that is saved, other than those of the arguments."""
    storages = {}

    def note(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    compiled = torch.compile(function, backend=backend)
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        compiled(*args)
    given = {x.untyped_storage().data_ptr() for x in args}
    return sorted(size for place, size in storages.items() if place not in given)


@both_backends
@pytest.mark.parametrize(
    "finish",
    [lambda x: x, lambda x: x.transpose(1, 2).contiguous(), lambda x: F.dropout(x * 1, 0.1, False)],
    ids=["as it is", "transposed", "behind steps that do nothing"],
)
def test_a_residual_is_added_to_the_result_in_place(finish, backend):
    def add(out, *args):
        out += 2.0

    function, make = (lambda *x: finish(attend(*x))), lambda: qkv(grad=True)
    assert sites_if_equal(function, make, then=add, backend=backend) == 1


@both_backends
def test_a_memory_is_updated_during_the_step(backend):
    def step(q, k, v, memory):
        keys, values = torch.cat([memory[0], k], 2), torch.cat([memory[1], v], 2)
        with torch.no_grad():
            memory[0], memory[1] = k, v
        return attend(q, keys, values)

    def make():
        return *qkv(grad=True), torch.stack(qkv()[:2])

    assert sites_if_equal(step, make, backend=backend) == 1


@both_backends
def test_a_mask_and_a_scaled_query_are_refilled_before_backward(backend):
    def function(q, k, v, mask, keep):
        return ((q * 0.5) @ k.mT + mask).masked_fill(~keep, -1e4).softmax(-1) @ v

    def refill(out, q, k, v, mask, keep):
        q.detach().zero_(), mask.normal_(), keep.logical_not_()

    def make():
        return *qkv(grad=True), torch.randn(10, 10), ~hidden()

    assert sites_if_equal(function, make, then=refill, backend=backend) == 1


@both_backends
def test_the_source_of_the_queries_takes_the_result_in_place(backend):
    def block(x, weight, context):
        x = x @ weight
        x += attend(x / 4, context, context)
        return x

    def make():
        return learnt(3, 9, 8), torch.randn(8, 8), torch.randn(3, 4, 8)

    assert sites_if_equal(block, make, backend=backend) == 1


def test_a_serving_ops_copied_result_is_edited():
    def function(q, k, v):
        starts = torch.tensor([0, 4, 10], dtype=torch.int32)
        return serving.flash_attn_varlen_func(q, k, v, starts, starts).flatten(1).clone()

    def make():
        return [learnt(10, 2, 8) for _ in "qkv"]

    edited = {"then": lambda out, *_: out.add_(2.0), "backend": "attnfuse"}
    assert sites_if_equal(function, make, **edited) == 1


def test_nothing_is_copied_that_eager_saves_or_that_stays_in_the_graph():
    def block(q, k, v, weight):
        return attend(q, k, v) @ weight

    q, k, v = qkv(64, grad=True)
    assert saved_by(block, q, k, v, learnt(8, 8)) == [2 * q.nbytes // 8, q.nbytes]  # stats, result


def test_a_causal_mask_that_is_filled_in_place_is_never_built():
    def function(q, k, v):
        mask = torch.zeros(256, 256)
        mask.masked_fill_(hidden(256), -torch.inf)
        return (q @ k.mT + mask).softmax(-1) @ v

    args = qkv(256, grad=True)
    assert max(saved_by(function, *args)) == args[0].nbytes


@pytest.mark.parametrize(
    "mask",
    [torch.zeros(1, 256).expand(256, 256), torch.zeros(2000, 2000)[:1]],
    ids=["expanded", "a slice of a buffer"],
)
def test_a_masks_copy_is_no_larger_than_what_is_read(mask):
    def function(q, k, v, mask):
        return (q @ k.mT + mask[:256, :256]).softmax(-1) @ v

    args = qkv(256, grad=True)
    assert max(saved_by(function, *args, mask, backend="attnfuse_eager")) == args[0].nbytes


@pytest.mark.parametrize("budget", [0.0, 0.3])
@pytest.mark.parametrize("fusible", [True, False])
def test_dropout_is_not_drawn_again_under_a_memory_budget(budget, fusible):
    def function(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return F.dropout(weights if fusible else weights.square(), 0.5) @ v

    q, k, v = qkv(grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        total = torch.compile(function, backend="attnfuse")(q, k, v).sum()
        total.backward()
    torch.testing.assert_close((v * v.grad).sum(), total, rtol=1e-4, atol=1e-4)  # linear in v
