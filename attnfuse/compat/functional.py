"""Writes to views, on their way through AOTAutograd's functionalisation."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch

_bases: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def when_functionalised(op: Any, library: Any) -> Callable[[Callable[..., Any]], None]:
    """A decorator: AOTAutograd traces the function in place of the op."""
    from torch._subclasses.functional_tensor import FunctionalTensorMode

    def register(function: Callable[..., Any]) -> None:
        def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
            with mode:
                return function(*args, **kwargs)

        torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)

    return register


def traced_base(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that functionalisation knows this one to be a view of, or else itself."""
    from torch._higher_order_ops.auto_functionalize import get_base
    from torch._subclasses.functional_tensor import FunctionalTensor

    base: Any = tensor if get_base(tensor) is None else get_base(tensor)
    if base.is_base_tensor():
        return base
    # `view(dtype)` and `detach` keep no link to their source. It has the same storage.
    storage = base.elem.untyped_storage()
    if storage not in _bases or _bases[storage]() is None:
        for found in gc.get_objects():
            if type(found) is FunctionalTensor and found.is_base_tensor():
                _bases[found.elem.untyped_storage()] = weakref.ref(found)
    root = _bases[storage]() if storage in _bases else None
    return base if root is None else root


def current_value(tensor: torch.Tensor) -> torch.Tensor:
    """What the functional graph holds for a tensor. After a write it may have another offset and
    other strides than the tensor reports."""
    torch._sync(tensor.elem)  # type: ignore[attr-defined]
    return torch._from_functional_tensor(tensor.elem)  # type: ignore[attr-defined]
