"""Giving a model and its blocks their roles, and taking them away again."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from attnfuse.hf import blocks, direct, subclasses, unpad
from attnfuse.hf.compiler import Compiler
from attnfuse.hf.roles import BlockRole, ModelRole


def install(given: Any, compiler: Compiler) -> None:
    model = _transformers_model(given)
    if compiler.unpads:
        unpad.require_possible(model, blocks.find(model))
    remove(model)
    _keep_freed_memory()
    # The next block's replay of a CUDA graph would overwrite the result of the one before.
    replays = compiler.backend.options.get("triton.cudagraphs") and torch.cuda.is_available()
    found = [] if replays and not compiler.unpads else blocks.find(model)
    if found:
        compiler.symbolic_attributes = blocks.numbering_attributes(found)
    elif model.config.is_encoder_decoder and model.get_encoder() is not model:
        # `generate` calls it apart.
        subclasses.enter(model.get_encoder(), ModelRole(compiler, is_whole=True))
    owners = {block.owner for block in found if direct.has_interface(block.module)}
    for block in found:
        role = BlockRole(compiler, block.cache_index, has_interface=block.owner in owners)
        subclasses.enter(block.module, role)
    subclasses.enter(model, ModelRole(compiler, is_whole=not found))


def _keep_freed_memory() -> None:
    """glibc hands freed memory back to the system unless it has seen a larger block come and go.
    A prompt's temporaries would then be faulted in again at every layer. No page is touched."""
    torch.empty(2**25 - 2**16, dtype=torch.uint8, device="cpu")


def remove(given: Any) -> None:
    for module in _transformers_model(given).modules():
        subclasses.leave(module)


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
