"""The private PyTorch APIs behind compiling one block of a model for all its layers."""

import importlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock

GRAPH_LIMIT = 256  # for one function; Dynamo's own is 8


class _OnMiss:
    """Dynamo's frame callback, which it calls only when no compiled code fits."""

    def __init__(self, callback: Any, around: Callable[[], AbstractContextManager[Any]]) -> None:
        vars(self).update(vars(callback))  # Dynamo finds the backend through these
        self.callback, self.around = callback, around

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Older releases keep settings for the whole process, so the lock is taken first.
        with compile_lock, self.around():
            return self.callback(*args, **kwargs)


def compile_with(
    function: Callable[..., Any],
    backend: Callable[..., Any],
    around: Callable[[], AbstractContextManager[Any]],
) -> Callable[..., Any]:
    """`torch.compile`, with `around()` entered while it compiles and at no other time."""
    context: Any = torch._dynamo.optimize(backend)
    if hasattr(context, "callback"):  # not under TORCHDYNAMO_DISABLE
        context.callback = _OnMiss(context.callback, around)
    return context(function)


@contextmanager
def settings_for_sharing(symbolic_attributes: Iterable[str]) -> Iterator[None]:
    """Make one graph serve every size, and every value of the named int attributes."""
    dynamo: Any = torch._dynamo.config
    compiler: Any = torch.compiler.config
    shapes: Any = importlib.import_module("torch.fx.experimental._config")
    settings = {
        "assume_static_by_default": False,
        "specialize_float": True,
        # Another layer may have hooks that the traced one lacked.
        "skip_nnmodule_hook_guards": False,
        # Otherwise a checkpointed layer that so much as logs reaches no backend.
        "skip_fwd_side_effects_in_bwd_under_checkpoint": True,
        "recompile_limit": max(dynamo.recompile_limit, GRAPH_LIMIT),
        "accumulated_recompile_limit": max(dynamo.accumulated_recompile_limit, GRAPH_LIMIT),
    }
    patterns = [rf".*\.{re.escape(name)}$" for name in symbolic_attributes]
    sources = ",".join(filter(None, [compiler.dynamic_sources, *patterns]))
    with (
        dynamo.patch(settings),
        compiler.patch(dynamic_sources=sources),
        shapes.patch(use_duck_shape=False),  # it ties sizes together that are equal by chance
    ):
        yield


def graphs_of(function: Callable[..., Any]) -> int:
    return len(torch._dynamo.eval_frame._debug_get_cache_entry_list(function.__code__))
