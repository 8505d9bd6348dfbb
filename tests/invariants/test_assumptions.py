"""What a rewrite moves sees the same inputs, and compiled code is guarded on what it assumed."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.invariants.calls import attend, both_backends, qkv, sites_if_equal
from tests.probes import graphs_compiled


@both_backends
def test_a_delayed_write_sees_the_index_that_eager_saw(backend):
    def step(q, new, cache, position):
        keys = torch.cat([cache, new], 1)
        cache.index_copy_(1, position.long(), new)
        position += 1
        return attend(q, keys, keys)

    def make():
        return *torch.randn(2, 2, 1, 8), torch.randn(2, 9, 8), torch.tensor([3], dtype=torch.int32)

    assert sites_if_equal(step, make, backend=backend) == 1


def write_both(q, keys, values, position):
    keys.index_copy_(1, position, q)
    values.index_copy_(1, position + 1, -q)
    return attend(q, keys, values)


def caches(sharing):
    def make():
        pool, other = torch.randn(2, 2, 9, 8), torch.randn(2, 2, 9, 8)
        views = {
            "two pools": (pool[:, 0], other[:, 1]),
            "one pool": (pool[:, 0], pool[:, 1]),
            "the same memory": (pool[:, 0], pool[:, 0]),
        }[sharing]
        return torch.randn(2, 1, 8), *views, torch.tensor([3])

    return make


@both_backends
@pytest.mark.parametrize(
    "order", [("one pool", "two pools", "one pool"), ("two pools", "the same memory")], ids=str
)
def test_inputs_share_memory_otherwise_than_in_the_first_call(order, backend):
    assert sites_if_equal(write_both, *map(caches, order), backend=backend) == 1


def test_a_dynamic_graph_meets_overlapping_inputs_later():
    def step(q, keys, values, position):
        keys[:, position : position + 1] = q
        return attend(q, keys[:, : position + 1], values[:, : position + 1])

    compiled = torch.compile(step, backend="attnfuse", dynamic=True)
    for position in range(2, 7):
        q, keys = torch.randn(3, 1, 8), torch.randn(3, 20, 8)
        values = keys.view(3, 20, 8) if position > 3 else torch.randn(3, 20, 8)
        torch.testing.assert_close(*(f(q, keys, values, position) for f in (compiled, step)))


def test_a_past_whose_length_is_data_may_be_empty():
    def function(q, k, v, lengths):
        past = lengths.sum().item()
        torch._check(past >= 0)
        torch._check(past <= 10)
        return attend(q, *(torch.cat([x[:, :, :past], q], 2) for x in (k, v)))

    makers = [lambda n=n: (*qkv(), torch.tensor([n])) for n in (0, 4)]
    assert sites_if_equal(function, *makers, backend="attnfuse", fullgraph=True) == 1


@pytest.mark.parametrize("batch", [1, 2])
def test_no_length_is_guarded_against_a_tile(batch):
    @torch.compile(backend="attnfuse")
    def function(q, keep):
        return F.scaled_dot_product_attention(q, q, q, keep[:, None, None])

    for length in (4, 7, 64, 65, 129, 1100):
        function(torch.randn(batch, 2, length, 8), torch.randn(batch, length) > -1)
    assert graphs_compiled() == 2


def test_inductors_cpp_wrapper():
    assert sites_if_equal(attend, qkv, backend="attnfuse", options={"cpp_wrapper": True}) == 1


class Decoder(nn.Module):
    """It slices a table and writes a cache that were both made outside inference mode."""

    def __init__(self):
        super().__init__()
        self.angles, self.cache = torch.randn(16, 8), torch.zeros(2, 16, 8)
        self.gain = nn.Parameter(torch.ones(8))

    @torch.inference_mode()
    def forward(self, x, start):
        stop = start + x.shape[1]
        x = x * self.angles[start:stop] * self.gain
        self.cache = self.cache.to(x)
        self.cache[:, start:stop] = x
        return attend(x, self.cache[:, :stop], self.cache[:, :stop])


@both_backends
def test_inference_mode_inside_forward(backend):
    theirs, ours = Decoder(), Decoder()
    ours.angles = theirs.angles
    compiled = torch.compile(ours, backend=backend, fullgraph=True, options={"strict": True})
    for start, length in ((0, 5), (5, 1), (6, 1)):
        x = torch.randn(2, length, 8)
        found = compiled(x, start)
        torch.testing.assert_close((found, ours.cache), (theirs(x, start), theirs.cache))
        assert found.is_inference() and torch.is_grad_enabled()


def test_a_cache_made_in_inference_mode_is_written_beside_other_work(kernel, device):
    def step(q, position):
        with torch.inference_mode():
            out = attend(q, cache.index_copy_(1, position, q), cache)
        return out * 2

    with torch.inference_mode():
        cache = torch.zeros(2, 9, 8, device=device)
    args = torch.randn(2, 1, 8, device=device), torch.tensor([3], device=device)
    torch.testing.assert_close(torch.compile(step, backend="attnfuse")(*args), step(*args))


def test_inference_mode_records_nothing_even_with_gradients_enabled():
    def function(q, k, v):
        with torch.inference_mode(), torch.enable_grad():
            out = attend(q, k, v)
        return out + q

    assert sites_if_equal(function, lambda: qkv(grad=True), backend="attnfuse") == 1


def test_inference_mode_around_a_part_of_a_training_step():
    def function(q, k, v):
        with torch.inference_mode():
            target = attend(q[:, :1], k[:, :1], v[:, :1])
        return attend(q, k, v) - target

    assert sites_if_equal(function, lambda: qkv(grad=True), backend="attnfuse") == 2
