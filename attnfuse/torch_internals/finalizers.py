"""Editing Dynamo's graph once it is whole, whichever backend goes on to compile it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx
from torch._dynamo.comptime import comptime

from attnfuse.torch_internals.tensors import version


def edit_whole_graph(edit: Callable[[fx.GraphModule], None]) -> None:
    """Call from traced code. However often it is asked for, `edit` runs once on each graph."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_register)


def _register(context: Any) -> None:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output, edit = InstructionTranslator.current_tx().output, context.get_local("edit")
    if (function := edit.as_python_constant()) not in output.register_finalizer_fns:
        output.add_graph_finalizer(function)


def written_inputs(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """The inputs that the graph edits in place, with their examples."""
    inputs = {n: n.meta.get("example_value") for n in module.graph.find_nodes(op="placeholder")}
    return {n: x for n, x in inputs.items() if isinstance(x, torch.Tensor) and version(x)}
