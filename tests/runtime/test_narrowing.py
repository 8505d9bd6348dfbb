"""Keys that a bound proves to have no weight are left out, and no others."""

import itertools
import math

import pytest
import torch

from attnfuse.runtime import call_cache, narrowing
from tests.compare import agree, assert_same
from tests.probes import largest_allocation

LENGTH = 330
SLOPES = torch.tensor([4.0, 2.0])


@pytest.fixture
def shares(monkeypatch):
    """For each call that was narrowed, the share of the keys that stayed."""
    found, key_ranges = [], narrowing.key_ranges

    def watched(*args):
        first, stop = ranges = key_ranges(*args)
        found.append((stop.clamp(max=LENGTH) - first).float().mean().item() / LENGTH)
        return ranges

    monkeypatch.setattr(narrowing, "key_ranges", watched)
    monkeypatch.setattr(narrowing, "LEAST_WORK", {"cpu": 0, "cuda": 0})
    monkeypatch.setattr(narrowing, "LEAST_ROWS", 1)
    call_cache.clear()
    yield found
    call_cache.clear()


def causal(s, i, j):
    return s.masked_fill(j > i, -math.inf)


def alibi(s, i, j, x):
    return s - SLOPES.to(s.device)[:, None, None] * (i - j).abs()


def forgetting(s, i, j, x):
    decay = -x[:, :, 0].abs().mul(3).cumsum(-1)
    return causal(s + decay[..., None] - decay[..., None, :], i, j)


def documents(s, i, j, x):
    return s + (i // 128 != j // 128) * -1e4


BIASES = {
    "an added mask": lambda s, i, j, x: s + (j > i) * -1e4,
    "an added window": lambda s, i, j, x: s + ((i - j).abs() > 20) * -1e9,
    "a dense mask": lambda s, i, j, x: s + x[0, 0].triu(1).ne(0).float().cumsum(-1) * -1e4,
    "padding": lambda s, i, j, x: s + (1 - (j < 100).float()) * -1e4,
    "documents": documents,
    "ALiBi": alibi,
    "causal ALiBi of the key alone": lambda s, i, j, x: causal(s + j * 2.0, i, j),
    "ALiBi on a soft cap": lambda s, i, j, x: alibi(s.tanh() * 5, i, j, x),
    "a forget gate": forgetting,
}
ON_TRITON = ("an added mask", "ALiBi")


def attention(bias):
    def function(q, k, v, x):
        j = torch.arange(k.shape[2], device=k.device)
        return bias(q @ k.mT / 4, j[:, None], j, x.detach()).softmax(-1) @ v

    return function


def inputs(device="cpu"):
    return [torch.randn(1, 2, LENGTH, size, device=device) for size in (16, 16, 16, LENGTH)]


@pytest.mark.parametrize("name", BIASES)
def test_keys_are_left_out_forward_and_backward(shares, name):
    trains = name in (*ON_TRITON, "a forget gate")
    agree(attention(BIASES[name]), *inputs(), grad=trains)
    assert len(shares) == 1 + trains and max(shares) < 0.65


@pytest.mark.gpu
@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
@pytest.mark.parametrize("name", ON_TRITON)
def test_triton_leaves_them_out_too(shares, name, kernel, device):
    agree(attention(BIASES[name]), *inputs(device), grad=True)
    assert len(shares) == 2 and max(shares) < 0.65


@pytest.mark.parametrize("name", ["an added mask", "ALiBi"])
def test_a_distant_key_that_outweighs_its_bias_counts(shares, name):
    q, k, v, x = inputs()
    q[..., 0], k[..., 0], k[:, :, -1, 0] = 100.0, 0.0, 500.0
    out = agree(attention(BIASES[name]), q, k, v, x)()
    torch.testing.assert_close(out[:, :, 0], v[:, :, -1])
    assert shares


def assert_as_with_every_key(run, monkeypatch):
    """Eager tells only where: its subnormal weights keep an infinity that ours turn into NaN."""
    fused = torch.compile(attention(alibi), backend="attnfuse_eager")
    narrowed = run(fused)
    assert torch.equal(narrowed.isfinite(), run(attention(alibi)).isfinite())
    with monkeypatch.context() as patch:
        patch.setattr(narrowing._Narrowing, "_pays", lambda *_: False)
        assert_same(narrowed, run(fused))


def test_a_number_that_is_not_finite_spreads_as_before(shares, monkeypatch):
    for spoilt, number in itertools.product(range(3), (math.nan, math.inf, -math.inf)):
        args = inputs()
        args[spoilt][0, 0, -1, 3] = number
        assert_as_with_every_key(lambda function, args=args: function(*args), monkeypatch)
    assert len(shares) == 9


def test_a_gradient_that_is_not_finite_reaches_every_value(shares, monkeypatch):
    q, k, v, x = inputs()
    d_out = torch.randn_like(v.requires_grad_())
    d_out[0, 0, 0, 0] = math.inf
    assert_as_with_every_key(lambda f: torch.autograd.grad(f(q, k, v, x), v, d_out)[0], monkeypatch)
    assert shares[0] < shares[1] == 1


def test_a_row_that_is_masked_whole_keeps_its_keys(shares):
    def bias(s, i, j, x):
        return s + ((j > i) | (i == 7)) * -1e3

    q, k, v, x = inputs()
    agree(attention(bias), q * 0, k, v, x)
    assert 0.5 < shares[0] < 0.8


@pytest.mark.parametrize(
    "bias",
    [
        lambda s, i, j, x: s + x,
        lambda s, i, j, x: s + (j - i) * 0.01,
        lambda s, i, j, x: s + torch.where(j > i, torch.finfo(s.dtype).min, 0.0),
    ],
)
def test_no_norm_is_found_where_the_bias_sinks_nothing(shares, bias):
    agree(attention(bias), *inputs())
    assert not shares


def test_heads_that_share_their_keys_build_no_table_of_distances(shares):
    def function(q, k, v, slopes):
        position = torch.arange(LENGTH)
        return (q @ k.mT / 4 - slopes * (position - position[:, None]).abs()).softmax(-1) @ v

    q, (k, v) = torch.randn(1, 4, LENGTH, 16), torch.randn(2, 1, 1, LENGTH, 16)
    run = agree(function, q, k, v, torch.full((4, 1, 1), 2.0))
    assert shares and largest_allocation(run) < LENGTH * LENGTH * 2
