"""A model's own eager attention function, and whether it does more than the kernels would.

The attention interface says nothing of what a model adds to the usual formula. But whatever it
adds must come from a keyword or from the module, so those are what is looked at.
"""

import dis
import functools
import inspect
import os
import sys
from collections.abc import Callable
from itertools import pairwise
from typing import Any, TypeVar

import torch
import transformers
from torch import nn

_LIBRARY = os.path.dirname(transformers.__file__) + os.sep
_DECORATING = ("transformers", "kernels", "attnfuse")  # packages that wrap a stock `forward`
_USUAL_KEYWORDS = {"scaling", "dropout", "softcap", "s_aux", "position_bias", "is_causal"}
_USUAL_KEYWORDS |= {"sliding_window"}  # the mask holds the window too
_USUAL_ATTRIBUTES = {"training", "num_key_value_groups", "head_dim", "sinks"}
_SELECTING_KEYWORDS = (
    "indices",
    "block_indices",
    "head_mask",
)  # some functions take these out of **kwargs


T = TypeVar("T")


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    return functools.lru_cache(maxsize=4096)(function)


@torch.compiler.assume_constant_result
def place(kind: type) -> tuple[str, ...]:
    """The Python module and name of the function, or nothing. Dynamo takes only constants."""
    return _place(kind)


@per_class
def interface(kind: Any) -> Any:
    """The table from which this class's `forward` takes its attention function, or None."""
    forward = inspect.unwrap(kind.forward)
    names = forward.__code__.co_names if inspect.isfunction(forward) else ()
    found = (forward.__globals__.get(name) for name in names)
    return next((x for x in found if isinstance(x, transformers.AttentionInterface)), None)


@per_class
def singles_out_sdpa(kind: Any) -> bool:
    """Whether a method compares the attention's name with "sdpa", and so treats others apart."""
    members = (x for base in kind.__mro__ for x in vars(base).values() if inspect.isfunction(x))
    constants = (x for member in members for x in inspect.unwrap(member).__code__.co_consts)
    return any(x == "sdpa" or (isinstance(x, tuple | frozenset) and "sdpa" in x) for x in constants)


def is_from_transformers(function: Any) -> bool:
    """By its code, since a patch may copy the name of what it replaces."""
    return inspect.isfunction(function) and function.__code__.co_filename.startswith(_LIBRARY)


def has_stock_forward(module: nn.Module) -> bool:
    forward = getattr(vars(module).get("forward"), "wrapped", vars(module).get("forward"))
    if forward is None:
        forward = inspect.unwrap(type(module).forward, stop=_is_a_patch)
    return is_from_transformers(forward) or isinstance(module, nn.ModuleList | nn.ModuleDict)


def _is_a_patch(function: Any) -> bool:
    scope = getattr(function, "__globals__", {})
    return scope.get("__name__", "").partition(".")[0] not in _DECORATING


def selection(kwargs: dict[str, Any], others: tuple[str, ...] = ()) -> str | None:
    for name in (*others, *_SELECTING_KEYWORDS):
        if kwargs.get(name) is not None:
            return f"it is given {name}"
    return None


def obstacle(module: nn.Module, kwargs: dict[str, Any]) -> str | None:
    keywords, attributes = _unusual(type(module))
    if given := selection(kwargs, keywords):
        return given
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
