"""Finding the repeated blocks of a model, by its structure alone."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import PreTrainedModel


@dataclass(frozen=True)
class Block:
    module: nn.Module
    owner: nn.Module  # the innermost transformers model around it
    cache_index: int  # a guess at its layer of the cache; a wrong one costs only compile time


def find(model: Any) -> list[Block]:
    """Empty unless the blocks hold most of the weights, since attention may then lie elsewhere."""
    blocks = list({block.module: block for block in _outermost(model, model)}.values())
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends = {w for module in [*tables, output_layer(model)] if module for w in module.parameters()}
    inside = {weight for block in blocks for weight in block.module.parameters()}
    outside = set(model.parameters()) - inside - ends
    return blocks if _count(inside) >= _count(outside) else []


def output_layer(model: Any) -> nn.Module | None:
    layer = model.get_output_embeddings()
    return layer if isinstance(layer, nn.Module) else None


def numbering_attributes(blocks: list[Block]) -> frozenset[str]:
    """The int attributes that differ in every block of a kind, as `layer_idx` does."""
    seen: dict[tuple[Any, ...], list[int]] = defaultdict(list)
    for block in blocks:
        for path, module in block.module.named_modules():
            for name, value in vars(module).items():
                if type(value) is int:
                    seen[block.owner, type(block.module), path, name].append(value)
    numbering = (key[-1] for key, values in seen.items() if 1 < len(values) == len(set(values)))
    return frozenset(numbering) | {"layer_idx"}


def _outermost(parent: nn.Module, owner: nn.Module) -> Iterator[Block]:
    for position, child in enumerate(parent.children()):
        is_composite = next(child.children(), None) is not None
        is_callable = type(child).forward is not nn.Module.forward
        if isinstance(child, PreTrainedModel):
            yield from _outermost(child, child)
        elif isinstance(parent, nn.ModuleList) and is_composite and is_callable:
            claimed = (getattr(module, "layer_idx", None) for module in child.modules())
            yield Block(child, owner, next((n for n in claimed if type(n) is int), position))
        else:
            yield from _outermost(child, owner)


def _count(weights: set[Any]) -> int:
    return sum(weight.numel() for weight in weights)
