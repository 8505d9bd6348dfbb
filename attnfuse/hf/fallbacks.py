"""Warning that a model runs unfused, once for each model and reason."""

import warnings

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_said = WeakIdKeyDictionary()


def warn_once(owner: object, message: str) -> None:
    """`owner` is an object that all the layers of one model share."""
    said = _said.setdefault(owner, set())
    if message not in said:
        warnings.warn(f"attnfuse: {message}", RuntimeWarning, stacklevel=3)
        said.add(message)  # not before, so that a filter which raises does so each time


def warn_of(layer: nn.Module, what_it_does: str) -> None:
    message = f"{type(layer).__name__} {what_it_does}"
    if torch.compiler.is_dynamo_compiling():
        _warn_while_tracing(message)
    else:
        warn_once(getattr(layer, "config", layer), message)


@torch.compiler.assume_constant_result
def _warn_while_tracing(message: str) -> None:
    """Dynamo runs this once for each graph, and leaves it out of the graph."""
    warnings.warn(f"attnfuse: {message}", RuntimeWarning, stacklevel=1)
