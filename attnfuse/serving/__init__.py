"""vLLM's and flash-attn's ops and attention layers, on attnfuse's kernels."""

import sys as _sys

from attnfuse import stored as _stored
from attnfuse.compat.onednn import packed_linear
from attnfuse.runtime.linear_attention import (
    chunk_gated_delta_rule,
    chunk_gla,
    chunk_simple_gla,
    fused_recurrent_gated_delta_rule,
)
from attnfuse.serving.fp8 import scaled_fp8_quant
from attnfuse.serving.invariance import is_batch_invariant, set_batch_invariant
from attnfuse.serving.layers.attention import Attention
from attnfuse.serving.layers.context import (
    AttentionMetadata,
    get_forward_context,
    set_forward_context,
)
from attnfuse.serving.layers.mla import MLAAttention
from attnfuse.serving.layers.specs import (
    AttentionType,
    CacheConfig,
    FullAttentionSpec,
    MLAAttentionSpec,
    SlidingWindowSpec,
)
from attnfuse.serving.layers.unified import (
    maybe_calc_kv_scales,
    unified_attention,
    unified_attention_with_output,
    unified_kv_cache_update,
    unified_mla_attention,
    unified_mla_attention_with_output,
)
from attnfuse.serving.ops.append import append_attention
from attnfuse.serving.ops.caches import (
    concat_and_cache_mla,
    copy_blocks,
    reshape_and_cache,
    reshape_and_cache_flash,
    swap_blocks,
)
from attnfuse.serving.ops.companions import (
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
from attnfuse.serving.ops.flash import (
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from attnfuse.serving.ops.merge import merge_attn_states
from attnfuse.serving.ops.padding import index_first_axis, pad_input, unpad_input
from attnfuse.serving.ops.paged import paged_attention_v1, paged_attention_v2, varlen_attention
from attnfuse.serving.ops.training import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)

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
    "chunk_gated_delta_rule",
    "chunk_gla",
    "chunk_simple_gla",
    "concat_and_cache_mla",
    "copy_blocks",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "fused_add_rms_norm",
    "fused_recurrent_gated_delta_rule",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh_and_mul",
    "get_forward_context",
    "get_scheduler_metadata",
    "index_first_axis",
    "is_batch_invariant",
    "maybe_calc_kv_scales",
    "merge_attn_states",
    "packed_linear",
    "pad_input",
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
    "unpad_input",
    "varlen_attention",
]

_stored.pickle_by_public_names(_sys.modules[__name__])
_stored.keep_old_serving_modules()
