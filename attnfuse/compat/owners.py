"""Finding the module that holds a tensor as a parameter or a buffer. A tensor has no link to it."""

import gc
import inspect
from collections.abc import Iterator
from itertools import chain
from typing import Any

from torch import Tensor, nn

Home = tuple[dict[str, Any], str]  # a module's parameters or buffers, and a name among them


def home_of(tensor: Tensor) -> Home | None:
    """Where a module keeps this tensor, and so will keep whatever replaces it."""
    for module in chain(_under_construction(), _all_modules()):
        # A module that is being built or unpickled may not have its tables yet.
        for table in (vars(module).get("_parameters", {}), vars(module).get("_buffers", {})):
            for name, held in list(table.items()):
                if held is tensor:
                    return table, name
    return None


def _under_construction() -> Iterator[nn.Module]:
    """The modules whose `__init__` is running, innermost first. A model is built like that."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_constructor = frame.f_code.co_name == "__init__"
        if is_constructor and isinstance(module := frame.f_locals.get("self"), nn.Module):
            yield module


def _all_modules() -> Iterator[nn.Module]:
    """For a layer that is built outside its owner's constructor. This is slow."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module)}
    yield from [found for found in objects if type(found) in kinds]
