"""What `Attention` and `MLAAttention` share: a name, a cache and its scales."""

import gc
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse import stored
from attnfuse.compat.autograd import in_forward_mode
from attnfuse.runtime import lowerings
from attnfuse.serving import fp8
from attnfuse.serving.checks import FLOATS, expect, invalid, refuse_tangents
from attnfuse.serving.layers.context import ForwardContext, bound, refuse_unsupported, required
from attnfuse.serving.layers.pools import give_one_base
from attnfuse.serving.layers.scales import ScaledModule
from attnfuse.serving.layers.specs import AttentionType
from attnfuse.serving.ops.calls import UNBOUNDED, Settings, Tensors
from attnfuse.serving.ops.contents import check_contents
from attnfuse.serving.ops.ragged import program_for

Call = tuple[Tensors, int, int, Settings]

_layers: "weakref.WeakValueDictionary[str, Layer]" = weakref.WeakValueDictionary()


class State(NamedTuple):
    """Every tensor of a layer that its ops read or write. They take these as arguments."""

    kv_cache: Tensor | None = None  # the keys, if the cache is a pair of tensors
    value_cache: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    q_scale: Tensor | None = None
    alibi_slopes: Tensor | None = None
    sinks: Tensor | None = None
    kv_b_proj: Tensor | None = None
    topk_indices: Tensor | None = None


def find_layer(name: str, argument: str = "layer_name") -> "Layer":
    layer = _layers.get(name)
    if layer is None:
        raise invalid(argument, f"{name!r} is not the name of an existing layer")
    return layer


def detached(name: str, tensor: Tensor) -> Tensor:
    """A tensor apart from autograd, since layers have no gradient."""
    if in_forward_mode():
        refuse_tangents(**{name: tensor})
    return tensor.detach() if tensor.requires_grad else tensor


def scale_on(scale: Tensor | None, device: torch.device) -> Tensor:
    if scale is None:
        raise invalid("value_size", "says that the layer's tensors follow, but its scales do not")
    return scale.to(device, non_blocking=True)


def by_heads(name: str, x: Tensor, heads: int, size: int, like: Tensor) -> Tensor:
    """A layer's input as [tokens, heads, size], apart from autograd."""
    shape = (None, heads * size) if x.ndim == 2 else (None, heads, size)
    expect(name, x, shape, (like.dtype,) if like.dtype in FLOATS else FLOATS, like.device)
    x = detached(name, x)
    return x.unflatten(1, (heads, size)) if x.ndim == 2 else x


def _unlisted(cache: Any) -> Any:
    """vLLM once kept a list, with an entry for each virtual engine."""
    return cache[0] if isinstance(cache, list) and len(cache) == 1 else cache


def _as_pair(cache: Any) -> tuple[Tensor | None, Tensor | None]:
    cache = _unlisted(cache)
    if cache is None or isinstance(cache, Tensor):
        return cache, None
    if not isinstance(cache, list | tuple) or len(cache) != 2:
        raise invalid("kv_cache", "must be a tensor, or a pair of them")
    return cache[0], cache[1]


class Layer(ScaledModule):
    """A subclass's `forward` calls the unified ops, which call back `store` and `attend`."""

    attn_type = AttentionType.DECODER
    num_heads: int
    head_size_v: int
    # Orders the ops of callers that do not pass the cache: writes declare that they change this.
    cache_token: Tensor

    def __init__(
        self,
        prefix: str,
        num_kv_heads: int,
        cache_config: Any,
        quant_config: Any,
        attn_backend: str | None = None,
    ) -> None:
        if attn_backend is not None and attn_backend not in lowerings.LOWERINGS:
            raise invalid("attn_backend", f"must be in {lowerings.LOWERINGS}, not {attn_backend!r}")
        cache_dtype = getattr(cache_config, "cache_dtype", "auto")
        calibrate = getattr(cache_config, "calculate_kv_scales", False)
        scheme = getattr(quant_config, "kv_cache_scheme", None)
        if scheme is not None and cache_dtype == "auto":
            cache_dtype, calibrate = "fp8", False
        per_head = scheme is not None and scheme.get("strategy") == "attn_head"
        super().__init__((num_kv_heads,) if per_head else (), quant_config is not None, calibrate)
        self.layer_name, self.num_kv_heads, self.attn_backend = prefix, num_kv_heads, attn_backend
        default = torch.get_default_dtype()
        self.dtype = default if default in FLOATS else torch.float32
        self.block_size = getattr(cache_config, "block_size", None) or 16
        self.kv_cache_dtype = cache_dtype
        self.quantised = fp8.stored_dtype(cache_dtype, "cache_dtype") is not None
        # Unlike `calculate_kv_scales` this never changes, so calibrating costs no second graph.
        self.may_calibrate = self.quantised or calibrate
        self.kv_cache: Any = None
        self._renew_token()

    def _renew_token(self) -> None:
        """Beside the scales. No checkpoint holds it, so it must never be left on `meta`."""
        with torch.inference_mode(False):
            token = torch.zeros(1, dtype=torch.int32, device=self._k_scale.device)
        self.register_buffer("cache_token", token, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        self._renew_token()
        cast = fn(self._k_scale.new_empty(0, dtype=self.dtype)).dtype
        self.dtype = cast if cast in FLOATS else self.dtype
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        if self.cache_token.device != self._k_scale.device:
            self._renew_token()

    def claim_name(self) -> None:
        """The last step of construction, so that a layer that failed holds no name."""
        if self.layer_name in _layers:
            gc.collect()  # its holder may be garbage in a cycle
        if self.layer_name in _layers:
            raise ValueError(f"Duplicate layer name: {self.layer_name!r}; give each its own prefix")
        _layers[self.layer_name] = self

    def __setstate__(self, state: Any) -> None:
        """A copy must claim its name, or its ops would find the original and use its cache."""
        super().__setstate__(self.restored(stored.upgraded_layer(state)))
        self.claim_name()
        self._own_scales()
        self._renew_token()
        self.kv_cache = self.kv_cache  # a pickle loses which tensors are views

    def restored(self, state: stored.State) -> stored.State:
        """Undoes a subclass's `__getstate__`, which keeps private classes out of a pickle."""
        return state

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "kv_cache":
            self._cache_bytes: Any = None
            if not torch.compiler.is_compiling():
                give_one_base(value, list(_layers.values()))

    def get_attn_backend(self) -> str:
        cache = self.kv_cache[0] if isinstance(self.kv_cache, list | tuple) else self.kv_cache
        device = (self.cache_token if cache is None else cache).device
        return lowerings.choose(device, self.attn_backend or lowerings.forced())

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Take the scales that a checkpoint gave, and the dtype of an `auto` cache."""
        self.dtype = act_dtype
        self.settle_scales()

    def cache_dtype(self) -> torch.dtype:
        name = self.kv_cache_dtype
        return fp8.stored_dtype(name) or fp8.PLAIN_DTYPES.get(name, self.dtype)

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
        return _unlisted(self.kv_cache)

    def cache_tensors(self) -> tuple[Tensor | None, Tensor | None]:
        """The first two fields of a `State`."""
        return _as_pair(self.kv_cache if self._cache_bytes is None else self._cache_bytes)

    def cache_in(self, state: State) -> Any:
        """The cache that an op was given, in the form in which it was bound."""
        keys, values = state.kv_cache, state.value_cache
        if keys is None:
            raise invalid("kv_cache", f"of {self.layer_name!r} is not set: see get_kv_cache_spec")
        if self._cache_bytes is None and values is None:
            return keys
        own_keys, own_values = _as_pair(self.kv_cache)
        if self._cache_bytes is not None and own_keys is not None:
            keys = keys.view(own_keys.dtype)
            if values is not None and own_values is not None:
                values = values.view(own_values.dtype)
        if keys is own_keys and values is own_values:
            return self.bound_cache()
        return keys if values is None else (keys, values)

    def state_for(self, query: Tensor) -> State:
        """`state`, checked before anything is written."""
        state = self.state()
        for name, tensor in zip(State._fields, state):
            if tensor is not None and tensor.is_meta and not query.is_meta:
                raise invalid(name, f"of {self.layer_name!r} is on the meta device: it has no data")
        return state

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
        if metadata is None:
            return
        refuse_unsupported(metadata)

        def check() -> None:
            typed = fp8.typed(keys, self.kv_cache_dtype)
            count = 2**31 - 1 if tokens is None else tokens
            query = typed.new_empty(()).expand(count, *keys.shape[2:])
            call = self.paged_call(metadata, query, typed, typed, Settings("layer", torch.float32))
            check_contents(call[0], program_for(*call)[1], "layer")

        # A failed check ends the process on a GPU, so edits there are left to the kernels' checks.
        names = ("query_start_loc", "seq_lens", "block_table") if keys.is_cpu else ()
        maxima = bound(metadata, "max_query_len", -1), bound(metadata, "max_seq_len", -1)
        seen = ("checked", id(metadata), keys.shape[:2], keys.device, tokens, maxima)
        context.remembered(seen, [required(metadata, name) for name in names], check)

    def state(self) -> State:
        raise NotImplementedError

    def store(
        self, context: ForwardContext, state: State, key: Tensor, value: Tensor, slots: Tensor
    ) -> None:
        raise NotImplementedError

    def attend(self, context: ForwardContext, state: State, metadata: Any, *inputs: Any) -> Tensor:
        raise NotImplementedError

    def cache_owner(self) -> "Layer | None":
        """The layer whose cache this one reads."""
        return self
