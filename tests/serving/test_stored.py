"""What version 0.1 pickled, with the results that it computed, still loads and runs."""

from pathlib import Path

import torch

from attnfuse import serving


def test_layers_saved_by_the_first_release(reference):
    saved = torch.load(Path(__file__).parent / "stored" / "layers-0.1.pt", weights_only=False)
    assert saved["config"] == serving.CacheConfig(block_size=4, cache_dtype="fp8")
    assert saved["op"] is serving.flash_attn_varlen_func
    for layer, spec, inputs, expected in saved["cases"]:
        layer.to("cpu").load_state_dict(layer.state_dict())
        assert layer.get_kv_cache_spec() == spec
        layer.kv_cache = torch.zeros(spec.shape(2), dtype=spec.dtype)
        with serving.set_forward_context(saved["metadata"]):
            torch.testing.assert_close(layer(*inputs), expected)
