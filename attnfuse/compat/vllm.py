"""What the plug-in uses of vLLM, whose attention interface may change with any release."""

import dataclasses
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm import __version__
from vllm.config import KVTransferConfig, ModelConfig, ParallelConfig
from vllm.config import get_current_vllm_config as current_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend as AttentionBackend
from vllm.v1.attention.backend import AttentionCGSupport as AttentionCGSupport
from vllm.v1.attention.backend import AttentionImpl as AttentionImpl
from vllm.v1.attention.backend import AttentionMetadataBuilder as AttentionMetadataBuilder
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import KVCacheLayout

HEADS_FIRST = KVCacheLayout.LBHNC  # a layer's cache is [pages, kv_heads, page_size, 2 * d]
# What the plug-in reads or overrides. If vLLM renamed one, an override would be ignored in silence.
_MEMBERS = {
    AttentionBackend: "forward_includes_kv_cache_update supported_kv_cache_layouts "
    "supported_dtypes supported_kv_cache_dtypes supports_head_size supports_kv_connector",
    AttentionMetadataBuilder: "get_cudagraph_support build_for_cudagraph_capture",
    CommonAttentionMetadata: "num_actual_tokens max_query_len query_start_loc max_seq_len "
    "seq_lens block_table_tensor slot_mapping causal",
    ModelConfig: "is_mm_prefix_lm rswa_window max_model_len",
    ParallelConfig: "decode_context_parallel_size prefill_context_parallel_size",
    KVTransferConfig: "is_kv_transfer_instance",
}


def backend_name() -> str:
    """vLLM's CPU platform takes no name but that of its own back end."""
    return "CPU_ATTN" if current_platform.is_cpu() else "CUSTOM"


def register(backend: str, for_mla: str) -> None:
    """Both are the paths of classes. Raises if this vLLM's interface does not fit the first."""
    if problems := list(_mismatches(pkgutil.resolve_name(backend))):
        raise RuntimeError(
            f"attnfuse: the plug-in does not fit vLLM {__version__}, as {', and '.join(problems)}: "
            "unset ATTNFUSE_VLLM"
        )
    register_backend(AttentionBackendEnum[backend_name()], backend)
    if current_platform.is_cpu():
        for name in ("CPU_MLA", "AMX_MLA"):
            register_backend(AttentionBackendEnum[name], for_mla)


def _mismatches(backend: Any) -> Iterator[str]:
    for owner, names in _MEMBERS.items():
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        missing = set(names.split()) - {*dir(owner), *(field.name for field in fields)}
        yield from (f"{owner.__name__} has no {name}" for name in sorted(missing))
    layer, builder = backend.get_impl_cls(), backend.get_builder_cls()
    for ours in (backend, layer, builder):
        yield from (f"it must implement {name}" for name in sorted(ours.__abstractmethods__))
    for ours, name in ((layer, "forward"), (builder, "build"), (builder, "__init__")):
        taken, passed = (list(_parameters(owner, name)) for owner in (ours, ours.__base__))
        if taken != passed:
            yield f"{ours.__base__.__name__}.{name} takes ({', '.join(passed)})"


def _parameters(owner: type, method: str) -> Any:
    return inspect.signature(getattr(owner, method, lambda: None)).parameters


def special_features() -> dict[str, bool]:
    """What the engine that is being built asks of attention, beyond a layer's own arguments.

    The CPU platform does not check these against what a back end says that it supports.
    """
    config = current_config()
    model, parallel, transfer = (
        config.model_config,
        config.parallel_config,
        config.kv_transfer_config,
    )
    return {
        "multimodal ranges that attend both ways": model is not None and model.is_mm_prefix_lm,
        "a reference sliding window (rswa_window)": model is not None
        and model.rswa_window is not None,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "a KV connector": transfer is not None and transfer.is_kv_transfer_instance,
    }


def cache_scales(layer: Any) -> list[Tensor]:
    return [layer._k_scale, layer._v_scale]


def is_watched() -> bool:
    """Whether a profiler or a dispatch mode wants to see each op."""
    return torch._C._autograd._profiler_enabled() or bool(torch._C._len_torch_dispatch_stack())
