"""The work of one of vLLM's attention layers: the cache write, and attention over the pages."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import vllm
from attnfuse.ir.limits import LIMITS
from attnfuse.runtime import lowerings
from attnfuse.serving import fp8
from attnfuse.serving.ops.calls import Settings
from attnfuse.serving.vllm import launches
from attnfuse.serving.vllm.steps import StepMetadata

CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")


def unsupported(feature: str) -> NotImplementedError:
    return NotImplementedError(
        f"attnfuse: the vLLM plug-in does not support {feature}; "
        "unset ATTNFUSE_VLLM to use vLLM's own back end"
    )


class PagedAttention(vllm.AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: Sequence[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **others: Any,
    ) -> None:
        dtype = torch.get_default_dtype()  # vLLM builds a model under its dtype
        is_other_dtype = fp8.PLAIN_DTYPES.get(kv_cache_dtype, dtype) != dtype
        asked = vllm.special_features() | {
            f"{getattr(attn_type, 'value', attn_type)} attention": attn_type != "decoder",
            f"the cache dtype {kv_cache_dtype}": kv_cache_dtype not in CACHE_DTYPES,
            f"a {kv_cache_dtype} cache in a model of {dtype}": is_other_dtype,
            f"a head size of {head_size}": head_size > LIMITS["head size"],
            **{f"the layer argument {name}": given is not None for name, given in others.items()},
        }
        if refused := [feature for feature, is_asked in asked.items() if is_asked]:
            raise unsupported(", nor ".join(refused))
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.kv_cache_dtype, self.attn_type, self.sinks = kv_cache_dtype, attn_type, sinks
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.alibi_slopes = None
        if alibi_slopes is not None:
            self.alibi_slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32)
        reach = -1 if sliding_window is None else sliding_window - 1
        self.sliding_window = reach, -1 if sliding_window is None else 0
        self.logits_soft_cap = float(logits_soft_cap or 0.0)
        self._both_ways = Settings(
            "layer", dtype, self.scale, reach, reach, self.logits_soft_cap, 0.0, use_alibi_sqrt
        )
        self._causal = self._both_ways._replace(right=0)
        self._is_quantised = fp8.stored_dtype(kv_cache_dtype) is not None
        self._kernel = lowerings.forced()
        self._cache: Tensor | None = None
        self._halves: list[Tensor] = []

    def _keys_and_values(self, cache: Tensor) -> list[Tensor]:
        """Each [pages, page_size, kv_heads, size]. Kept, as views are slow to make."""
        if cache is not self._cache:
            pages = fp8.typed(cache, self.kv_cache_dtype).transpose(1, 2)
            self._cache, self._halves = cache, list(pages.tensor_split([self.head_size], 3))
        return self._halves

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        scales = vllm.cache_scales(layer) if self._is_quantised else []
        caches = self._keys_and_values(kv_cache)
        launches.write(
            caches, [key, value], scales, slot_mapping, self.kv_cache_dtype, self._kernel
        )

    def forward(
        self,
        layer: Any,
        query: Tensor,  # [tokens, heads, d]
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: StepMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise unsupported("a quantised output")
        step = attn_metadata
        if step is None:  # a run that measures memory
            return output.zero_()
        keys, values = self._keys_and_values(kv_cache)
        tensors = {
            "q": query,
            "k": keys,
            "v": values,
            "cu_seqlens_q": step.query_start_loc,
            "seqused_k": step.seq_lens,
            "block_table": step.block_table,
        }
        if not isinstance(step.causal, bool):
            tensors["dynamic_causal"] = step.causal
        if self._is_quantised:
            tensors["k_descale"], tensors["v_descale"] = vllm.cache_scales(layer)
        if self.alibi_slopes is not None:
            tensors["alibi_slopes"] = self.alibi_slopes = self.alibi_slopes.to(query.device)
        if self.sinks is not None:
            tensors["s_aux"] = self.sinks
        settings = self._causal if step.causal is True else self._both_ways
        launches.attend(
            output, tensors, step.max_query_len, step.max_seq_len, settings, self._kernel
        )
        return output
