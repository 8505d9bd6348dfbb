"""vLLM's and flash-attn's ops and attention layers, on attnfuse's kernels."""

from attnfuse.serving.append import append_attention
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
from attnfuse.serving.flash import (
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
    get_scheduler_metadata,
)
from attnfuse.serving.fp8 import scaled_fp8_quant
from attnfuse.serving.invariance import is_batch_invariant, set_batch_invariant
from attnfuse.serving.merge import merge_attn_states
from attnfuse.serving.paged import paged_attention_v1, paged_attention_v2, varlen_attention
