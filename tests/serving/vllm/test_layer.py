"""The plug-in's layer, called as vLLM calls it, against dense attention."""

import importlib.util
from types import SimpleNamespace

import pytest
import torch

from tests import probes
from tests.serving.oracle import BF16, E4M3, E5M2, F32, Batch, ints

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

from vllm.config import VllmConfig, set_current_vllm_config

from attnfuse.serving.vllm.attention import PagedAttention
from attnfuse.serving.vllm.steps import StepMetadata

pytestmark = pytest.mark.filterwarnings("error:attnfuse")
SLOPES, SINKS = torch.tensor([0.5, 0.25, 0.1, 0.02]), torch.tensor([2.0, -1.0, 0.5, 4.0])
SCALES = SimpleNamespace(_k_scale=torch.tensor(0.02), _v_scale=torch.tensor([0.03, 0.01]))


@pytest.fixture(autouse=True)
def config():
    config = VllmConfig()
    with set_current_vllm_config(config):
        yield config


def run(batch, layer, causal=True, stored=None):
    """One step, on a cache that holds the earlier tokens."""
    pools = [batch.pool(parts, with_new=False) for parts in stored or (batch.ks, batch.vs)]
    cache = torch.cat(pools, 3).transpose(1, 2).contiguous()
    cache = cache.view(torch.uint8) if stored else cache
    key, value = (batch.new(parts).to(batch.dtype) for parts in (batch.ks, batch.vs))
    lengths = len(batch.q), batch.max_q, batch.cu_q, batch.max_k, batch.used
    step = StepMetadata(*lengths, batch.table, batch.new_slots(), causal)
    layer.do_kv_cache_update(SCALES, key, value, cache, step.slot_mapping)
    return layer.forward(SCALES, batch.q, key, value, cache, step, torch.empty_like(batch.q))


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_sinks_slopes_a_window_and_a_soft_cap(dtype):
    torch.set_default_dtype(dtype)
    try:
        layer = PagedAttention(4, 16, 0.4, 2, SLOPES.tolist(), 21, "auto", 1.5, sinks=SINKS)
    finally:
        torch.set_default_dtype(F32)
    options = {"softmax_scale": 0.4, "softcap": 1.5, "alibi_slopes": SLOPES, "s_aux": SINKS}
    for batch in (Batch(dtype=dtype), Batch(((1, 300), (1, 2)), dtype=dtype)):
        batch.check(run(batch, layer), causal=True, window_size=(20, 0), **options)


@pytest.mark.parametrize("causal", [False, ints([1, 0, 0, 0])], ids=["none", "one"])
def test_sequences_that_are_not_causal(causal):
    batch = Batch()
    found = run(batch, PagedAttention(4, 16, 0.25, 2, sliding_window=4), causal)
    batch.check(
        found, window_size=(3, 3), each=lambda n: {"causal": causal is not False and n == 0}
    )


@pytest.mark.parametrize(("name", "dtype"), [("fp8", E4M3), ("fp8_e5m2", E5M2)])
def test_an_fp8_cache_with_scales(name, dtype):
    batch = Batch()
    stored = batch.store_as(dtype, SCALES._k_scale, SCALES._v_scale)
    layer = PagedAttention(4, 16, 0.25, 2, kv_cache_dtype=name)
    batch.check(run(batch, layer, stored=stored), causal=True)


def test_a_profile_shows_the_ops():
    batch = Batch()
    with probes.ops_run() as names:
        found = run(batch, PagedAttention(4, 16, 0.25, 2))
    batch.check(found, causal=True)
    assert names["attnfuse::ragged_attention"] == names["attnfuse::write_slots"] == 1


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"kv_cache_dtype": "nvfp4"}, "cache dtype nvfp4"),
        ({"kv_cache_dtype": "bfloat16"}, "bfloat16 cache in a model of torch.float32"),
        ({"attn_type": "encoder_only"}, "encoder_only attention"),
        ({"chunk_lookback": 1}, "chunk_lookback"),
    ],
)
def test_a_layer_is_refused_by_name(options, named):
    with pytest.raises(NotImplementedError, match=named):
        PagedAttention(4, 16, 0.25, 2, **options)


@pytest.mark.parametrize(
    ("field", "fields", "named"),
    [
        ("model_config", {"is_mm_prefix_lm": True, "rswa_window": None}, "multimodal"),
        ("model_config", {"is_mm_prefix_lm": False, "rswa_window": 8}, "rswa_window"),
        ("kv_transfer_config", {"is_kv_transfer_instance": True}, "KV connector"),
    ],
)
def test_an_engine_is_refused_by_name(config, field, fields, named):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(NotImplementedError, match=named):
        patch.setattr(config, field, SimpleNamespace(**fields))
        PagedAttention(4, 16, 0.25, 2)
