"""Graphs that advance their own batch in place, as with `metadata.seq_lens += 1`.

The compiler does not know that layers read the context, and makes such a write at any time. So in
a graph that writes to integer inputs, each layer is shown what those hold at its place:

    watched = watch_inputs([seq_lens])
    seq_lens += 1
    show_inputs(token, name, [seq_lens], watched)
    out = unified_attention(...)
    show_inputs(token, name, [], out)

Whether an input is part of the batch is found out when the graph runs. Other graphs are unchanged.
"""

from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat.dispatch import storage_id
from attnfuse.compat.dynamo import written_inputs
from attnfuse.serving.checks import INDICES
from attnfuse.serving.layers.context import define_on_context, get_forward_context

# A unified op, or the call of a subgraph that holds one, and its arguments by name.
Call = tuple[fx.Node, dict[str, Any]]


class _Shown:
    """A layer's metadata, with each tensor as the graph has it."""

    def __init__(self, metadata: Any, edits: list[tuple[Tensor, Tensor]]) -> None:
        self._metadata, self._edits = metadata, edits

    def __getattr__(self, name: str) -> Any:
        found = _edited(getattr(self._metadata, name), self._edits)
        setattr(self, name, found)
        return found


def _edited(tensor: Any, edits: list[tuple[Tensor, Tensor]]) -> Any:
    """`edits` pairs each input with its contents. A tensor may be any view of an input's memory."""
    if not isinstance(tensor, Tensor):
        return tensor
    edits = [(given, now) for given, now in edits if storage_id(given) == storage_id(tensor)]
    if not edits:
        return tensor
    memory = tensor.untyped_storage().clone()

    def in_copy(x: Tensor) -> Tensor:
        return x.new_empty(0).set_(memory, x.storage_offset(), x.shape, x.stride())

    for given, now in edits:
        in_copy(given).copy_(now)
    return in_copy(tensor)


def _watch(inputs: list[Tensor]) -> Tensor:
    get_forward_context().watched = inputs
    return inputs[0].new_empty(0)


def _show(token: Tensor, layer_name: str, contents: list[Tensor], after: Tensor) -> None:
    context = get_forward_context()
    context.shown.pop(layer_name, None)
    if not contents:
        return
    metadata, slots = context.metadata_for(layer_name), context.slots_for(layer_name)
    edits = [(given, now.clone()) for given, now in zip(context.watched, contents)]
    shown = None if metadata is None else _Shown(metadata, edits)
    context.shown[layer_name] = shown, _edited(slots, edits)


watch_inputs = define_on_context(
    "watch_inputs(Tensor[] inputs) -> Tensor", _watch, lambda inputs: inputs[0].new_empty(0)
)
show_inputs = define_on_context(
    "show_inputs(Tensor(a!) cache_token, str layer_name, Tensor[] contents, Tensor after) -> ()",
    _show,
    lambda *args: None,
)
torch.fx.node.has_side_effect(show_inputs)


def show_writes_to_layers(module: fx.GraphModule, calls: list[Call]) -> None:
    """`calls` holds the unified ops that a token orders."""
    graph = module.graph
    own = [given.get(name) for _, given in calls for name in ("cache_token", "topk_indices")]
    inputs = [n for n, x in written_inputs(module).items() if x.dtype in INDICES and n not in own]
    if not inputs or not calls:
        return
    with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
        watched = graph.call_function(watch_inputs, (inputs,))
        watched.meta["example_value"] = inputs[0].meta["example_value"].new_empty(0)
    for node, given in calls:
        layer = given["cache_token"], given["layer_name"]
        # What the op produces, so that it has run before the layer is shown the context again.
        made = (n for n in (node, *node.users) if isinstance(n.meta.get("example_value"), Tensor))
        result = next(made, None)
        with graph.inserting_before(node):
            graph.call_function(show_inputs, (*layer, inputs, watched))
        with graph.inserting_after(result or node):
            graph.call_function(show_inputs, (*layer, [], result or given.get("output") or watched))
