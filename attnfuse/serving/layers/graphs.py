"""What the compiler must be told about a graph with layers, once the whole graph is known."""

from operator import attrgetter
from typing import Any

from torch import fx

from attnfuse.compat.dispatch import OpOverload, arguments, tree_leaves
from attnfuse.serving.layers.advancing import Call, show_writes_to_layers
from attnfuse.serving.layers.layer import find_layer

_CACHES = ("kv_cache", "value_cache")


def complete_graph(module: fx.GraphModule) -> None:
    _pass_caches(_unified_calls(module.graph))
    ordered = [call for call in _with_nested_calls(module) if call[1]["cache_token"] is not None]
    show_writes_to_layers(module, ordered)
    module.recompile()


def _with_nested_calls(module: fx.GraphModule) -> list[Call]:
    """A call in a subgraph, such as a checkpoint's, counts as one of the node that runs it."""
    calls = list(_unified_calls(module.graph).items())
    for reference in module.graph.find_nodes(op="get_attr"):
        body = attrgetter(reference.target)(module)
        if isinstance(body, fx.GraphModule):
            formals, nested = body.graph.find_nodes(op="placeholder"), _with_nested_calls(body)
            for node in reference.users:
                actuals = dict(zip(reversed(formals), reversed(tree_leaves(node.args))))
                for _, given in nested:
                    inner = {name: x for name, x in given.items() if isinstance(x, fx.Node)}
                    calls.append((node, given | {n: actuals.get(x) for n, x in inner.items()}))
    return calls


def _unified_calls(graph: fx.Graph) -> dict[fx.Node, dict[str, Any]]:
    """With their arguments by name."""
    calls = {
        node: {name: value for name, value, _ in arguments(node.target, node.args, node.kwargs)}
        for node in graph.nodes
        if isinstance(node.target, OpOverload) and node.target.namespace == "attnfuse"
    }
    return {node: given for node, given in calls.items() if "cache_token" in given}


def _pass_caches(calls: dict[fx.Node, dict[str, Any]]) -> None:
    """An op that is called by name alone must use the graph's version of a cache, if a layer has
    brought that cache into the graph."""
    inputs, by_name = {}, []
    for node, given in calls.items():
        if "kv_cache" in given and (owner := find_layer(given["layer_name"]).cache_owner()):
            caches = {name: given[name] for name in _CACHES if given[name] is not None}
            if not caches:
                by_name.append((node, owner))
            elif all(cache.op == "placeholder" for cache in caches.values()):
                inputs[owner] = caches
    for node, owner in by_name:
        if owner in inputs:
            node.args, node.kwargs = tuple((calls[node] | inputs[owner]).values()), {}
