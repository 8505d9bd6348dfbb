"""A model's own eager attention function, and whether it does more than the kernels would.

The attention interface says nothing of what a model adds to the usual formula. But whatever it
adds must come from a keyword or from the module, so those are what is looked at.
"""

import dis
import functools
import inspect
import sys
from itertools import pairwise
from typing import Any

import torch
from torch import nn

_USUAL_KEYWORDS = {"scaling", "dropout", "softcap", "s_aux", "position_bias", "is_causal"}
_USUAL_KEYWORDS |= {"sliding_window"}  # the mask holds the window too
_USUAL_ATTRIBUTES = {"training", "num_key_value_groups", "head_dim", "sinks"}
_SELECTING_KEYWORDS = ("indices", "head_mask")  # some functions take these out of **kwargs


@torch.compiler.assume_constant_result
def place(kind: type) -> tuple[str, ...]:
    """The Python module and name of the function, or nothing. Dynamo takes only constants."""
    return _place(kind)


def obstacle(module: nn.Module, kwargs: dict[str, Any]) -> str | None:
    keywords, attributes = _unusual(type(module))
    for name in (*keywords, *_SELECTING_KEYWORDS):
        if kwargs.get(name) is not None:
            return f"it is given {name}"
    return f"it reads its module's {attributes[0]}" if attributes else None


@torch.compiler.assume_constant_result
def _unusual(kind: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    return _read(kind)


@functools.cache
def _place(kind: Any) -> tuple[str, ...]:
    for base in kind.__mro__:
        forward = inspect.unwrap(vars(base).get("forward", object))
        if inspect.isfunction(forward):
            names = [
                name
                for name in forward.__code__.co_names
                if "eager_attention" in name and inspect.isfunction(forward.__globals__.get(name))
            ]
            if len(names) == 1:
                return forward.__globals__["__name__"], names[0]
    return ()


@functools.cache
def _read(kind: type) -> tuple[tuple[str, ...], tuple[str, ...]]:
    if not (found := _place(kind)):
        return (), ()
    function = inspect.unwrap(getattr(sys.modules[found[0]], found[1]))
    formals = inspect.signature(function).parameters.values()
    module, *names = (formal.name for formal in formals if formal.kind is not formal.VAR_KEYWORD)
    attributes = set()
    for first, second in pairwise(dis.get_instructions(function)):
        loaded = (
            first.argval[-1] if isinstance(first.argval, tuple) and first.argval else first.argval
        )
        if first.opname.startswith("LOAD_") and "CONST" not in first.opname and loaded == module:
            is_attribute = second.opname in ("LOAD_ATTR", "LOAD_METHOD")
            attributes.add(second.argval if is_attribute else "attributes")
    keywords = set(names[4:]) - _USUAL_KEYWORDS  # after the query, key, value and mask
    return tuple(sorted(keywords)), tuple(sorted(attributes - _USUAL_ATTRIBUTES))
