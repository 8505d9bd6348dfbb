"""The methods that `enable` shadows on one model.

They are objects and not closures, so that a copy of the model gets hooks bound to the copy.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, CompileConfig, EncoderDecoderCache, PreTrainedModel

from attnfuse.compat import dynamo, hf_recording, modules
from attnfuse.hf import blocks, focus, linears, pages, returned_weights
from attnfuse.hf.compiler import Compiler


class Hook:
    def __init__(self, module: Any, name: str, compiler: Compiler) -> None:
        self.module, self.name, self.compiler = module, name, compiler
        self.shadowed = vars(module).get(name)  # another library's hook

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "model" in state:  # pickled by version 0.1, which compiled every model whole
            kept = {key: state[key] for key in ("compiler", "shadowed")}
            state = kept | {"module": state["model"], "name": _NAMES[type(self)], "is_whole": True}
        vars(self).update(state)

    @property
    def original(self) -> Callable[..., Any]:
        if self.shadowed is not None:
            return self.shadowed
        return getattr(type(self.module), self.name).__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and `Trainer` read it to choose their arguments."""
        return inspect.signature(self.original)

    def __getattr__(self, name: str) -> Any:
        if name in ("__code__", "__name__"):  # `torch.export` reads them
            return getattr(self.original, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        compiler = torch.compiler
        if compiler.is_dynamo_compiling() or compiler.is_exporting() or torch.jit.is_tracing():
            if self.shadowed is not None:
                return self.shadowed(*args, **kwargs)
            # Not through `original`, since Dynamo 2.11 cannot trace the binding of a method.
            return getattr(type(self.module), self.name)(self.module, *args, **kwargs)
        return self.run(*args, **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class _Generate(Hook):
    """It reports the compiling of all its steps together."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.compiler.progress.call():
            return self.original(*args, **kwargs)


class _Forward(Hook):
    """The `forward` of a model whose blocks are compiled, unless they turn out to need it whole."""

    is_whole = False

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        with self.compiler.progress.call():
            if not self.is_whole or pages.has_stock_cache(kwargs):
                config = self.module.config
                asked = kwargs.get("output_attentions") or getattr(config, "output_attentions", 0)
                with returned_weights.abandoning_the_call(allowed=not asked):
                    return self.original(*args, **kwargs)
                self.is_whole = True
            return self.compiler.run(type(self.module), self.original, args, kwargs)


class _Whole(Hook):
    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        if pages.has_stock_cache(kwargs):
            return self.original(*args, **kwargs)
        return self.compiler.run(type(self.module), self.original, args, kwargs)


class _Block(Hook):
    def __init__(self, block: blocks.Block, compiler: Compiler) -> None:
        super().__init__(block.module, "forward", compiler)
        self.owner, self.cache_index = block.owner, block.cache_index

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        # A compiled block's weights would be a side result, with no gradient of their own.
        is_studied = torch.is_grad_enabled() and hf_recording.wants_weights(self.owner, kwargs)
        if is_studied or pages.has_stock_cache(kwargs) or modules.has_global_hooks():
            return self.original(*args, **kwargs)
        values = (*args, *kwargs.values())
        first = next((value for value in values if isinstance(value, Tensor)), None)
        tokens = first.shape[-2] if first is not None and first.ndim > 1 else 0
        with ExitStack() as stack:
            for value in values:
                if isinstance(value, pages.Step):
                    stack.enter_context(focus.Focus(value, self.cache_index, 0, may_grow=False))
                elif isinstance(value, Cache):
                    stack.enter_context(focus.on(value, self.cache_index, tokens))
            if (recorded := hf_recording.begin(self.owner)) is not None:
                stack.callback(hf_recording.end, recorded)
            return self.compiler.run(type(self.module), self.original, args, kwargs, recorded)


class _OutputLayer(Hook):
    def run(self, input: Tensor) -> Tensor:  # type: ignore[override]
        return linears.call(self.module, input)


class _CompiledCall(Hook):
    """`generate` asks for this on a GPU with a static cache, to replay each step as a CUDA graph.
    Such a graph has to span the step, so the model is compiled whole, in the mode asked for."""

    def run(self, compile_config: Any = None) -> Callable[..., Any]:  # type: ignore[override]
        config = compile_config or CompileConfig()
        compiler = self.compiler.with_defaults(config.mode, config.options)

        def step(*args: Any, **kwargs: Any) -> Any:
            for value in kwargs.values():
                _keep_addresses(value)
            return compiler.run(type(self.module), self.module, args, kwargs)

        return step


class _InitBatching(Hook):
    """Only found in pickles of version 0.1."""

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.original(*args, **kwargs)


_NAMES: dict[type, str] = {
    _Forward: "forward",
    _CompiledCall: "get_compiled_call",
    _InitBatching: "init_continuous_batching",
}


def _keep_addresses(cache: Any) -> None:
    """A static cache does this itself, unless it was first filled inside a compiled block."""
    if isinstance(cache, EncoderDecoderCache):
        _keep_addresses(cache.self_attention_cache)
        _keep_addresses(cache.cross_attention_cache)
    elif getattr(cache, "is_compileable", False):
        for layer in getattr(cache, "layers", ()):
            for held in vars(layer).values():
                for tensor in held.values() if isinstance(held, dict) else [held]:
                    if isinstance(tensor, Tensor):
                        dynamo.keep_address(tensor)


def install(given: Any, compiler: Compiler) -> None:
    model = _transformers_model(given)
    remove(model)
    # The next block's replay of a CUDA graph would overwrite the result of the one before.
    replays = compiler.backend.options.get("triton.cudagraphs") and torch.cuda.is_available()
    found = [] if replays else blocks.find(model)
    hooks: list[Hook] = [_Block(block, compiler) for block in found]
    hooks.append((_Forward if found else _Whole)(model, "forward", compiler))
    if found:
        compiler.symbolic_attributes = blocks.numbering_attributes(found)
        head = blocks.output_layer(model)
        if type(head) is nn.Linear and "forward" not in vars(head):
            hooks.append(_OutputLayer(head, "forward", compiler))
    elif model.config.is_encoder_decoder and model.get_encoder() is not model:
        hooks.append(_Whole(model.get_encoder(), "forward", compiler))  # `generate` calls it apart
    for name, kind in (("generate", _Generate), ("get_compiled_call", _CompiledCall)):
        if hasattr(type(model), name):
            hooks.append(kind(model, name, compiler))
    for hook in hooks:
        setattr(hook.module, hook.name, hook)


def remove(given: Any) -> None:
    for module in _transformers_model(given).modules():
        for name, hook in list(vars(module).items()):
            if isinstance(hook, Hook) and name == hook.name:
                delattr(module, name)
                if hook.shadowed is not None:
                    setattr(module, name, hook.shadowed)


def is_installed(model: Any) -> bool:
    return any(isinstance(value, Hook) for value in vars(model).values())


def _transformers_model(given: Any) -> Any:
    """The model itself, or the only one inside a wrapper such as PEFT's."""

    def outermost(module: nn.Module) -> set[nn.Module]:
        if isinstance(module, PreTrainedModel):
            return {module}
        return {model for child in module.children() for model in outermost(child)}

    found = outermost(given) if isinstance(given, nn.Module) else set()
    if len(found) != 1:
        raise TypeError(f"attnfuse: expected a transformers model, not {type(given).__name__}")
    return found.pop()
