"""Small layers, and one prompt to run them on."""

from contextlib import contextmanager

import torch
from torch import nn

from attnfuse import serving
from tests.serving.oracle import dense, fresh_name, ints

FP8 = serving.CacheConfig(cache_dtype="fp8")
CALIBRATED = serving.CacheConfig(cache_dtype="fp8", calculate_kv_scales=True)


def with_cache(layer, pages=4):
    spec = layer.get_kv_cache_spec()
    layer.kv_cache = torch.zeros(spec.shape(pages), dtype=spec.dtype)
    return layer


def attention(**options):
    return with_cache(serving.Attention(4, 16, 0.25, 2, prefix=fresh_name(), **options))


def mla(value_size=8, prefix=None, projection=None, **options):
    projection = projection or nn.Linear(16, 2 * (8 + value_size), bias=False)
    sizes = 2, 0.25, 8, 8, value_size, None, 16
    layer = serving.MLAAttention(*sizes, projection, prefix=prefix or fresh_name(), **options)
    return with_cache(layer, pages=20)


class Block(nn.Module):
    """Owns its layer's sinks, as GPT-OSS does."""

    def __init__(self):
        super().__init__()
        self.sinks = nn.Parameter(torch.randn(4), requires_grad=False)
        self.layer = attention(sinks=self.sinks)


def tokens(count=6):
    return [torch.randn(count, heads, 16, dtype=torch.float32) for heads in (4, 2, 2)]


def mla_tokens(count=6):
    return torch.randn(count, 2, 16), torch.randn(count, 16), torch.randn(count, 1, 8)


def metadata(count=6, **more):
    fields = ints([0, count]), ints([count]), ints([[0, 1]])
    return serving.AttentionMetadata(*fields, slot_mapping=torch.arange(count), **more)


@contextmanager
def prompt(count=6, **callbacks):
    with serving.set_forward_context(metadata(count), **callbacks), torch.no_grad():
        yield


def expected(q, k, v, **options):
    exact = dense(q.double(), k.double(), v.double(), True, softmax_scale=0.25, **options)[0]
    return exact.flatten(1).float()


def expected_mla(layer, q, latent, k_pe):
    kv = layer.kv_b_proj(latent).detach().unflatten(1, (2, -1))
    return expected(q, torch.cat([kv[..., :8], k_pe.expand(-1, 2, -1)], 2), kv[..., 8:])


def check(layer, function=None, **options):
    """The layer, or a function that calls it, is right on a new prompt."""
    is_mla = isinstance(layer, serving.MLAAttention)
    inputs = mla_tokens() if is_mla else tokens()
    with prompt():
        out = (layer if function is None else function)(*inputs)
    wanted = expected_mla(layer, *inputs) if is_mla else expected(*inputs, **options)
    torch.testing.assert_close(out, wanted)


def scales_of(layer):
    return torch.stack([layer._q_scale, layer._k_scale, layer._v_scale])
