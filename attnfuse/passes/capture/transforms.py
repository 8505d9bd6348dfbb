"""Making each use of `torch.func` one node, whose plain operators can then be traced.

    jvp(attend, primals, tangents)    ->  the products and softmax, and those of their tangents

Inside a transform the tensors are wrappers, which no rule can read. Below it they are plain.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch, dynamo, transforms


def outlined(module: fx.GraphModule) -> fx.Graph | None:
    """A copy of its graph, or None if there is no such use."""
    nodes = list(module.graph.nodes)
    spans = [span for span in _spans(nodes) if _is_plain(span)]
    has_inference_mode = any(node.target is dynamo.ENTER_INFERENCE_MODE for node in nodes)
    if not spans or has_inference_mode or transforms.is_active():
        return None
    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    by_last, inside = {span[-1]: span for span in spans}, {n for span in spans for n in span}
    for node in nodes:
        if node not in inside:
            copies[node] = dynamo.copy_node(graph, node, copies.__getitem__)
        elif node in by_last:
            span = by_last[node]
            inputs, results = _inputs(span), _results(span)
            call = graph.call_function(
                _function(span, inputs, results, _has_gradients(span[0])),
                tuple(map(copies.get, inputs)),
            )
            named = next((n for n in span if "softmax" in str(n.target)), span[0])
            call.meta = named.meta | {"example_value": tuple(map(dynamo.example, results))}
            for n, result in enumerate(results):
                copies[result] = graph.call_function(operator.getitem, (call, n))
                copies[result].meta = dict(result.meta)
    return graph


def _spans(nodes: list[fx.Node]) -> Iterator[list[fx.Node]]:
    """From where a transform opens, until none is open and no wrapper is used any more."""
    span: list[fx.Node] = []
    depth, awaited = 0, set[fx.Node]()
    for node in nodes:
        depth += transforms.nesting_change(node)
        if span or depth > 0:
            span.append(node)
            awaited.discard(node)
            awaited.update(node.users if transforms.is_wrapped(dynamo.example(node)) else ())
            if depth == 0 and not awaited:
                yield span
                span = []


def _is_plain(span: list[fx.Node]) -> bool:
    """The trace would lose a subgraph's own backward, and a `no_grad` that others can tell."""
    results = list(map(dynamo.example, _results(span)))
    if not results or not all(isinstance(x, Tensor) and dispatch.is_plain_fake(x) for x in results):
        return False
    switches = [bool(node.args[0]) for node in span if node.target is dynamo.SET_GRAD_ENABLED]
    cuts_gradients = not all(switches) and any(x.requires_grad for x in results)
    is_simple = all(
        n.op.startswith("call") and not dispatch.is_higher_order(n.target) for n in span
    )
    return (
        is_simple
        and not cuts_gradients
        and (not switches or switches[-1] == _has_gradients(span[0]))
    )


def _has_gradients(node: fx.Node) -> bool:
    """Whether they are enabled when it runs."""
    switches = node.graph.find_nodes(op="call_function", target=dynamo.SET_GRAD_ENABLED)
    return bool([torch.is_grad_enabled(), *(n.args[0] for n in switches if n < node)][-1])


def _inputs(span: list[fx.Node]) -> list[fx.Node]:
    own = set(span)
    return list(dict.fromkeys(x for node in span for x in node.all_input_nodes if x not in own))


def _results(span: list[fx.Node]) -> list[fx.Node]:
    own = set(span)
    return [node for node in span if not own.issuperset(node.users)]


def _function(
    span: list[fx.Node], inputs: list[fx.Node], results: list[fx.Node], has_gradients: bool
) -> Callable[..., Any]:
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    for node in span:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(map(copies.get, results)))
    body = fx.GraphModule({}, graph)

    def transformed(*args: Any) -> Any:
        # The trace runs with gradients off, and `grad` would then find none.
        with transforms.closed_afterwards(), torch.set_grad_enabled(has_gradients):
            return body.forward(*args)

    transformed.is_outlined = True  # type: ignore[attr-defined]
    return transformed
