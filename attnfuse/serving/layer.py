"""What `Attention` and `MLAAttention` share: a name, a cache and its scales."""

import gc
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnfuse import kernels
from attnfuse.serving import fp8
from attnfuse.serving.calls import UNBOUNDED, Settings, Tensors
from attnfuse.serving.checks import FLOATS, expect, invalid
from attnfuse.serving.contents import check_contents
from attnfuse.serving.context import ForwardContext, bound, required
from attnfuse.serving.ragged import prepare

Call = tuple[Tensors, int, int, Settings]

_SCALES = ("q_scale", "k_scale", "v_scale", "prob_scale")
_layers: "weakref.WeakValueDictionary[str, Layer]" = weakref.WeakValueDictionary()


def find_layer(name: str, argument: str = "layer_name") -> "Layer":
    layer = _layers.get(name)
    if layer is None:
        raise invalid(argument, f"{name!r} is not the name of an existing layer")
    return layer


def by_heads(name: str, x: Tensor, heads: int, size: int, like: Tensor) -> Tensor:
    """A layer's input as [tokens, heads, size], apart from autograd."""
    expect(name, x, (None, heads * size) if x.ndim == 2 else (None, heads, size), FLOATS)
    expect(name, x, None, (like.dtype,), like.device)
    x = x.detach() if x.requires_grad else x
    return x.unflatten(1, (heads, size)) if x.ndim == 2 else x


class Layer(nn.Module):
    """A subclass's `forward` calls the unified ops, which call back `store` and `attend`."""

    q_range, k_range, v_range = 200.0, 200.0, 100.0
    num_heads: int
    head_size_v: int
    _q_scale: Tensor
    _k_scale: Tensor
    _v_scale: Tensor
    _prob_scale: Tensor
    # The compiler cannot see the cache. This stands in for it: writes declare that they change it
    # and reads take it, so none is dropped or reordered.
    cache_token: Tensor

    def __init__(
        self,
        prefix: str,
        num_kv_heads: int,
        cache_config: Any,
        quant_config: Any,
        attn_backend: str | None = None,
    ) -> None:
        super().__init__()
        if attn_backend is not None and attn_backend not in kernels.LOWERINGS:
            raise invalid("attn_backend", f"must be in {kernels.LOWERINGS}, not {attn_backend!r}")
        self.layer_name, self.num_kv_heads, self.attn_backend = prefix, num_kv_heads, attn_backend
        self.dtype = torch.get_default_dtype()
        self.block_size = getattr(cache_config, "block_size", None) or 16
        self.kv_cache_dtype = getattr(cache_config, "cache_dtype", "auto")
        self.calculate_kv_scales = getattr(cache_config, "calculate_kv_scales", False)
        scheme = getattr(quant_config, "kv_cache_scheme", None)
        if scheme is not None and self.kv_cache_dtype == "auto":
            self.kv_cache_dtype, self.calculate_kv_scales = "fp8", False
        self.quantised = fp8.stored_dtype(self.kv_cache_dtype, "cache_dtype") is not None
        # Unlike `calculate_kv_scales` this never changes, so calibrating costs no second graph.
        self.may_calibrate = self.quantised or self.calculate_kv_scales
        self.kv_cache: Any = None
        self.register_buffer("cache_token", torch.zeros(1, dtype=torch.int32), persistent=False)
        per_head = scheme is not None and scheme.get("strategy") == "attn_head"
        for name in _SCALES:
            shape = (num_kv_heads,) if per_head and name != "prob_scale" else ()
            self.register_buffer(f"_{name}", torch.ones(shape, dtype=torch.float32))
            if quant_config is not None:  # negative until a checkpoint says otherwise
                unset = torch.full(shape, -1.0, dtype=torch.float32)
                self.register_parameter(name, nn.Parameter(unset, requires_grad=False))

    def claim_name(self) -> None:
        """The last step of construction, so that a layer that failed holds no name."""
        if self.layer_name in _layers:
            gc.collect()  # its holder may be garbage in a cycle
        if self.layer_name in _layers:
            raise ValueError(f"Duplicate layer name: {self.layer_name!r}; give each its own prefix")
        _layers[self.layer_name] = self

    def __setstate__(self, state: Any) -> None:
        """A copy that kept the name unclaimed would run on the original's cache."""
        super().__setstate__(state)
        self.claim_name()

    def get_attn_backend(self) -> str:
        cache = self.kv_cache[0] if isinstance(self.kv_cache, list | tuple) else self.kv_cache
        device = (self.cache_token if cache is None else cache).device
        return kernels.choose(device, self.attn_backend or kernels.forced())

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Take the scales that a checkpoint gave. One of k's and v's stands for both."""
        self.dtype = act_dtype
        if not hasattr(self, "k_scale"):
            return
        found = {name: getattr(self, name).detach().float() for name in _SCALES}
        loaded = {name: scale for name, scale in found.items() if (scale > 0).all()}
        for name, other in (("k_scale", "v_scale"), ("v_scale", "k_scale"), ("q_scale", "k_scale")):
            if name not in loaded and other in loaded:
                loaded[name] = loaded[other]
        for name in _SCALES:
            setattr(self, f"_{name}", loaded.get(name, torch.ones_like(found[name])).clone())
            delattr(self, name)
        if "k_scale" in loaded:
            self.calculate_kv_scales = False

    def calc_kv_scales(self, query: Tensor, key: Tensor | None, value: Tensor | None) -> None:
        if query.shape[0] == 0:
            return
        sources = (query, self.q_range), (key, self.k_range), (value, self.v_range)
        for name, (x, span) in zip(("_q_scale", "_k_scale", "_v_scale"), sources):
            if x is not None:
                shape = getattr(self, name).shape
                by_head = x.detach().abs().reshape(x.shape[0], shape.numel(), -1)
                top = by_head.amax((0, 2)).float().view(shape)
                setattr(self, name, torch.where(top > 0, top / span, 1.0))
        self.calculate_kv_scales = False

    def cache_dtype(self) -> torch.dtype:
        return fp8.stored_dtype(self.kv_cache_dtype) or self.dtype

    def page_size(self, vllm_config: Any) -> int:
        config = getattr(vllm_config, "cache_config", None)
        return getattr(config, "block_size", None) or self.block_size

    def new_output(self, query: Tensor, shape: Sequence[int] | None) -> Tensor | None:
        if shape is None:
            return None
        needed = query.shape[0] * self.num_heads * self.head_size_v
        if len(shape) < 2 or math.prod(shape) != needed:
            raise invalid("output_shape", "must hold num_heads values of each token")
        return query.new_empty(shape)

    def bound_cache(self) -> Any:
        cache = self.kv_cache
        if cache is None:
            raise invalid("kv_cache", f"of {self.layer_name!r} is not set: see get_kv_cache_spec")
        # vLLM once kept a list, with an entry for each virtual engine.
        return cache[0] if isinstance(cache, list) and len(cache) == 1 else cache

    def paged_call(
        self, metadata: Any, query: Tensor, keys: Tensor, values: Tensor, settings: Settings
    ) -> Call:
        tensors = {
            "q": query,
            "k": fp8.typed(keys, self.kv_cache_dtype),
            "v": fp8.typed(values, self.kv_cache_dtype),
            "cu_seqlens_q": required(metadata, "query_start_loc"),
            "seqused_k": required(metadata, "seq_lens"),
            "block_table": required(metadata, "block_table"),
        }
        max_q = bound(metadata, "max_query_len", query.shape[0])
        return tensors, max_q, bound(metadata, "max_seq_len", UNBOUNDED), settings

    def check_batch(self, context: ForwardContext, keys: Tensor, tokens: int | None) -> None:
        """Refuse bad metadata before the first write, and not again for each layer."""
        metadata = context.metadata_for(self.layer_name)
        seen = ("checked", id(metadata), keys.shape[:2], keys.device, tokens)
        if metadata is not None and seen not in context.shared:
            keys = fp8.typed(keys, self.kv_cache_dtype)
            query = keys.new_empty(()).expand(
                2**31 - 1 if tokens is None else tokens, *keys.shape[2:]
            )
            call = self.paged_call(metadata, query, keys, keys, Settings("layer", torch.float32))
            check_contents(call[0], prepare(*call)[1], "layer")
            context.shared[seen] = True

    def store(self, context: ForwardContext, key: Tensor, value: Tensor, slots: Tensor) -> None:
        raise NotImplementedError

    def attend(self, context: ForwardContext, metadata: Any, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def cache_owner(self) -> "Layer | None":
        """The layer whose cache this one reads."""
        return self
