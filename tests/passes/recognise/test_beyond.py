import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import attnfuse
from tests.compare import Ran, agree, assert_same, assert_same_gradients, compare, tensors
from tests.passes.recognise import beyond
from tests.passes.recognise.spellings import attend, inputs_for, offsets, repeated
from tests.probes import fused, largest_allocation, ops_run

CASES = beyond.WEIGHTS | beyond.STATISTICS | beyond.MAXIMA
ON_EACH_KERNEL = [
    "sigmoid",
    "feature maps",
    "a learnt decay",
    "entropy",
    "weight of each key",
    "with its place",
]


@pytest.fixture
def reference(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")


def trains_alike(function, args, eager=None, **settings):
    """Every result takes part in the loss. Returns the number of kernel calls in forward."""
    leaves = [x.requires_grad_() for x in tensors(args) if x.is_floating_point()]
    compiled = torch.compile(function, fullgraph=True, **{"backend": "attnfuse_eager"} | settings)
    found, expected = compiled(*args), (eager or function)(*args)
    assert_same(found, expected)
    assert [x.requires_grad for x in tensors(found)] == [x.requires_grad for x in tensors(expected)]
    losses = [sum(x.float().sin().sum() for x in tensors(out)) for out in (found, expected)]
    assert_same_gradients(*(torch.autograd.grad(loss, leaves) for loss in losses))
    compiled(*args)  # a warning that is given once makes Dynamo compile again
    with ops_run() as names:
        compiled(*args)
    return fused(names)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_it_fuses(reference, name, dynamic):
    function, calls = CASES[name]
    calls += dynamic and name in beyond.NEED_FEW_KEYS
    ran = compare(function, *inputs_for(function), dynamic=dynamic)
    assert ran == Ran(calls, 0, softmaxes=function is beyond.blended)


@pytest.mark.parametrize("name", CASES)
def test_it_trains(reference, name):
    function, calls = CASES[name]
    assert trains_alike(function, inputs_for(function)) == calls


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ON_EACH_KERNEL else pytest.mark.slow) for n in CASES]
)
def test_it_trains_on_each_kernel(name, kernel, device):
    function, calls = CASES[name]
    with device:
        assert trains_alike(function, inputs_for(function)) == calls


def test_a_statistic_is_fused_though_the_result_is_dropped(reference):
    def function(x, kg, vg):
        return CASES["weight of each key"][0](x, kg, vg)[1]

    assert compare(function, *inputs_for(function)) == Ran(2, 0, 0)
    report = attnfuse.explain(function)(*inputs_for(function))
    assert len(report.sites) == 1 and not report.left_alone


def test_a_statistic_trains_through_inductor():
    function, calls = CASES["two at once"]
    assert trains_alike(function, inputs_for(function), backend="attnfuse") == calls


@pytest.mark.parametrize("along", [-1, -2])
def test_a_row_of_nan_reaches_the_statistic(along, kernel, device):
    function = beyond.beside(
        lambda s, p: p.square().sum(along), beyond.with_a_hidden_row(-math.inf)
    )
    with device:
        assert compare(function, *inputs_for(function)).sites == 2


@pytest.mark.parametrize("name", ["sigmoid", "squared ReLU of grouped heads", "a learnt decay"])
def test_keys_of_no_weight_are_skipped(reference, name):
    function, _ = CASES[name]
    (site,) = attnfuse.explain(function)(*inputs_for(function)).sites
    assert site.tiles.tolist() == [[2, 0], [1, 2]]


@pytest.mark.parametrize(
    "weigh", [lambda s: (s + 1e4).sigmoid(), lambda s: s.clamp(min=-1).sigmoid(), F.silu]
)
def test_keys_that_a_mask_does_not_zero_still_count(weigh):
    def function(x, k, v):
        return weigh(beyond.causal(x, k, -math.inf if weigh is F.silu else -1e4)) @ v

    assert compare(function, *inputs_for(function)).sites == 1


AT_A_TIE = {
    "of a column": lambda s: s == s.amax(-2, keepdim=True),
    "of all": lambda s: s >= s.max(),
    "by a difference": lambda s: s - s.amax(-2, keepdim=True) == 0,
    "by a ratio": lambda s: (s.exp() / s.exp().amax(-2, keepdim=True)).floor(),
    "under a root": lambda s: (s.max(-1, keepdim=True).values - s).sqrt(),
}


@pytest.mark.parametrize("name", AT_A_TIE)
def test_the_largest_score_equals_the_maximum(reference, name):
    def function(q, k, v):
        return AT_A_TIE[name](q @ k.mT).to(v.dtype) @ v

    args = [x.bfloat16() for x in inputs_for(function)]
    report = attnfuse.explain(function)(*args)
    assert torch.equal(report.output, function(*args))
    assert "exactly the maximum" in report.left_alone[0].reason


@pytest.mark.parametrize("extreme", [lambda p: p.amin(-1), lambda p: p.amax(-2)])
def test_the_gradient_of_an_extreme_of_tiny_weights(reference, extreme):
    def function(q, k, v):
        weights = (q @ k.mT - 2 * torch.arange(k.shape[-2]).clamp(max=20)).softmax(-1)
        return weights @ v + extreme(weights).log().mean()

    agree(function, *inputs_for(function), grad=True)
    report = attnfuse.explain(function)(*(x.requires_grad_() for x in inputs_for(function)))
    assert report.sites and not report.left_alone


EXTREMES = {
    "amax": lambda s: s.amax(-1),
    "max": lambda s: tuple(s.max(-1)),
    "of all": lambda s: s.max(),
    "of each head": lambda s: s.amin((-1, -2)),
    "min over the queries": lambda s: tuple(s.min(-2, keepdim=True)),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=() if n in ("max", "of all") else pytest.mark.slow) for n in EXTREMES],
)
def test_equal_maxima_share_their_gradient_as_in_eager(name, kernel, device):
    function = beyond.beside(lambda s, p: EXTREMES[name](s), beyond.unmasked)
    with device:
        x, k, v = inputs_for(function)
        assert trains_alike(function, [x.sign(), (k / 2).round(), v]) <= 2


def test_a_nan_is_the_maximum_and_has_its_place(kernel, device):
    function = beyond.beside(lambda s, p: tuple(s.max(-1)), beyond.unmasked)
    with device:
        x, k, v = inputs_for(function)
    k[0, 0, [9, 66]] = math.nan
    assert compare(function, x, k, v).sites == 1


def test_a_margin_below_the_maximum_still_fuses(reference):
    def function(q, k, v):
        top = (scores := q @ k.mT).amax(-1, keepdim=True)
        return (top.masked_fill(top == -math.inf, 0) - scores + 1).sqrt() @ v

    assert compare(function, *inputs_for(function)).sites


@pytest.mark.parametrize("experts", [False, True])
def test_a_perceptron_is_not_attention(experts):
    up, down = (nn.Parameter(torch.randn(*[3] * experts, *shape)) for shape in ((8, 64), (64, 8)))
    report = attnfuse.explain(lambda x: (x @ up).relu() @ down)(torch.randn(3, 40, 8))
    assert not report.sites and not report.left_alone


def pairs(x):
    return torch.stack([x & 15, x >> 4], -1).flatten(-2)


# The stored dtype, the bytes to 64 features, and how to read them given scales and zero points.
FORMATS = {
    "int8 by token": (torch.int8, 64, lambda x, s, z: x.float() * s[..., :1]),
    "uint8 by head": (
        torch.uint8,
        64,
        lambda x, s, z: (x.float() - z[:, :, :1, :1]) * s[:, :, :1, :1],
    ),
    "int8 by group": (
        torch.int8,
        64,
        lambda x, s, z: ((x.unflatten(-1, (2, 32)) - z[..., None]) * s[..., None]).flatten(-2),
    ),
    "pairs of nibbles": (torch.uint8, 32, lambda x, s, z: (pairs(x).float() - 8) * s[..., :1]),
    "nibbles by group": (
        torch.uint8,
        32,
        lambda x, s, z: (pairs(x) - z.repeat_interleave(32, -1)) * s.repeat_interleave(32, -1),
    ),
    "signed halves": (
        torch.int8,
        32,
        lambda x, s, z: torch.cat([x >> 4, x << 4 >> 4], -1) * s[..., :1],
    ),
    "two bits, by shifts": (
        torch.uint8,
        16,
        lambda x, s, z: (x[..., None] >> torch.arange(0, 8, 2) & 3).flatten(-2) * s[..., :1],
    ),
}


def quantised(name, keys):
    dtype, width, read = FORMATS[name]

    def step(q, k, v, scales, zeros):
        k, v = (repeated(read(x, scales, zeros)) for x in (k, v))
        return attend(q @ k.mT, v)

    caches = [torch.randint(256, (1, 2, keys, width)).to(dtype) for _ in "kv"]
    scales, zeros = torch.rand(1, 2, keys, 2) / 128, torch.randint(9, (1, 2, keys, 2)).float()
    return step, [torch.randn(1, 4, 1, 64), *caches, scales, zeros]


@pytest.mark.parametrize("name", FORMATS)
def test_an_integer_cache_is_converted_in_the_kernel(name, kernel, device):
    keys = 4000 if kernel == "cpu" else 100
    with device:
        step, args = quantised(name, keys)
    run = agree(step, *args)
    with ops_run() as names:
        run()
    assert fused(names) == 1
    assert kernel != "cpu" or largest_allocation(run) < keys * 16


def test_nibbles_are_read_a_vector_at_a_time_with_symbolic_sizes():
    step, args = quantised("pairs of nibbles", 300)
    report = attnfuse.explain(step, dynamic=True)(*args)
    assert_same(report.output, step(*args))
    assert any("unpack<0, 0, 0, 8>" in source for source in report.graphs[0].kernels.values())


def test_an_integer_pool_is_written_in_place(kernel, device):
    def step(pool, new, slots):
        pool[1].index_copy_(1, slots, (new * 40).round().clamp(-127, 127).to(torch.int8))
        return attend(new @ (pool[1].float() / 40).mT, pool[0].float())

    with device:
        args = (
            torch.randint(-9, 9, (2, 3, 50, 16)).char(),
            torch.randn(3, 2, 16),
            torch.tensor([7, 3]),
        )
        assert compare(step, *args) == Ran(1, 1, 0)


@pytest.mark.parametrize("shift", [torch.logsumexp, lambda *args: torch.amax(*args).detach()])
def test_a_row_that_is_cleared_whole_is_zero_whatever_its_shift(reference, shift):
    def function(x, k, v):
        scores = beyond.with_a_hidden_row(-math.inf)(x, k)
        hidden = (offsets(x, k) > 0) | (torch.arange(70)[:, None] == 3)
        weights = (scores - shift(scores, -1, True)).exp().masked_fill(hidden, 0)
        return weights @ v / (weights.sum(-1, keepdim=True) + 1)

    assert trains_alike(function, inputs_for(function))


def test_a_statistic_under_no_grad_sees_the_dropout_of_its_site(reference):
    def function(x, k, v):
        weights = F.dropout(beyond.causal(x, k).softmax(-1), 0.5)
        with torch.no_grad():
            total = weights.sum(-1)
        return weights @ v, total

    x, k, v = inputs_for(function)
    report = attnfuse.explain(function)(x, k, torch.ones_like(v))
    assert report.sites and not report.left_alone
    torch.testing.assert_close(report.output[0][..., 0], report.output[1])


@pytest.mark.parametrize("weigh", [lambda s: s.softmax(-1).detach(), lambda s: s.gt(0).float()])
@pytest.mark.parametrize("backend", ["attnfuse", "attnfuse_eager"])
def test_what_no_gradient_reaches_gets_none(weigh, backend):
    q, k, v = (torch.randn(2, 40, 16, requires_grad=True) for _ in "qkv")
    compiled = torch.compile(lambda q, k, v: weigh(q @ k.mT) @ v, backend=backend)
    compiled(q, k, v).sum().backward()
    assert q.grad is None and k.grad is None
    assert_same(v.grad, weigh(q @ k.mT).mT @ torch.ones_like(v))
    assert not compiled(q, k, v.detach()).requires_grad


def test_the_reference_finds_the_ties_of_another_kernels_forward(monkeypatch):
    function = beyond.beside(lambda s, p: s.amax(-1), beyond.unmasked)
    x, k, v = (each.requires_grad_() for each in inputs_for(function))
    twice = k[:, :, :35].repeat(1, 1, 2, 1)
    found = torch.compile(function, backend="attnfuse_eager")(x, twice, v)[1]
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    both = found, function(x, twice, v)[1]
    assert_same_gradients(*(torch.autograd.grad(each.sum(), x) for each in both))


def test_a_half_precision_argmax_rounds_its_scaled_queries(reference):
    def function(q, k, v):
        scores = (q * 0.3) @ k.mT
        return scores.softmax(-1) @ v, scores.argmax(-1)

    args = torch.randn(3, 2, 4, 128, 32).bfloat16()
    assert compare(function, *args).sites


def test_too_many_keys_for_a_place_are_left_alone(reference, monkeypatch):
    monkeypatch.setattr("attnfuse.passes.recognise.launches.MOST_PLACES", 100)
    run = torch.compile(CASES["argmax"][0], backend="attnfuse_eager", dynamic=True)
    for keys, calls in ((70, 1), (130, 0)):
        args = torch.randn(1, 4, keys, 16), *torch.randn(2, 1, 2, keys, 16)
        run(*args)
        with ops_run() as names:
            run(*args)
        assert fused(names) == calls
