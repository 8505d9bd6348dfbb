"""The cache ops against plain indexing, bit for bit."""

import pytest
import torch

from attnfuse import serving
from tests.serving.oracle import BF16, E4M3, E5M2, F32, bits, quantized, to

pytestmark = pytest.mark.gpu
PAGES, PAGE, HEADS, SIZE = 6, 5, 2, 80
SLOTS = torch.tensor([29, -1, 0, 13, 14, -5, 7])
FORMATS = [
    ("auto", BF16, BF16),
    ("fp8", E4M3, torch.uint8),
    pytest.param("fp8_e5m2", E5M2, E5M2, marks=pytest.mark.slow),
]


def tokens(*shape):
    """More than there are slots, not contiguous, and in places past the range of fp8."""
    x = torch.randn(len(SLOTS) + 2, *shape, 2).to(BF16)[..., 0]
    x[0] *= 1e6
    return x


def written(pool, x, scale, name):
    """A copy of a pool [pages, page_size, ...] with x at its slots."""
    x = x if name == "auto" else quantized(x, torch.as_tensor(scale).view(-1, 1), pool.dtype)
    result = bits(pool).clone()
    for slot, token in zip(SLOTS.tolist(), bits(x)):
        if slot >= 0:
            result[slot // PAGE, slot % PAGE] = token
    return result


@pytest.mark.parametrize(("name", "dtype", "held"), FORMATS)
def test_reshape_and_cache_flash(device, name, dtype, held):
    pool = torch.randn(PAGES, 2, PAGE, HEADS, SIZE).to(dtype)
    k, v, k_scale = tokens(HEADS, SIZE), tokens(HEADS, SIZE), torch.tensor([0.03, 1.5])
    ours = pool.to(device, copy=True).view(held)
    rest = *to(device, (SLOTS, name, k_scale)), None, 9.0, 0.25
    serving.reshape_and_cache_flash(k.to(device), v.to(device), *ours.unbind(1), *rest)
    assert torch.equal(bits(ours[:, 0]), written(pool[:, 0], k, k_scale, name))
    assert torch.equal(bits(ours[:, 1]), written(pool[:, 1], v, 0.25, name))


@pytest.mark.parametrize(("name", "dtype", "held"), FORMATS)
def test_reshape_and_cache(device, name, dtype, held):
    x, k, v = 16 // dtype.itemsize, tokens(HEADS, SIZE), tokens(HEADS, SIZE)
    k_cache = torch.randn(PAGES, HEADS, SIZE // x, PAGE, x).to(dtype)
    v_cache = torch.randn(PAGES, HEADS, SIZE, PAGE).to(dtype)

    def by_slot(k_cache, v_cache):
        return k_cache.movedim(3, 1).flatten(3), v_cache.movedim(3, 1)

    ours = [cache.to(device, copy=True).view(held) for cache in (k_cache, v_cache)]
    rest = SLOTS.int(), name, torch.tensor(0.1), torch.tensor([2.0])
    serving.reshape_and_cache(*to(device, (k, v, *ours, *rest)))
    for found, *before in zip(by_slot(*ours), by_slot(k_cache, v_cache), (k, v), (0.1, 2.0)):
        assert torch.equal(bits(found), written(*before, name))


@pytest.mark.parametrize(("name", "dtype", "held"), FORMATS)
def test_concat_and_cache_mla(device, name, dtype, held):
    pool, latent, k_pe = torch.randn(PAGES, PAGE, 576).to(dtype), tokens(512), tokens(64)
    ours = pool.to(device, copy=True).view(held)
    serving.concat_and_cache_mla(*to(device, (latent, k_pe, ours, SLOTS, name, torch.tensor(0.3))))
    assert torch.equal(bits(ours), written(pool, torch.cat([latent, k_pe], 1), 0.3, name))


@pytest.mark.parametrize("dtype", [F32, E4M3], ids=str)
def test_swap_blocks_out_and_in(device, dtype):
    pool, host = torch.randn(PAGES, PAGE, 3).to(device, dtype), torch.zeros(2, PAGE, 3).to(dtype)
    before = bits(pool).clone()
    serving.swap_blocks(pool, host, torch.tensor([[4, 0], [1, 1]]))
    serving.swap_blocks(host, pool, torch.tensor([[0, 2], [1, 5]]))
    assert torch.equal(bits(host), before[[4, 1]])
    assert torch.equal(bits(pool), before[[0, 1, 4, 3, 4, 1]])


def test_copy_blocks_in_every_layer(device):
    pool = torch.randn(2, 3, PAGES, PAGE, 4, device=device)
    expected = pool[:, :, [0, 0, 2, 0, 4, 2]]
    mapping = torch.tensor([[0, 1], [0, 3], [2, 5]], device=device)
    serving.copy_blocks(list(pool[0]), list(pool[1]), mapping)
    serving.copy_blocks(list(pool[0]), list(pool[1]), mapping[:0])
    assert torch.equal(pool, expected)
