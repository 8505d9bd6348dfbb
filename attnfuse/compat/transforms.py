"""`torch.func` as Dynamo records it: calls that open and close each transform."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch._functorch import eager_transforms
from torch.autograd import forward_ad

from attnfuse.compat.dispatch import tensors_in

_functorch: Any = torch._C._functorch


def nesting_change(node: fx.Node) -> int:
    """By name, since each release of PyTorch keeps the functions in other modules."""
    name = getattr(node.target, "__name__", "")
    return name.endswith("_increment_nesting") - name.endswith("_decrement_nesting")


def is_wrapped(example: Any) -> bool:
    return any(map(_functorch.is_functorch_wrapped_tensor, tensors_in(example)))


def is_active() -> bool:
    return _functorch.peek_interpreter_stack() is not None


@contextmanager
def closed_afterwards() -> Iterator[None]:
    """Recorded calls have no `finally`, so an error would leave their transforms open."""
    depth, level = _functorch.get_dynamic_layer_stack_depth(), forward_ad._current_level
    nesting, has_tangents = eager_transforms.JVP_NESTING, torch._C._is_fwd_grad_enabled()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        while forward_ad._current_level > level:
            forward_ad.exit_dual_level()
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(depth)
        eager_transforms.JVP_NESTING = nesting
        torch._C._set_fwd_grad_enabled(has_tangents)
