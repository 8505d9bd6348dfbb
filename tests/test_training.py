import copy

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.compare import assert_same, assert_same_gradients, compare, gradients
from tests.probes import fused, largest_allocation, ops_run

LENGTH, RATE = 48, 0.25


def attend(q, k, v, bias):
    return (q @ k.mT / 4 + bias).softmax(-1) @ v


def inputs(length=LENGTH):
    return [*(torch.randn(2, 3, length, 16) for _ in range(3)), torch.randn(3, 1, length)]


def leaves(args):
    return [x.requires_grad_() for x in args]


def test_nothing_quadratic_is_saved_or_built():
    args, compiled = leaves(inputs(1024)), torch.compile(attend, backend="attnfuse")

    def step():
        compiled(*args).sum().backward()

    step()
    assert largest_allocation(step) <= args[0].nbytes


@pytest.mark.parametrize("trained", range(4))
def test_frozen_inputs(trained):
    args = inputs()
    args[trained].requires_grad_()
    found = torch.compile(attend, backend="attnfuse_eager")(*args)
    assert_same_gradients(*(gradients(out, [args[trained]]) for out in (found, attend(*args))))


def test_a_checkpointed_site_fuses():
    def function(*args):
        return checkpoint(attend, *args, use_reentrant=False)

    assert compare(function, *inputs(), backend="attnfuse", grad=True).sites == 1


def test_a_detached_or_no_grad_part_gets_no_gradient():
    def function(q, k, v, bias):
        with torch.no_grad():
            shift = bias * 2
        return (q @ k.mT.detach() + shift + bias).softmax(-1) @ v

    assert compare(function, *inputs(), backend="attnfuse", grad=True).sites == 1


def test_a_hook_on_the_weights_keeps_them():
    def function(q, k, v, bias):
        weights = (q @ k.mT + bias).softmax(-1)
        weights.register_hook(lambda gradient: gradient * 3)
        return weights @ v

    assert compare(function, *inputs(), backend="attnfuse", grad=True).sites == 0


def test_deterministic_mode_gives_the_same_bits():
    args, compiled = leaves(inputs(200)), torch.compile(attend, backend="attnfuse_eager")
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (gradients(compiled(*args), args) for _ in range(2))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert_same_gradients(first, gradients(attend(*args), args))


def dropped(q, k, v):
    return F.dropout((q @ k.mT / 4).softmax(-1), RATE) @ v


def dropped_by_sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, dropout_p=RATE, scale=0.25)


def dropped_in_a_checkpoint(q, k, v):
    return checkpoint(dropped, q, k, v, use_reentrant=False)


@pytest.mark.parametrize("backend", ["attnfuse", "attnfuse_eager"])
@pytest.mark.parametrize("function", [dropped, dropped_by_sdpa, dropped_in_a_checkpoint])
def test_dropout_has_its_rate_and_its_masks_gradients(function, backend):
    """With the identity for values, the result is the weights, which shows the mask."""
    q, k, v = leaves([*inputs()[:2], torch.eye(LENGTH).repeat(2, 3, 1, 1)])
    compiled = torch.compile(function, backend=backend, fullgraph=True)
    torch.manual_seed(5)
    found = compiled(q, k, v)
    kept = found.detach() != 0
    spread = (RATE * (1 - RATE) / kept.numel()) ** 0.5
    assert abs(kept.float().mean() - (1 - RATE)) < 4 * spread
    assert len(kept.flatten(0, 2).unique(dim=0)) == 2 * 3 * LENGTH
    expected = ((q @ k.mT / 4).softmax(-1) * kept / (1 - RATE)) @ v
    assert_same(found, expected)
    assert_same_gradients(gradients(found, (q, k, v)), gradients(expected, (q, k, v)))
    assert not torch.equal(compiled(q, k, v), found)
    torch.manual_seed(5)
    with ops_run() as names:
        assert torch.equal(compiled(q, k, v), found)
    assert fused(names) == 1


def test_two_sites_draw_different_masks():
    q, k, v = *inputs()[:2], torch.eye(LENGTH)
    twice = torch.compile(lambda *a: (dropped(*a), dropped(*a)), backend="attnfuse")
    assert not torch.equal(*twice(*leaves([q, k, v])))


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_optimiser_steps_follow_eagers_loss(dynamic):
    from tests.hf.models import causal_lm

    theirs = causal_lm("gemma2", initializer_range=0.05)
    settings = {"backend": "attnfuse_eager", "dynamic": dynamic, "options": {"strict": True}}
    ours = torch.compile(copy.deepcopy(theirs), **settings)
    ids = torch.randint(2, 128, (2, 40))

    def curve(model):
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        for _ in range(20):
            loss = model(input_ids=ids, labels=ids, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    expected = list(curve(theirs))
    assert expected[-1] < expected[0] / 2
    assert list(curve(ours)) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_half_precision_tables_gradient_is_summed_in_float32(dtype):
    def attend(q, k, v, table):
        distance = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None]
        return (q @ k.mT + table[:, (distance + 3) // 300]).softmax(-1) @ v

    def table_gradient(function, tensors):
        table = tensors[3].clone().requires_grad_()
        return torch.autograd.grad(function(*tensors[:3], table).sum(), table)[0]

    shapes = (8, 4, 8), (8, 2000, 8), (8, 2000, 8), (8, 7)
    tensors = [(torch.randn(shape) / 2).to(dtype) for shape in shapes]
    exact = table_gradient(attend, [t.double() for t in tensors])
    found = table_gradient(torch.compile(attend, backend="attnfuse_eager"), tensors)
    assert (found - exact).norm() <= 2 * torch.finfo(dtype).eps * exact.norm()
