"""Making the graph of `torch.export` look like Dynamo's, and fit for a second export."""

import operator
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch
from attnfuse.compat.dynamo import SET_GRAD_ENABLED

_NO_GRAD = torch.ops.higher_order.wrap_with_set_grad_enabled
_AUTOCAST = torch.ops.higher_order.wrap_with_autocast


def open_regions(module: fx.GraphModule) -> None:
    """Export moves each `no_grad` or `autocast` region to a subgraph. Put the switches back."""
    while region := next(
        (n for n in module.graph.nodes if n.target in (_NO_GRAD, _AUTOCAST)), None
    ):
        _open_region(module, region)
    # Export checks a tensor before each cast, which would count as a use of the scores.
    check = torch.ops.aten._assert_tensor_metadata.default
    for node in module.graph.find_nodes(op="call_function", target=check):
        module.graph.erase_node(node)
    module.recompile()


def _open_region(module: fx.GraphModule, region: fx.Node) -> None:
    graph, modes = module.graph, torch.amp.autocast_mode
    count = 1 if region.target is _NO_GRAD else 4
    settings, holder, inputs = region.args[:count], region.args[count], region.args[count + 1 :]
    assert isinstance(holder, fx.Node)
    body = module.get_submodule(str(holder.target))
    assert isinstance(body, fx.GraphModule)
    known: dict[fx.Node, Any] = dict(zip(body.graph.find_nodes(op="placeholder"), inputs))
    with graph.inserting_before(region):
        if region.target is _NO_GRAD:
            switches = (n for n in graph.nodes if n.target is SET_GRAD_ENABLED and n < region)
            before = [(torch.is_grad_enabled(),), *(n.args for n in switches)][-1]
            graph.call_function(SET_GRAD_ENABLED, settings)
            leave: Any = SET_GRAD_ENABLED, before
        else:
            leave = modes._exit_autocast, (graph.call_function(modes._enter_autocast, settings),)
        results: Any = graph.graph_copy(body.graph, known)
        graph.call_function(*leave)
    for node in body.graph.find_nodes(op="get_attr"):
        known[node].target = f"{holder.target}.{node.target}"
    for user in list(region.users):
        assert user.target is operator.getitem
        user.replace_all_uses_with(results[user.args[1]])
        graph.erase_node(user)
    graph.erase_node(region)
    graph.erase_node(holder)


def values(node: fx.Node) -> list[Tensor]:
    """The dense tensors that export found for a node, without the wrappers of `vmap`."""
    found = map(torch.func.debug_unwrap, dispatch.tensors_in(node.meta.get("val")))
    return [value for value in found if value.layout == torch.strided]


def add_examples(module: fx.GraphModule, learnt: set[fx.Node]) -> None:
    """Give each node an `example_value`. Export's values do not say which need a gradient, so
    every float that is computed from the inputs in `learnt` is taken to."""
    storages: set[int] = set()
    for node in module.graph.nodes:
        read = {dispatch.storage_id(t) for given in node.all_input_nodes for t in values(given)}
        learns = node in learnt or not storages.isdisjoint(read)
        if learns:
            floats = (t for t in values(node) if t.is_floating_point() or t.is_complex())
            storages.update(map(dispatch.storage_id, floats))
        node.meta["example_value"] = torch.utils._pytree.tree_map_only(
            Tensor, partial(_example, learns=learns), node.meta.get("val")
        )
    for part in list(module.modules())[1:]:
        for node in part.graph.nodes if isinstance(part, fx.GraphModule) else ():
            node.meta["example_value"] = node.meta.get("val")


def _example(value: Tensor, learns: bool) -> Tensor:
    if torch._C._functorch.is_batchedtensor(value):  # no operator can take it outside its vmap
        return value
    return value.detach().requires_grad_(
        learns and (value.is_floating_point() or value.is_complex())
    )


@contextmanager
def editing(module: fx.GraphModule) -> Iterator[None]:
    """For a pass that replaces the graph. It keeps its signature, and whatever the pass assumes
    about sizes becomes a condition that the next export sees."""
    codegen = module.graph._codegen
    sizes = {
        (node.name, dim): size
        for node in module.graph.find_nodes(op="placeholder")
        for dim, size in _sizes(node.meta.get("val"))
        if isinstance(size, torch.SymInt)
    }
    env = next(iter(sizes.values())).node.shape_env if sizes else None
    known = len(env.guards) if env else 0
    yield
    graph = module.graph
    graph.set_codegen(codegen)
    if env and env.guards[known:]:
        condition = env.produce_guards_expression(list(sizes.values()), guards=env.guards[known:])
        inputs = {node.name: node for node in graph.find_nodes(op="placeholder")}
        with graph.inserting_before(graph.output_node()):
            graph.call_function(_assume, (condition, [(inputs[name], dim) for name, dim in sizes]))
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in part.graph.nodes:
                node.meta.pop("example_value", None)
            part.recompile()


def _sizes(value: Any) -> list[tuple[int | None, Any]]:
    return list(enumerate(value.shape)) if isinstance(value, Tensor) else [(None, value)]


def _assume(condition: str | None, places: list[tuple[Any, int | None]]) -> None:
    sizes = [value if dim is None else value.shape[dim] for value, dim in places]
    symbolic = [size for size in sizes if isinstance(size, torch.SymInt)]
    if condition and symbolic:
        holds = symbolic[0].node.shape_env.evaluate_guards_expression(condition, sizes)
        assert holds, "both exports have the same example inputs"


def cloned(inputs: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, Tensor.clone, inputs)
