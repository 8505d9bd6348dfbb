"""The plug-in asks for the interface that it uses, and not for a release."""

import importlib.util
import sys
from types import SimpleNamespace

import pytest

if not importlib.util.find_spec("vllm"):
    pytest.skip("needs vLLM", allow_module_level=True)

import attnfuse_vllm
from attnfuse.compat import vllm
from attnfuse.runtime import lowerings
from attnfuse.serving.vllm.steps import StepBuilder


@pytest.fixture
def registered(monkeypatch):
    found = []
    monkeypatch.setenv("ATTNFUSE_VLLM", "1")
    monkeypatch.setattr(vllm, "register_backend", lambda name, path: found.append(path))
    return found


def test_another_release_with_the_same_interface_is_taken(registered, monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.36.0")
    attnfuse_vllm.register()
    assert registered[0].endswith("AttnfuseBackend")


def test_a_member_that_is_gone_is_named(registered, monkeypatch):
    monkeypatch.delattr(vllm.AttentionBackend, "forward_includes_kv_cache_update")
    with pytest.raises(RuntimeError, match="has no forward_includes_kv_cache_update"):
        attnfuse_vllm.register()
    assert not registered


def test_a_changed_signature_is_named(registered, monkeypatch):
    monkeypatch.setattr(vllm.AttentionImpl, "forward", lambda self, layer, qkv: None)
    with pytest.raises(RuntimeError, match=r"AttentionImpl.forward takes \(self, layer, qkv\)"):
        attnfuse_vllm.register()


def test_a_name_that_cannot_be_imported_is_named(registered, monkeypatch):
    for name in ("attnfuse.compat.vllm", "attnfuse.serving.vllm.plugin"):
        package, _, module = name.rpartition(".")
        monkeypatch.delitem(sys.modules, name, raising=False)
        monkeypatch.delattr(sys.modules[package], module, raising=False)
    monkeypatch.delattr("vllm.v1.kv_cache_interface.KVCacheLayout")
    with pytest.raises(RuntimeError, match=r"KVCacheLayout.*unset ATTNFUSE_VLLM"):
        attnfuse_vllm.register()


@pytest.mark.parametrize(
    ("device", "obstacle", "support"),
    [("cuda", None, "UNIFORM_BATCH"), ("cuda", "an old GPU", "NEVER"), ("cpu", None, "NEVER")],
)
def test_only_kernels_are_captured(device, obstacle, support, monkeypatch):
    monkeypatch.setattr(lowerings, "why_no_kernels", lambda device: obstacle)
    config = SimpleNamespace(device_config=SimpleNamespace(device_type=device))
    assert StepBuilder.get_cudagraph_support(config, None).name == support


def test_a_capture_allows_for_the_longest_sequence():
    config = SimpleNamespace(model_config=SimpleNamespace(max_model_len=4096))
    tensors = dict.fromkeys(["query_start_loc", "query_start_loc_cpu", "seq_lens", "slot_mapping"])
    sizes = {"num_reqs": 2, "num_actual_tokens": 2, "max_query_len": 1, "max_seq_len": 1}
    batch = vllm.CommonAttentionMetadata(block_table_tensor=None, **tensors, **sizes)
    step = StepBuilder(None, [], config, "cpu").build_for_cudagraph_capture(batch)
    assert (step.max_query_len, step.max_seq_len) == (1, 4096)
