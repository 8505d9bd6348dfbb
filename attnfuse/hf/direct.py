"""Running a block on the kernels with no graph.

For the length of the block's call, its linear layers get another `forward`, and its attention
modules a config that names `substitute.py`. Between calls they are plain: quantisers look for
exactly `nn.Linear`, and a lasting `forward` would keep its layer alive.
"""

import threading
import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from attnfuse.compat import hf_recording, modules
from attnfuse.hf import attention, eager, linears, substitute
from attnfuse.hf.interrupts import with_cleanup
from attnfuse.hf.substitute import ConfigView
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.runtime import choices

_lock = threading.RLock()
# Queries x keys x hidden size. Below it, the stand-ins cost more than a kernel saves over SDPA.
_SHORT_ATTENTION = 2**27


class Parts(NamedTuple):
    attentions: list[nn.Module]
    linears: list[nn.Module]
    has_hooks: bool = False  # on a module inside the block


def has_interface(block: nn.Module) -> bool:
    return any(eager.interface(type(module)) is not None for module in block.modules())


def parts_of(block: nn.Module) -> Parts | None:
    """None if only a graph can tell what the block's attention computes."""
    found = [block]
    for module in found:
        found += modules.children(module)
    attentions = [module for module in found if eager.interface(type(module)) is not None]
    layers = linears.served_among(found)
    has_hooks = any(map(hf_recording.has_other_hooks, found[1:]))
    is_known = all(_is_known(block, module) for module in attentions)
    return Parts(attentions, layers, has_hooks) if is_known else None


def _path(parent: nn.Module, module: nn.Module) -> list[nn.Module]:
    """From the parent down to the module, or nothing."""
    if parent is module:
        return [module]
    rest = next(filter(None, (_path(child, module) for child in modules.children(parent))), None)
    return [parent, *rest] if rest else []


def _is_known(block: nn.Module, module: nn.Module) -> bool:
    """Whether the module's attention function is one whose meaning is known."""
    if "config" not in vars(module) or eager.singles_out_sdpa(type(module)):
        return False
    name, function = substitute.implementation(module.config), substitute.stock_function(module)
    if name != "eager":
        is_sdpa = name == "sdpa" and eager.is_from_transformers(function)
        is_stock = is_sdpa and type(F.scaled_dot_product_attention) is types.BuiltinFunctionType
        return is_stock or function is attention.attend
    path = _path(block, module)
    # Eager attention also returns its weights, which a hook or a user's own layer may read.
    return (
        eager.is_from_transformers(function)
        and eager.obstacle(module, {}) is None
        and not any(map(hf_recording.has_other_hooks, path[1:]))
        and all(eager.has_stock_forward(each) for each in path)
    )


def stock_is_faster(
    parts: Parts, settings: substitute.Preferences, tensors: list[Tensor], kwargs: dict[str, Any]
) -> bool:
    """For a block with no cached tokens. Its input is the first of its tensors."""
    hidden = tensors[0]
    if parts.linears or settings.strict or hidden.dtype not in FLOAT_DTYPES:
        return False
    keys = max((x.shape[-2] for x in tensors if x.ndim > 1), default=1)  # perhaps an encoder's
    return (
        hidden.numel() * keys < _SHORT_ATTENTION
        and choices.preference(settings.prefer) == "measured"
        and all(substitute.implementation(module.config) == "sdpa" for module in parts.attentions)
        and not any(hf_recording.wants_weights(module, kwargs) for module in parts.attentions)
    )


def run(parts: Parts, settings: substitute.Preferences | None, call: Callable[[], Any]) -> Any:
    """Several threads may be in one module, so each stand-in counts the calls that use it."""
    outer, token = substitute.running.settings, id(call)

    def enter() -> Any:
        with _lock:
            for state in map(vars, parts.attentions):
                if type(state["config"]) is not ConfigView:
                    state["config"] = ConfigView(state["config"])
                state["config"].attnfuse_calls.add(token)
            for layer in parts.linears:
                forward = vars(layer).setdefault("forward", linears.LinearForward(layer))
                if type(forward) is linears.LinearForward:
                    forward.calls.add(token)
        substitute.running.settings = settings
        return call()

    def leave() -> None:
        substitute.running.settings = outer
        with suppress(RuntimeError):  # an interrupt may have come just before a release
            _lock.release()
        with _lock:
            for state in map(vars, parts.attentions):
                if type(view := state["config"]) is ConfigView:
                    view.attnfuse_calls.discard(token)
                    if not view.attnfuse_calls:
                        state["config"] = view.attnfuse_config
            for state in map(vars, parts.linears):
                if type(forward := state.get("forward")) is linears.LinearForward:
                    forward.calls.discard(token)
                    if not forward.calls:
                        del state["forward"]

    if settings is None or settings.turns is None:
        return with_cleanup(enter, leave)
    return settings.turns.take("direct", lambda: with_cleanup(enter, leave))


def between_calls(state: dict[str, Any]) -> dict[str, Any]:
    """An object's attributes, without the stand-ins of any thread."""
    state = state.copy()
    if type(state.get("forward")) is linears.LinearForward:
        del state["forward"]
    if type(state.get("config")) is ConfigView:
        state["config"] = state["config"].attnfuse_config
    return state
