"""Keeping transformers' hooks for `output_attentions` and its like from splitting a block.

From release 5, the first call that asks for such outputs leaves hooks on the model for good. They
read a context variable, which Dynamo can trace only if it was set inside the graph.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import transformers.modeling_utils  # noqa: F401  (it imports the module below, where there is one)

_CAPTURING = "transformers.utils.output_capturing"
_collector: Any = getattr(sys.modules.get(_CAPTURING), "_active_collector", None)


def begin(block: Any) -> dict[str, Any] | None:
    """What one block's hooks are to record into, or None if there are no such hooks."""
    if _collector is None or not _has_recording_hooks(block):
        return None
    # Empty lists, since Dynamo guards on their lengths. The hook for hidden states counts them.
    shared = _collector.get() or {}
    return {key: [] if _is_per_block(key, found) else found for key, found in shared.items()}


def _has_recording_hooks(block: Any) -> bool:
    """It runs for each block at each step, where `modules()` would be too slow."""
    modules = [block]
    for module in modules:
        if module is not None:
            for hook in module._forward_hooks.values():
                if getattr(hook, "__module__", None) == _CAPTURING:
                    return True
            modules += module._modules.values()
    return False


def has_other_hooks(module: Any) -> bool:
    """Whether the module itself has a forward hook that is not one of these."""
    if not (module._forward_hooks or module._forward_pre_hooks):
        return False
    hooks = (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    return any(getattr(hook, "__module__", None) != _CAPTURING for hook in hooks)


def is_collecting() -> bool:
    """Otherwise these hooks do nothing."""
    return _collector is not None and bool(_collector.get())


def is_recording_code(scope: dict[str, Any]) -> bool:
    return scope.get("__name__") == _CAPTURING


def wants_weights(module: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the caller has asked for attention weights, which not every model passes down."""
    if (asked := kwargs.get("output_attentions")) is not None:
        return bool(asked)
    if _collector is None or torch.compiler.is_dynamo_compiling():
        return bool(getattr(getattr(module, "config", None), "output_attentions", False))
    return any(key.endswith("attentions") for key in _collector.get() or ())


def call(recorded: dict[str, Any], forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    token = _collector.set(recorded)
    result = forward(*args, **kwargs)
    _collector.reset(token)
    return result


def end(recorded: dict[str, Any]) -> None:
    if _collector.compiling:  # the block raised an error after a graph break
        _collector.reset(None)
    for key, found in (_collector.get() or {}).items():
        if _is_per_block(key, found) and found is not recorded.get(key):
            found.extend(recorded.pop(key, ()))  # a repeat adds nothing


def _is_per_block(key: str, found: Any) -> bool:
    return isinstance(found, list) and key != "hidden_states"
