"""The private PyTorch APIs behind recording the operators that a block runs."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _push_mode,
)

from attnfuse.compat import dispatch

Handler = Callable[[Any, Any, Mapping[str, Any]], Any]  # the function or operator, args, kwargs

# A module's tables that a forward pass with no gradients and no hooks never depends on.
IDLE_TABLES = frozenset(
    {
        "_backward_hooks",
        "_backward_pre_hooks",
        "_forward_hooks_always_called",
        "_forward_hooks_with_kwargs",
        "_forward_pre_hooks_with_kwargs",
        "_load_state_dict_post_hooks",
        "_load_state_dict_pre_hooks",
        "_non_persistent_buffers_set",
        "_state_dict_hooks",
        "_state_dict_pre_hooks",
    }
)


class FunctionWatcher(TorchFunctionMode):
    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self.handle = handle

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.handle(function, args, kwargs or {})


class OperatorWatcher(TorchDispatchMode):
    """It sees the same operators in inference mode, where composite ones arrive whole."""

    def __init__(self, handle: Handler) -> None:
        super().__init__()
        self.handle = handle

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled meanwhile, and the wrapper is slow

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if dispatch.is_composite(op):
            torch._C._push_on_torch_dispatch_stack(self)
            try:
                key = torch._C.DispatchKey.CompositeImplicitAutograd
                return op._op_dk(key, *args, **kwargs or {})
            finally:
                torch._C._pop_torch_dispatch_stack(None)
        return self.handle(op, args, kwargs or {})


_guards: Any = torch._C._dynamo.guards
version: Callable[[Any], int] = _guards.dict_version  # it rises with each change to a dict
# From 3.13, setting an attribute may pass by the object's dict.
ATTRIBUTES_HAVE_VERSIONS = sys.version_info < (3, 13)


def layout_check(tensors: Sequence[torch.Tensor]) -> Callable[[], bool]:
    """Whether they still have the dtypes, devices, sizes and strides that they have now."""
    guard = _guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return functools.partial(guard.check, *tensors)


def start_watching(on_function: Handler, on_operator: Handler) -> None:
    """Unlike `with`, this sets no flag of the process, and `stop_watching` can always undo it."""
    torch._C._push_on_torch_function_stack(FunctionWatcher(on_function))
    torch._C._push_on_torch_dispatch_stack(OperatorWatcher(on_operator))


def stop_watching() -> None:
    """Other modes stay, and a repeat does no harm."""
    functions = [
        torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
    ]
    for mode in reversed(functions):
        if not isinstance(mode, FunctionWatcher):
            torch._C._push_on_torch_function_stack(mode)
    operators = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]
    for mode in reversed(operators):
        if not isinstance(mode, OperatorWatcher):
            _push_mode(mode)


def is_recording_plain(tensors: Iterable[Any]) -> bool:
    """Whether these are plain tensors, and their operators go to an `OperatorWatcher`."""
    is_recording = isinstance(_get_current_dispatch_mode(), OperatorWatcher)
    return is_recording and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors)


def is_observed() -> bool:
    """Whether a profiler or a mode expects to see each operator."""
    return bool(
        torch._C._autograd._profiler_enabled()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._len_torch_function_stack()
    )
