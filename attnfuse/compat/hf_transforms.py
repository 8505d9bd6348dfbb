"""The transforms for which a model has to run on PyTorch's own operators."""

import torch
from torch import fx

from attnfuse.compat import autograd


@torch.compiler.assume_constant_result
def active() -> str | None:
    """The name of one that is in force."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "torch.func"
    if autograd.in_forward_mode():
        return "forward-mode AD"
    return "torch.jit.trace" if torch._C._is_tracing() else None


def is_entered_by(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", "")
    return autograd.enters_forward_mode(node) or name.endswith("_increment_nesting")


def is_inspected_by_dynamo() -> bool:
    """Whether this thread is inside the compiler, which asks real inputs about their layout."""
    return torch._guards.CompileContext.try_get() is not None


def is_in_backward() -> bool:
    """A layer that runs there is being recomputed for activation checkpointing."""
    return torch._C._current_graph_task_id() != -1
