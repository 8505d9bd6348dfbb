"""Editing Dynamo's graph once it is whole, whichever backend goes on to compile it."""

import sys
from collections.abc import Callable

import torch
from torch import fx

from attnfuse.torch_internals.tensors import version


def edit_whole_graph(edit: Callable[[fx.GraphModule], None]) -> None:
    """Call from an op's fake. However often it is asked for, `edit` runs once on each graph."""
    dynamo = sys.modules.get("torch._dynamo.symbolic_convert")
    translator = getattr(dynamo.tls, "current_tx", None) if dynamo else None
    if translator is not None and edit not in translator.output.register_finalizer_fns:
        translator.output.add_graph_finalizer(edit)


def written_inputs(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """The inputs that the graph edits in place, with their examples."""
    inputs = {n: n.meta.get("example_value") for n in module.graph.find_nodes(op="placeholder")}
    return {n: x for n, x in inputs.items() if isinstance(x, torch.Tensor) and version(x)}
