"""Whole generations on CUDA tensors, with default settings, give stock's tokens."""

import pytest
import torch

from tests.simulated_gpu import CAPABILITY

if not (CAPABILITY and torch.cuda.is_available()):
    pytest.skip("`make test-cuda` runs these", allow_module_level=True)

import transformers

import attnfuse.hf
from tests.simulated_gpu import graphs, triton_driver

pytestmark = pytest.mark.usefixtures("default_settings")
ROUTES = {
    "by name": lambda: llama("attnfuse"),
    "enabled": lambda: attnfuse.hf.enable(llama("sdpa")),
}
SIZES = {
    **{"hidden_size": 128, "intermediate_size": 64, "vocab_size": 64, "head_dim": 64},
    **{"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{"pad_token_id": 0, "initializer_range": 0.2},
}


def made(config, attention):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    return model.to("cuda", torch.float16).eval()


def llama(implementation):
    return made(transformers.LlamaConfig(**SIZES), implementation)


def generate(model, cache, **options):
    """A padded batch."""
    ids = torch.randint(3, 64, (2, 20), generator=torch.Generator().manual_seed(1)).cuda()
    mask = torch.ones_like(ids)
    mask[0, :3] = 0
    options |= {"max_new_tokens": 7, "min_new_tokens": 7, "cache_implementation": cache}
    return model.generate(ids, attention_mask=mask, do_sample=False, **options)[:, 20:].tolist()


def assert_stocks_tokens(route, cache):
    expected = generate(llama("sdpa"), cache, disable_compile=True)
    assert len({token for row in expected for token in row}) > 4
    triton_driver.launches.clear()
    graphs.replays.clear()
    assert generate(ROUTES[route](), cache) == expected
    # With a static cache, transformers compiles a step and replays it as a CUDA graph.
    assert graphs.replays or cache == "dynamic"


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("route", ROUTES)
def test_with_default_settings(route, cache):
    assert_stocks_tokens(route, cache)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("route", ROUTES)
def test_on_our_kernels(route, cache, monkeypatch):
    """On a GPU that has none, asking for them changes nothing."""
    monkeypatch.setenv("ATTNFUSE_PREFER", "attnfuse")
    assert_stocks_tokens(route, cache)
    assert bool(triton_driver.launches["attend"]) == (CAPABILITY >= 80)


def test_a_soft_cap_by_name_in_cuda_graphs():
    """SDPA has no soft cap, so on a GPU without our kernels the reference may have to run."""

    def gemma(implementation):
        options = {"layer_types": ["full_attention"] * 2, "attn_logit_softcapping": 2.0}
        return made(
            transformers.Gemma2Config(**SIZES, **options, tie_word_embeddings=False), implementation
        )

    expected = generate(gemma("eager"), "static", disable_compile=True)
    graphs.replays.clear()
    assert generate(gemma("attnfuse"), "static") == expected
    assert graphs.replays
