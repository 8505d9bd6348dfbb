"""vLLM's and flash-attn's ops and attention layers, on attnfuse's kernels."""

from attnfuse import ops as _ops
from attnfuse.serving.append import append_attention
from attnfuse.serving.attention import Attention
from attnfuse.serving.caches import (
    concat_and_cache_mla,
    copy_blocks,
    reshape_and_cache,
    reshape_and_cache_flash,
    swap_blocks,
)
from attnfuse.serving.companions import (
    fused_add_rms_norm,
    gelu_and_mul,
    gelu_fast,
    gelu_new,
    gelu_quick,
    gelu_tanh_and_mul,
    rms_norm,
    rotary_embedding,
    silu_and_mul,
)
from attnfuse.serving.context import AttentionMetadata, get_forward_context, set_forward_context
from attnfuse.serving.flash import (
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from attnfuse.serving.fp8 import scaled_fp8_quant
from attnfuse.serving.invariance import is_batch_invariant, set_batch_invariant
from attnfuse.serving.merge import merge_attn_states
from attnfuse.serving.mla import MLAAttention
from attnfuse.serving.paged import paged_attention_v1, paged_attention_v2, varlen_attention
from attnfuse.serving.specs import (
    AttentionType,
    CacheConfig,
    FullAttentionSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
)
from attnfuse.serving.unified import (
    maybe_calc_kv_scales,
    unified_attention,
    unified_attention_with_output,
    unified_kv_cache_update,
    unified_mla_attention,
    unified_mla_attention_with_output,
)
from attnfuse.torch_internals import inductor as _inductor

# These ops are compiled by plain Inductor too, whose cache outlives an upgrade of attnfuse.
_inductor.add_to_cache_key("attnfuse", _ops.source_hash())

__all__ = [
    "Attention",
    "AttentionMetadata",
    "AttentionType",
    "CacheConfig",
    "FullAttentionSpec",
    "MLAAttention",
    "MLAAttentionSpec",
    "SlidingWindowSpec",
    "append_attention",
    "concat_and_cache_mla",
    "copy_blocks",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "fused_add_rms_norm",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "get_forward_context",
    "get_scheduler_metadata",
    "is_batch_invariant",
    "maybe_calc_kv_scales",
    "merge_attn_states",
    "paged_attention_v1",
    "paged_attention_v2",
    "reshape_and_cache",
    "reshape_and_cache_flash",
    "rms_norm",
    "rotary_embedding",
    "scaled_fp8_quant",
    "set_batch_invariant",
    "set_forward_context",
    "silu_and_mul",
    "swap_blocks",
    "unified_attention",
    "unified_attention_with_output",
    "unified_kv_cache_update",
    "unified_mla_attention",
    "unified_mla_attention_with_output",
    "varlen_attention",
]
