"""Writes to views, on their way through AOTAutograd's functionalisation."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.comptime import comptime

from attnfuse.aliasing import lie_apart
from attnfuse.torch_internals import storage_id, symbolic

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


def guard_shared_offsets(written: torch.Tensor) -> None:
    """Call from traced code, before a write to a tensor that may be a view of a graph's input.

    It mends the fault that `attnfuse.sharing` describes, whichever backend compiles the graph.
    """
    if torch.compiler.is_dynamo_compiling():
        comptime(_guard_shared_offsets)


def _guard_shared_offsets(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    storage = storage_id(context.get_local("written").as_fake())
    inputs = [node.meta.get("grapharg") for node in context.graph().find_nodes(op="placeholder")]
    tensors = [arg for arg in inputs if arg is not None and arg.fake_tensor is not None]
    sharing = [arg for arg in tensors if storage_id(arg.fake_tensor) == storage]
    if not lie_apart([arg.example for arg in sharing]):
        for arg in sharing:
            if isinstance(offset := symbolic(arg.fake_tensor.storage_offset()), int):
                source = CallFunctionNoArgsSource(AttrSource(arg.source, "storage_offset"))
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
                # The compile cache's key leaves offsets out too, unless the graph's text has them.
                context.graph().call_function(torch._assert, (True, f"offset {offset}"))
