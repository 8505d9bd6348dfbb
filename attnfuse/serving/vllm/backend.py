"""What vLLM asks of a back end: what it supports, and the classes that do the work."""

from typing import Any, ClassVar

import torch

from attnfuse.compat import vllm
from attnfuse.ir.limits import LIMITS
from attnfuse.serving.checks import FLOATS
from attnfuse.serving.vllm.attention import CACHE_DTYPES, PagedAttention, unsupported
from attnfuse.serving.vllm.steps import StepBuilder

_YES: Any = classmethod(lambda cls: True)


class AttnfuseBackend(vllm.AttentionBackend):
    # As in vLLM's own CPU back end, so that a graph from its compile cache fits either.
    forward_includes_kv_cache_update = False
    supported_dtypes: ClassVar[list[torch.dtype]] = list(FLOATS)
    supported_kv_cache_dtypes: ClassVar[list[str]] = list(CACHE_DTYPES)

    supports_sliding_window = supports_sink = supports_alibi_sqrt = _YES
    supports_non_causal = supports_batch_invariance = _YES
    supports_per_head_quant_scales = _YES

    @staticmethod
    def get_name() -> str:
        return vllm.backend_name()

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return StepBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= LIMITS["head size"]

    @classmethod
    def supports_kv_connector(cls) -> bool:
        return False

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (vllm.HEADS_FIRST,)


class RefusedMLABackend(AttnfuseBackend):
    """Otherwise such a model would silently run on vLLM's kernels."""

    @staticmethod
    def get_impl_cls() -> type:
        raise unsupported("latent attention (MLA)")

    @classmethod
    def is_mla(cls) -> bool:
        return True
