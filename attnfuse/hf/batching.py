"""Continuous batching: the attention implementation, and how a model is switched to it."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.generation.continuous_batching.cache import HookedDummyCache, PagedAttentionCache

from attnfuse import torch_internals as internals
from attnfuse.hf.pages import Step

# transformers builds no dense mask for a name that contains "flash".
_IMPLEMENTATION = "attnfuse_flash"
# What the step stands in for, or what would only make Dynamo guard on it.
_SCHEDULE = (
    "cache",
    "cu_seq_lens_q",
    "cu_seq_lens_k",
    "max_length_q",
    "max_length_k",
    "read_index",
    "write_index",
    "block_table",
    "logits_indices",
    "logits_processor_args",
)


def make_manager(model: Any, make: Callable[[], Any]) -> Any:
    """The manager puts the model's own implementation back when it stops."""
    if is_in_use(model):
        return make()
    previous = model.config._attn_implementation
    model.config._attn_implementation = _IMPLEMENTATION
    try:
        manager = make()
    except BaseException:
        model.config._attn_implementation = previous
        raise
    manager._original_attn_impl = previous
    manager.start = functools.partial(_start, manager)
    return manager


def _start(manager: Any) -> None:
    """A manager that has stopped can be started again."""
    type(manager).start(make_manager(manager.model, lambda: manager))


def is_in_use(model: Any) -> bool:
    return getattr(getattr(model, "config", None), "_attn_implementation", None) == _IMPLEMENTATION


def forward(
    compiled: Callable[..., Any], plain: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    cache = kwargs.get("cache")
    if isinstance(cache, HookedDummyCache):
        return plain(*args, **kwargs, attnfuse_step=None)
    if not isinstance(cache, PagedAttentionCache):
        raise RuntimeError(
            "attnfuse: stop the model's continuous batching manager before other use"
        )
    step = Step(cache, kwargs)
    kept = kwargs.get("logits_to_keep")
    lone = isinstance(kept, Tensor) and len(kept) == 1 and kwargs["input_ids"].shape[1] > 1
    if lone:  # a length of one would need a graph of its own
        kwargs = kwargs | {"logits_to_keep": kwargs["logits_to_keep"].expand(2)}
    inputs = {name: _fresh(value) for name, value in kwargs.items() if name not in _SCHEDULE}
    output = compiled(*args, **inputs, cache=step, attnfuse_step=step)
    if lone:
        output.logits = output.logits[:, :1]
    return output


def _fresh(value: Any) -> Any:
    """The scheduler's tensors are slices of one buffer, and their last size changes."""
    return internals.with_symbolic_length(value.clone()) if isinstance(value, Tensor) else value


def _attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head size]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    step = kwargs.get("attnfuse_step", ...)
    if step is None:  # a dry run, from which transformers takes only the cache's shapes
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
    if step is ...:
        raise RuntimeError("attnfuse: this model does not pass its keywords on to its attention")
    if attention_mask is not None or kwargs.get("position_bias") is not None:
        raise NotImplementedError(
            "attnfuse: continuous batching takes no mask or bias of a model's"
        )
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    sinks = kwargs.get("s_aux", getattr(module, "sinks", None))
    layer = kwargs["attnfuse_layer"] if "attnfuse_layer" in kwargs else step.sharer(module)
    return step.attend(layer, query, key, value, scale, kwargs.get("softcap"), sinks), None


AttentionInterface.register(_IMPLEMENTATION, _attention)
