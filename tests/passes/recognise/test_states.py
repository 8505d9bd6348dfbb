"""Linear attention becomes a recurrence, and a mask that is scattered from indices a gather."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnfuse
from attnfuse.kernels import reference
from attnfuse.runtime import coarse_summary
from tests.compare import assert_same, assert_same_gradients
from tests.probes import graphs_compiled, largest_allocation, ops_run

HEADS, SIZE, LENGTH = 2, 16, 264


def inputs_for(function, n=LENGTH, dtype=torch.float32):
    known = {name: torch.randn(2, HEADS, n, SIZE) for name in "qkv"} | {
        "g": F.logsigmoid(torch.randn(2, HEADS, n) * 3 + 3),
        "gates": F.logsigmoid(torch.randn(2, HEADS, n, SIZE) + 3),
        "beta": torch.rand(2, HEADS, n, 1),
        "base": torch.tensor([0.95, -0.8]),
        "is_real": torch.rand(2, 1, 1, n) > 0.2,
        "index": (torch.rand(2, 1, n, 12) * torch.arange(1, n + 1)[:, None]).long(),
    }
    found = (known[name] for name in inspect.signature(function).parameters)
    return [x.to(dtype) if x.is_floating_point() else x for x in found]


def distance(x):
    position = torch.arange(x.shape[-2], device=x.device)
    return position[:, None] - position


def between(g):
    level = g.cumsum(-1)
    return level[..., None] - level[..., None, :]


def segments(g):
    return g[..., None].expand(*g.shape, g.shape[-1]).tril(-1).cumsum(-2)


def normalised(q, k, v):
    weights = ((F.elu(q) + 1) @ (F.elu(k) + 1).mT).tril()
    return weights @ v / weights.sum(-1, keepdim=True)


def later_keys(q, k, v, g):
    return (q @ k.mT * (-between(g)).masked_fill(distance(q) >= 0, -math.inf).exp()) @ v


def padded_with_an_input_gate(q, k, v, g, is_real):
    decay = (between(g) + k[..., None, :, 0]).masked_fill((distance(q) < 0) | ~is_real, -math.inf)
    return (q @ k.mT / 4 * decay.exp()) @ v


def powers(q, k, v, base):
    decay = base[:, None, None] ** distance(q).clamp(min=0) * (distance(q) >= 0)
    return (q @ k.mT * decay) @ v


def grouped_with_a_rate(q, k, v):
    k, v = (x[:, :1].expand_as(q) for x in (k, v))
    return (q @ k.mT * (-0.05 * distance(q).abs()).exp().to(q.dtype)).tril() @ v


def by_segments(q, k, v, g):
    return (q @ k.mT * segments(g).exp().tril()) @ v


def decays_of(gates):
    level = gates.cumsum(-2)
    gap = level[..., :, None, :] - level[..., None, :, :]
    return gap.masked_fill(distance(gates)[..., None] < 0, -math.inf).exp()


def by_feature(q, k, v, gates):
    return (q[..., :, None, :] * k[..., None, :, :] * decays_of(gates)).sum(-1) @ v


def by_feature_in_einsum(q, k, v, gates):
    return torch.einsum("bhid,bhjd,bhijd->bhij", q, k, decays_of(gates)) @ v


def by_feature_normalised(q, k, v, gates):
    weights = (q.exp()[..., :, None, :] * k.exp()[..., None, :, :] * decays_of(gates)).sum(-1)
    return weights @ v / weights.sum(-1, keepdim=True)


def with_large_input_gates(q, k, v, g):
    gain = k[..., None, :, 0] + 90
    return (q @ k.mT * (between(g) + gain - gain.amax().detach()).tril().exp().tril()) @ v


def delta_rule(q, k, v, beta):
    k = F.normalize(k, dim=-1)
    u = torch.linalg.solve_triangular(beta * k @ k.mT, beta * v, upper=False, unitriangular=True)
    return (q @ k.mT).tril() @ u


def gated_delta_rule(q, k, v, g, beta):
    k, decay = F.normalize(k, dim=-1), between(g).tril().exp().tril()
    system = torch.eye(q.shape[-2]) + (beta * (k @ k.mT) * decay).tril(-1)
    return (q @ k.mT * decay) @ torch.linalg.solve_triangular(system, beta * v, upper=False)


def unmasked(q, k, v):
    weights = q.softmax(-1) @ k.softmax(-1).mT
    return weights / weights.sum(-1, keepdim=True) @ v


def scattered(index, size):
    return torch.zeros(*index.shape[:-1], size, dtype=torch.bool).scatter(-1, index, True)


def listed(q, k, v, index):
    is_hidden = ~scattered(index, q.shape[-2]) | (distance(q) < 0)
    return (q @ k.mT).masked_fill(is_hidden, -math.inf).softmax(-1) @ v


def listed_under_a_finite_fill(q, k, v, index):
    """The first rows see no key, and the scores of the last ones are about as low as the fill."""
    lowered = q @ k.mT - 1e3 * (torch.arange(q.shape[-2]) > 250)[:, None]
    is_hidden = ~scattered(index, q.shape[-2]) | (distance(q) < 9)
    return lowered.masked_fill(is_hidden, -1e3).softmax(-1) @ v


def listed_under_an_added_minimum(q, k, v, index):
    """As transformers builds its mask for eager attention. Some rows list nothing."""
    n = q.shape[-2]
    is_listed = scattered(index.masked_fill(index < 5, n), n + 1)[..., :n].contiguous()
    return (q @ k.mT + torch.where(is_listed, 0.0, torch.finfo(q.dtype).min)).softmax(-1) @ v


def listed_with_padding(q, k, v, index):
    n = q.shape[-2]
    index = index.masked_fill(torch.arange(12) > 8, n)
    mask = q.new_full((*index.shape[:-1], n + 1), -math.inf).scatter_(-1, index, 0.0)
    return (q @ k.mT + mask[..., :n]).softmax(-1) @ v


def listed_blocks(q, k, v, index):
    is_listed = scattered(index[..., :3] // 4, q.shape[-2] // 4).repeat_interleave(4, -1)
    return (q @ k.mT).masked_fill(~is_listed, -math.inf).softmax(-1) @ v


def listed_blocks_under_two_fills(q, k, v, index):
    is_listed = scattered(index[..., :3] // 4, q.shape[-2] // 4).repeat_interleave(4, -1)
    scores = (q @ k.mT).masked_fill(~is_listed, -1e9)
    return scores.masked_fill(distance(q) % 8 > 0, -math.inf).softmax(-1) @ v


def listed_before_a_finite_fill(q, k, v, index):
    scores = (q @ k.mT).masked_fill(~scattered(index, q.shape[-2]), -math.inf)
    return scores.masked_fill(distance(q) % 8 > 0, -1e9).softmax(-1) @ v


# Each with its number of recurrences.
CHEAPER = {
    normalised: 2,
    later_keys: 1,
    padded_with_an_input_gate: 1,
    powers: 1,
    grouped_with_a_rate: 1,
    by_segments: 1,
    by_feature: 1,
    by_feature_in_einsum: 1,
    by_feature_normalised: 2,
    with_large_input_gates: 1,
    delta_rule: 2,
    gated_delta_rule: 2,
    unmasked: 0,
    listed: 0,
    listed_with_padding: 0,
    listed_blocks: 0,
    listed_under_a_finite_fill: 0,
    listed_under_an_added_minimum: 0,
    listed_blocks_under_two_fills: 0,
    listed_before_a_finite_fill: 0,
}


def compiled(function, backend="attnfuse_eager", **settings):
    return torch.compile(function, backend=backend, fullgraph=True, **settings)


def check(run, function, args):
    leaves = [x.requires_grad_() for x in args if x.is_floating_point()]
    found, expected = run(*args), function(*args)
    seed = torch.randn_like(expected)
    assert_same_gradients(*([x, *torch.autograd.grad(x, leaves, seed)] for x in (found, expected)))
    with ops_run() as names:
        run(*args)
    return names


@pytest.mark.parametrize("function", CHEAPER, ids=lambda f: f.__name__)
def test_it_trains_with_nothing_for_each_pair(function):
    run, args = compiled(function, options={"strict": True}), inputs_for(function)
    names = check(run, function, args)
    assert names["attnfuse::linear_attention"] == CHEAPER[function]
    assert names["attnfuse::attention_with_stats"] == function.__name__.startswith("listed")
    assert bool(names["attnfuse::unmasked_linear_attention"]) == (function is unmasked)
    assert largest_allocation(lambda: run(*args)) <= 2 * args[0].nbytes


@pytest.mark.parametrize(
    "function",
    [pytest.param(f, marks=() if f is gated_delta_rule else pytest.mark.slow) for f in CHEAPER],
    ids=lambda f: f.__name__,
)
def test_one_graph_of_inductors_serves_every_length(function):
    run = compiled(function, "attnfuse", dynamic=True)
    for length in (LENGTH, 40):
        assert (
            check(run, function, inputs_for(function, length))["attnfuse::linear_attention"]
            == CHEAPER[function]
        )
    assert graphs_compiled() == 1


@pytest.mark.parametrize(
    "function", [normalised, by_segments, by_feature], ids=lambda f: f.__name__
)
def test_half_precision_is_as_exact_as_eager(function):
    args = inputs_for(function, dtype=torch.bfloat16)
    exact = function(*(x.double() for x in args))
    found, expected = compiled(function)(*args), function(*args)
    assert found.dtype == expected.dtype and (found - exact).norm() <= (expected - exact).norm()


@pytest.mark.parametrize("small", [1e-6, 1e-20])
@pytest.mark.parametrize("length", [256, LENGTH])
def test_a_tiny_gate_keeps_the_digits_of_its_gradient(small, length):
    def function(q, k, v, g):
        return by_segments(q, k, v, g.log())

    *args, g = inputs_for(function, length)
    factors = g.exp().masked_fill(torch.arange(length) % 7 == 1, small)
    assert check(compiled(function), function, [*args, factors])["attnfuse::linear_attention"] == 1


def windowed(q, k, v):
    return (q @ k.mT).tril().triu(-9) @ v


def squared(q, k, v):
    return (q @ k.mT).square().tril() @ v


def stabilised(q, k, v, g):
    return (
        q @ k.mT * (g[..., None, :] * 30 - g.cummax(-1).values[..., None] * 30).tril().exp().tril()
    ) @ v


def with_padded_times(q, k, v):
    is_real = torch.arange(q.shape[-2]) < 200
    time = torch.arange(q.shape[-2]).float().square().sqrt() * is_real
    is_hidden = (distance(q) < 0) | ~is_real[:, None]
    return (q @ k.mT * (time - time[:, None]).masked_fill(is_hidden, -math.inf).exp()) @ v


def forgetting(q, k, v, g):
    return (q @ k.mT + segments(g)).masked_fill(distance(q) < 0, -math.inf).softmax(-1) @ v


@pytest.mark.parametrize(
    "function",
    [windowed, squared, stabilised, with_padded_times, forgetting],
)
def test_anything_else_stays_on_the_quadratic_kernel(function, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    names = check(compiled(function), function, inputs_for(function))
    assert (names["attnfuse::linear_attention"], names["attnfuse::attention_with_stats"]) == (0, 1)


def test_the_report_says_which_time_a_site_takes():
    linear, other = (attnfuse.explain(f)(*inputs_for(f)).sites[0] for f in (by_segments, windowed))
    assert "time is linear" in linear.why and "exp(gate)" in linear.formula
    assert "time is quadratic" in other.why
    assert "is_listed(key)" in attnfuse.explain(listed)(*inputs_for(listed)).sites[0].formula


def test_a_lists_length_needs_no_guard(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    run, (*args, index) = compiled(listed_before_a_finite_fill, dynamic=True), inputs_for(listed)
    for length in (3, 5, 9):
        given = *args, index[..., :length].contiguous()
        assert_same(run(*given), listed_before_a_finite_fill(*given))
    assert graphs_compiled() == 1


def test_the_reference_gathers_all_keys_for_few_rows_at_a_time(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    monkeypatch.setattr(reference, "_SCORES_AT_ONCE", 2**20)
    run, args = compiled(listed_under_an_added_minimum), inputs_for(listed)
    check(run, listed_under_an_added_minimum, args)
    assert largest_allocation(lambda: run(*args)) <= 8 * 2**20


def test_a_listed_index_out_of_range_raises():
    *args, index = inputs_for(listed)
    with pytest.raises(IndexError, match="out of range"):
        compiled(listed)(*args, index - 1)


def test_an_exported_recurrence_takes_any_length_and_a_cast():
    class Model(nn.Module):
        def forward(self, q, k, v):
            return normalised(q, k, v)

    length = {2: torch.export.Dim("length", min=2)}
    run = attnfuse.export(
        Model(), tuple(inputs_for(normalised)), dynamic_shapes=[length] * 3
    ).module()
    assert check(run, normalised, inputs_for(normalised, 50))["attnfuse::linear_attention"] == 2
    assert run(*inputs_for(normalised, 50, torch.bfloat16)).dtype == torch.bfloat16


MASKS = {
    "documents": lambda i, j, ids, table: ids[i] == ids[j],
    "shuffled documents": lambda i, j, ids, table: ids[i] * 7 % 5 == ids[j] * 7 % 5,
    "grid": lambda i, j, ids, table: (
        ((i // 40 - j // 40).abs() <= 1) & ((i % 40 - j % 40).abs() <= 2)
    ),
    "blocks": lambda i, j, ids, table: table[i // 200, j // 200],
}


@pytest.mark.parametrize("name", MASKS)
def test_a_summary_from_bounds_hides_no_key(name, monkeypatch):
    def attention(x, ids, table):
        position = torch.arange(len(x))
        is_seen = MASKS[name](position[:, None], position, ids, table)
        return (x @ x.mT / 9).masked_fill(~is_seen, -math.inf).softmax(-1) @ x

    monkeypatch.setattr(coarse_summary, "FEWEST_PAIRS", 0)
    ids, table = (torch.rand(3000) < 0.02).cumsum(0), torch.eye(15, dtype=torch.bool).flip(0)
    args = torch.randn(3000, 8), ids, table
    scans, from_bounds = [], coarse_summary.from_bounds

    def counting(summary, geometry, scan):
        return from_bounds(summary, geometry, lambda *given: scans.append(scan(*given)))

    monkeypatch.setattr(coarse_summary, "from_bounds", counting)
    assert_same(compiled(attention)(*args), attention(*args))
    assert len(scans) == (name == "shuffled documents")
