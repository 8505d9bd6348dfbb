"""What the plug-in uses of vLLM 0.32, whose attention interface changes with most releases."""

from typing import Any

from torch import Tensor
from vllm import __version__
from vllm.config import get_current_vllm_config as current_config
from vllm.platforms import current_platform
from vllm.v1.attention.backend import AttentionBackend as AttentionBackend
from vllm.v1.attention.backend import AttentionImpl as AttentionImpl
from vllm.v1.attention.backend import AttentionMetadataBuilder as AttentionMetadataBuilder
from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend
from vllm.v1.kv_cache_interface import KVCacheLayout

RELEASE = __version__
HEADS_FIRST = KVCacheLayout.LBHNC  # a layer's cache is [pages, kv_heads, page_size, 2 * d]


def backend_name() -> str:
    """vLLM's CPU platform takes no name but that of its own back end."""
    return "CPU_ATTN" if current_platform.is_cpu() else "CUSTOM"


def register(backend: str, for_mla: str) -> None:
    """Both are the paths of classes."""
    register_backend(AttentionBackendEnum[backend_name()], backend)
    if current_platform.is_cpu():
        for name in ("CPU_MLA", "AMX_MLA"):
            register_backend(AttentionBackendEnum[name], for_mla)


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
