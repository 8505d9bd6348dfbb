"""vLLM's `Attention` layer."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse import stored
from attnfuse.serving import fp8
from attnfuse.serving.checks import FLOATS, expect, invalid
from attnfuse.serving.layers import unified
from attnfuse.serving.layers.borrowed import Borrowed
from attnfuse.serving.layers.context import ForwardContext, bound, refuse_unsupported, required
from attnfuse.serving.layers.layer import (
    Call,
    Layer,
    State,
    by_heads,
    detached,
    find_layer,
    scale_on,
)
from attnfuse.serving.layers.ranges import has_prefix_ranges, key_ranges, prefix_ranges
from attnfuse.serving.layers.scales import real_device
from attnfuse.serving.layers.specs import (
    AttentionType,
    FullAttentionSpec,
    KVCacheSpec,
    SlidingWindowSpec,
)
from attnfuse.serving.ops import ragged, writes
from attnfuse.serving.ops.calls import Settings

_UNCACHED = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
_TYPES = (AttentionType.DECODER, AttentionType.ENCODER_DECODER, *_UNCACHED)
_NAMES = "kv_cache,key,k_scale kv_cache,value,v_scale"
_BORROWED = ("_sinks", "_late_slopes")


def _per_head(name: str, tensor: Tensor, heads: int) -> Tensor:
    """Slopes or sinks. They may have been made under a default dtype of float64."""
    expect(name, tensor, (heads,), (*FLOATS, torch.float64))
    tensor = detached(name, tensor)
    return tensor.float() if tensor.dtype == torch.float64 else tensor


class Attention(Layer):
    """Stores K and V in `kv_cache`, and attends over the batch of the forward context."""

    alibi_slopes: Tensor | None

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: Sequence[float] | Tensor | None = None,
        use_alibi_sqrt: bool | None = None,
        cache_config: Any = None,
        quant_config: Any = None,
        logits_soft_cap: float | None = None,
        per_layer_sliding_window: int | None = None,
        prefix: str = "",
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        attn_backend: str | None = None,
        head_size_v: int | None = None,
        sinks: Tensor | None = None,
        *,
        quantize_query: bool = False,
    ) -> None:
        num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        if num_kv_heads < 1 or num_heads % num_kv_heads:
            raise invalid("num_heads", f"{num_heads} is no multiple of num_kv_heads {num_kv_heads}")
        if attn_type not in _TYPES:
            raise invalid("attn_type", f"must be one of {_TYPES}, not {attn_type!r}")
        super().__init__(prefix, num_kv_heads, cache_config, quant_config, attn_backend)
        self.num_heads, self.head_size, self.scale = num_heads, head_size, float(scale)
        self.head_size_v = head_size if head_size_v is None else head_size_v
        self.attn_type, self.logits_soft_cap = attn_type, logits_soft_cap
        self.use_alibi_sqrt, self.quantize_query = bool(use_alibi_sqrt), quantize_query
        self.sliding_window = per_layer_sliding_window
        if self.sliding_window is None:
            self.sliding_window = getattr(cache_config, "sliding_window", None)
        if self.sliding_window is not None and self.sliding_window < 1:
            raise invalid("per_layer_sliding_window", "must be positive")
        if quantize_query and (not self.quantised or attn_type in _UNCACHED):
            raise invalid("quantize_query", "needs an fp8 cache")
        slopes = None
        if alibi_slopes is not None:
            device = alibi_slopes.device if isinstance(alibi_slopes, Tensor) else real_device()
            slopes = torch.as_tensor(alibi_slopes, dtype=torch.float32, device=device)
        for name, tensor in (("alibi_slopes", slopes), ("sinks", sinks)):
            if tensor is not None:
                _per_head(name, tensor, num_heads)
        # A plain attribute: as a buffer, `.to(bfloat16)` would round it.
        self.alibi_slopes = slopes
        # Slopes that were given on `meta` get their numbers when the model's own tensor does.
        self._late_slopes = None
        if isinstance(alibi_slopes, Tensor) and alibi_slopes.is_meta:
            self._late_slopes = Borrowed.of(alibi_slopes)
        self._sinks = None if sinks is None else Borrowed.of(sinks)
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self._target = () if kv_sharing_target_layer_name is None else (self._find_target(),)
        self.claim_name()

    def __getstate__(self) -> stored.State:
        state = super().__getstate__()
        return state | {name: state[name] and vars(state[name]) for name in _BORROWED}

    def restored(self, state: stored.State) -> stored.State:
        return state | {name: state[name] and Borrowed(**state[name]) for name in _BORROWED}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        for borrowed in (self._sinks, self._late_slopes):
            if borrowed is not None:
                borrowed.find_owner()  # a module converts its children before its own tensors
        super()._apply(fn, recurse)
        if self.alibi_slopes is not None and not self.alibi_slopes.is_meta:
            self.alibi_slopes = self.alibi_slopes.to(self._k_scale.device)
        return self

    def _find_target(self) -> "Attention":
        argument = "kv_sharing_target_layer_name"
        target = find_layer(self.kv_sharing_target_layer_name or "", argument)
        alike = ("attn_type", "num_kv_heads", "head_size", "head_size_v", "kv_cache_dtype")
        for name in alike:
            if getattr(target, name, None) != getattr(self, name):
                raise invalid(argument, f"names a layer with another {name}")
        owner = target.cache_owner()
        if not isinstance(owner, Attention):
            raise invalid(argument, "names a layer that has no cache")
        return owner

    def cache_owner(self) -> "Attention | None":
        return None if self.attn_type in _UNCACHED else self._target[0] if self._target else self

    def get_kv_cache_spec(self, vllm_config: Any = None) -> KVCacheSpec | None:
        """None for an encoder. A layer that shares a cache describes the one that it reads."""
        if self.attn_type in _UNCACHED:
            return None
        heads = self.num_kv_heads, self.head_size, self.head_size_v
        fields = self.page_size(vllm_config), *heads, self.cache_dtype()
        if self.sliding_window is None or self.attn_type == AttentionType.ENCODER_DECODER:
            return FullAttentionSpec(*fields)
        return SlidingWindowSpec(*fields, self.sliding_window)

    def forward(
        self,
        query: Tensor,  # [tokens, heads * head_size] or [tokens, heads, head_size]
        key: Tensor | None,  # None where the cache holds them already
        value: Tensor | None,
        output_shape: Sequence[int] | None = None,
    ) -> Tensor:
        query = by_heads("query", query, self.num_heads, self.head_size, query)
        if (key is None) != (value is None) or (key is None and self.attn_type in _UNCACHED):
            raise invalid("key", "and value are both needed")
        if key is not None and value is not None:
            key = by_heads("key", key, self.num_kv_heads, self.head_size, query)
            value = by_heads("value", value, self.num_kv_heads, self.head_size_v, query)
        output = self.new_output(query, output_shape)
        owner, name, written = self.cache_owner(), self.layer_name, None
        state, token = self.state_for(query), (self if owner is None else owner).cache_token
        if self.may_calibrate:
            unified.maybe_calc_kv_scales(query, key, value, name, token, *self.scales())
        if owner is not None:
            new = (key, value) if owner is self else (None, None)
            written = unified.update(self, state, token, *new)
        reads = written, token, self.head_size_v, *state[:-1]
        if output is None:
            return unified.unified_attention(query, key, value, name, *reads).flatten(1)
        unified.unified_attention_with_output(query, key, value, output, name, None, None, *reads)
        return output.flatten(0, -2)

    def state(self) -> State:
        owner, slopes, sinks = self.cache_owner(), self.alibi_slopes, None
        if slopes is not None:
            if slopes.is_meta and self._late_slopes is not None:
                slopes = self._late_slopes.get()
            slopes = _per_head("alibi_slopes", slopes, self.num_heads)
        if self._sinks is not None:
            sinks = _per_head("sinks", self._sinks.get(), self.num_heads)
        if owner is None:
            return State(alibi_slopes=slopes, sinks=sinks)
        scales = (owner._k_scale, owner._v_scale, self._q_scale) if self.quantised else (None,) * 3
        keys, values = owner.cache_tensors()
        return State(keys, values, scales[0], scales[1], scales[2], slopes, sinks)

    def caches(self, state: State | None = None) -> tuple[Tensor, Tensor]:
        """The keys and the values, each [pages, page_size, kv_heads, size]."""
        cache = self.cache_in(self.state() if state is None else state)
        heads, size = self.num_kv_heads, self.head_size
        if not isinstance(cache, Tensor):
            keys, values = cache
            expect("kv_cache[0]", keys, (None, None, heads, size))
            expect("kv_cache[1]", values, (*keys.shape[:3], self.head_size_v))
        elif size == self.head_size_v:
            expect("kv_cache", cache, (2, None, None, heads, size))
            keys, values = cache.unbind()
        else:
            expect("kv_cache", cache, (None, None, heads, size + self.head_size_v))
            keys, values = cache.split_with_sizes((size, self.head_size_v), 3)
        return keys, values

    def store(
        self, context: ForwardContext, state: State, key: Tensor, value: Tensor, slots: Tensor
    ) -> None:
        caches = self.caches(state)
        is_cross = self.attn_type == AttentionType.ENCODER_DECODER  # its queries are other tokens
        self.check_batch(context, caches[0], None if is_cross else key.shape[0])
        if has_prefix_ranges(metadata := context.metadata_for(self.layer_name)):
            prefix_ranges(metadata)  # checks them
        scales = [state.k_scale, state.v_scale] if self.quantised else []
        here, dtype = [scale_on(scale, key.device) for scale in scales], self.kv_cache_dtype
        writes.write(caches, [key, value], here, slots, dtype, _NAMES, self.attn_backend)

    def attend(self, context: ForwardContext, state: State, metadata: Any, *inputs: Any) -> Tensor:
        query, key, value = inputs
        owner = self.cache_owner()
        if owner is None:
            call = self._fresh_call(metadata, query, key, value)
        else:
            call = self._cached_call(context, state, metadata, owner, query)
        for role, tensor in (("alibi_slopes", state.alibi_slopes), ("s_aux", state.sinks)):
            if tensor is not None:
                call[0][role] = tensor.to(query.device, non_blocking=True)
        return ragged.run(*call, kernel=self.attn_backend)[0]

    def _settings(self, caller: str, dtype: torch.dtype, causal: bool) -> Settings:
        is_cross = self.attn_type == AttentionType.ENCODER_DECODER
        reach = -1 if self.sliding_window is None or is_cross else self.sliding_window - 1
        right, cap = 0 if causal else reach, self.logits_soft_cap or 0.0
        return Settings(caller, dtype, self.scale, reach, right, cap, 0.0, self.use_alibi_sqrt)

    def _fresh_call(self, metadata: Any, query: Tensor, key: Tensor, value: Tensor) -> Call:
        refuse_unsupported(metadata)
        starts = required(metadata, "query_start_loc")
        tensors = {"q": query, "k": key, "v": value, "cu_seqlens_q": starts, "cu_seqlens_k": starts}
        longest = bound(metadata, "max_query_len", query.shape[0])
        return tensors, longest, longest, self._settings("encoder", query.dtype, causal=False)

    def _cached_call(
        self,
        context: ForwardContext,
        state: State,
        metadata: Any,
        owner: "Attention",
        query: Tensor,
    ) -> Call:
        refuse_unsupported(metadata)
        causal = self.attn_type == AttentionType.DECODER and getattr(metadata, "causal", True)
        settings = self._settings("layer", query.dtype, causal)
        ranges = key_ranges(context, metadata, query.shape[0], settings.left, settings.right)
        if ranges is not None:
            settings = settings._replace(left=-1, right=-1)
        call = self.paged_call(metadata, query, *owner.caches(state), settings)
        tensors = call[0]
        if ranges is not None:
            tensors["mask_offset"] = ranges
        if self.quantised:
            tensors["k_descale"] = scale_on(state.k_scale, query.device)
            tensors["v_descale"] = scale_on(state.v_scale, query.device)
        if self.quantize_query:
            scale = tensors["q_descale"] = scale_on(state.q_scale, query.device)
            grouped = query.unflatten(1, (self.num_kv_heads, -1))
            tensors["q"] = fp8.quantize(grouped, scale.view(-1, 1, 1), fp8.E4M3).flatten(1, 2)
        return call

    def extra_repr(self) -> str:
        heads = f"num_heads={self.num_heads}, num_kv_heads={self.num_kv_heads}"
        return f"{self.layer_name!r}, {heads}, head_size={self.head_size}, scale={self.scale:.4g}"
