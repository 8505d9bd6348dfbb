"""The methods that `enable` shadows on one model.

They are objects and not closures, so that a copy of the model gets hooks bound to the copy.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from transformers import PreTrainedModel

from attnfuse import options
from attnfuse import torch_internals as internals
from attnfuse.hf import batching

_BACKENDS = ("attnfuse", "attnfuse_eager")


@dataclass(frozen=True)
class Compiler:
    backend: str
    mode: str | None
    options: Mapping[str, Any] | None

    def __post_init__(self) -> None:
        if self.backend not in _BACKENDS:
            raise ValueError(f"attnfuse: backend must be one of {_BACKENDS}, not {self.backend!r}")
        options.parse(self.mode, self.options)

    def __call__(self, function: Callable[..., Any], dynamic: bool | None) -> Callable[..., Any]:
        # `torch.compile` takes a mode or options, not both. A mode is only a set of options.
        merged = options.parse(self.mode, None).inductor | dict(self.options or {})
        return torch.compile(function, backend=self.backend, dynamic=dynamic, options=merged)


class _Hook:
    def __init__(self, model: Any, name: str, compiler: Compiler) -> None:
        self.model, self.compiler = model, compiler
        self.shadowed = vars(model).get(name)  # another library's hook
        self.original = getattr(model, name)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` reads it to choose its arguments."""
        return inspect.signature(self.original)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


class _Forward(_Hook):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return self.original(*args, **kwargs)
        with internals.compiling_for_generation():
            if batching.is_in_use(self.model):
                return batching.forward(self._batched, self.original, args, kwargs)
            return self._symbolic(*args, **kwargs)

    @cached_property
    def _symbolic(self) -> Callable[..., Any]:
        return self.compiler(self.original, dynamic=True)

    @cached_property
    def _batched(self) -> Callable[..., Any]:
        """Here every size that changes is known, and marked."""
        return self.compiler(self.original, dynamic=None)


class _CompiledCall(_Hook):
    """Keeps `generate` from handing the model to plain Inductor."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model.__call__


class _InitBatching(_Hook):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return batching.make_manager(self.model, lambda: self.original(*args, **kwargs))


_HOOKS = {
    "forward": _Forward,
    "get_compiled_call": _CompiledCall,
    "init_continuous_batching": _InitBatching,
}


def install(model: Any, compiler: Compiler) -> None:
    remove(model)
    hooks = [(model, name, hook) for name, hook in _HOOKS.items() if hasattr(model, name)]
    if model.config.is_encoder_decoder:  # `generate` calls the encoder by itself
        hooks.append((model.get_encoder(), "forward", _Forward))
    for module, name, hook in hooks:
        if not isinstance(getattr(module, name), _Hook):
            setattr(module, name, hook(module, name, compiler))


def remove(model: Any) -> None:
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"attnfuse: expected a transformers model, not {type(model).__name__}")
    for module in model.modules():
        for name in _HOOKS:
            if isinstance(hook := vars(module).get(name), _Hook):
                delattr(module, name)
                if hook.shadowed is not None:
                    setattr(module, name, hook.shadowed)
