"""What the methods of a model and of its blocks do after `enable`.

Each takes the module, the method that it had before, and the call's arguments. A role holds no
module, so that copies may share it and it keeps nothing alive.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, CompileConfig, EncoderDecoderCache

from attnfuse.compat import dynamo, hf_recording, hf_transforms, modules
from attnfuse.hf import (
    blocks,
    callers,
    direct,
    fallbacks,
    focus,
    growth,
    linear_attention,
    linears,
    losses,
    pages,
    pickles,
    progress,
    returned_weights,
    unpad,
)
from attnfuse.hf.compiler import Compiler
from attnfuse.hf.interrupts import with_cleanup
from attnfuse.hf.replay import steps

Method = Callable[..., Any]


@dataclass
class ModelRole:
    compiler: Compiler
    is_whole: bool  # it is compiled whole, and not block by block

    def __reduce__(self) -> Any:
        return pickles.restore, ("model", self.compiler, self.is_whole)

    def forward(self, model: Any, original: Method, args: Any, kwargs: Any) -> Any:
        def whole() -> Any:
            self.is_whole = True
            if _must_not_compile(self.compiler, kwargs):
                return original(*args, **kwargs)
            return self.compiler.run(type(model), original, args, kwargs)

        def by_blocks() -> Any:
            head = blocks.output_layer(model)
            call = callers.call_as_caller(original, args, kwargs)
            parts = direct.Parts([], linears.served_among([head]))

            def step() -> Any:
                run = functools.partial(direct.run, parts, None, call)
                if kwargs.get("output_hidden_states") or kwargs.get("output_attentions"):
                    return run()  # release 4 collects them by changing the blocks at every call
                return steps.while_stepping(self.compiler.recordings, run)

            return losses.with_a_fused_loss(self.compiler, model, head, kwargs, step)

        def run() -> Any:
            if self.is_whole:
                return whole()
            if kwargs.get("output_attentions") or getattr(model.config, "output_attentions", False):
                return by_blocks()
            return returned_weights.by_blocks_or_whole(by_blocks, whole)

        result = progress.call(run)
        return unpad.with_zeros(result, original, args, kwargs) if self.compiler.unpads else result

    def generate(self, model: Any, original: Method, args: Any, kwargs: Any) -> Any:
        call, recordings = callers.call_as_caller(original, args, kwargs), self.compiler.recordings
        return progress.call(
            lambda: growth.while_generating(lambda: steps.while_generating(recordings, call))
        )

    def get_compiled_call(self, model: Any, original: Method, args: Any, kwargs: Any) -> Method:
        """`generate` asks for this on a GPU with a static cache, to replay each step as a CUDA
        graph. That has to span the step, so the model is compiled whole, in the mode asked for."""
        config = next(iter((*args, *kwargs.values())), None) or CompileConfig()
        compiler = self.compiler.with_defaults(config.mode, config.options)

        def step(*args: Any, **kwargs: Any) -> Any:
            if _must_not_compile(self.compiler, kwargs):
                return model(*args, **kwargs)
            for value in kwargs.values():
                _keep_addresses(value)
            return compiler.run(type(model), model, args, kwargs)

        return step


@dataclass
class BlockRole:
    compiler: Compiler
    cache_index: int
    has_interface: bool = False  # its model calls attention through transformers' interface
    has_delta_rule: bool | None = None  # found at the first call, in each process

    def __reduce__(self) -> Any:
        return pickles.restore, ("block", self.compiler, self.cache_index, self.has_interface)

    def forward(self, block: Any, original: Method, args: Any, kwargs: Any) -> Any:
        if self.has_delta_rule is None:
            self.has_delta_rule = linear_attention.wrap_fallbacks(block)
        if self.has_delta_rule:
            return linear_attention.with_our_kernel(
                lambda: self._run(block, original, args, kwargs)
            )
        return self._run(block, original, args, kwargs)

    def _run(self, block: Any, original: Method, args: Any, kwargs: Any) -> Any:
        compiler = self.compiler
        may_skip_graph = self.has_interface and (compiler.unpads or not compiler.wants_graphs)
        if may_skip_graph and (step := steps.current_step(compiler.recordings)) is not None:
            result = step.block(block, self.cache_index, original, args, kwargs, compiler.settings)
            if result is not NotImplemented:
                returned_weights.a_block_has_run()
                return result
        if _must_not_compile(compiler, kwargs, block):
            return original(*args, **kwargs)
        given = (*args, *kwargs.values())
        tensors = [x for x in given if isinstance(x, Tensor)]
        if not (tensors and may_skip_graph):
            return self._compiled(block, original, args, kwargs)
        is_direct = compiler.unpads or not _repays_a_graph(block, tensors[0], args, kwargs)
        parts = direct.parts_of(block) if is_direct else None
        if parts is None:
            return self._compiled(block, original, args, kwargs)
        returned_weights.a_block_has_run()
        if compiler.unpads:
            return unpad.run(parts, compiler.settings, original, args, kwargs)

        used = parts if linears.can_gain(tensors[0]) else parts._replace(linears=[])
        run = functools.partial(original, *args, **kwargs)
        has_no_past = focus.has_no_past(given, self.cache_index)
        if not (has_no_past and direct.stock_is_faster(used, compiler.settings, tensors, kwargs)):
            run = functools.partial(direct.run, used, compiler.settings, run)
        return focus.call(run, given, self.cache_index)

    def _compiled(self, block: Any, original: Method, args: Any, kwargs: Any) -> Any:
        recorded = hf_recording.begin(block)

        def run() -> Any:
            return self.compiler.run(type(block), original, args, kwargs, recorded)

        def run_focused() -> Any:
            return focus.call(run, (*args, *kwargs.values()), self.cache_index)

        if recorded is None:
            return run_focused()
        return with_cleanup(run_focused, lambda: hf_recording.end(recorded))


pickles.register("model", ModelRole)
pickles.register("block", BlockRole)


def _repays_a_graph(block: Any, hidden: Tensor, args: Any, kwargs: Any) -> bool:
    """Training and serving repeat for long, and on a GPU a graph saves most of the launches. A
    static cache is not replayed, and whoever chooses one expects its steps to be compiled."""
    trains = block.training and torch.is_grad_enabled()
    if trains or "attnfuse_step" in kwargs or not hidden.is_cpu:
        return True
    is_step = hidden.ndim > 2 and hidden.shape[-2] == 1
    return is_step and any(
        isinstance(x, Cache) and x.is_compileable for x in (*args, *kwargs.values())
    )


def _must_not_compile(compiler: Compiler, kwargs: Any, block: Any = None) -> bool:
    if pages.has_stock_cache(kwargs):
        return True
    if modules.has_global_hooks():
        reason = "a hook is registered for all modules"
    elif transform := hf_transforms.active():
        reason = f"it is under {transform}"
    elif block is not None and _weights_need_gradients(block, kwargs):
        reason = "its attention weights are asked for with gradients on"
    else:
        return False
    fallbacks.warn_once(compiler, f"this model runs uncompiled, as {reason}")
    returned_weights.a_block_has_run()
    return True


def _weights_need_gradients(block: Any, kwargs: Any) -> bool:
    """A compiled block's weights would be a side result, with no gradient of their own."""
    return torch.is_grad_enabled() and any(
        hf_recording.wants_weights(module, kwargs) for module in block.modules()
    )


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
