"""Reading and editing Dynamo's graph."""

from collections.abc import Callable
from traceback import FrameSummary
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo import mark_static as mark_static
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.symbolic_convert import tls
from torch._dynamo.variables.tensor import TensorVariable

from attnfuse.compat.autograd import version
from attnfuse.compat.dispatch import fake_execution

RESTARTS = (RestartAnalysis,)  # requests to Dynamo, which no handler may swallow
SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_INFERENCE_MODE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE_MODE = torch.autograd.grad_mode._exit_inference_mode
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
AUTOCAST_SWITCHES = (
    ENTER_AUTOCAST,
    EXIT_AUTOCAST,
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
)


def fake_mode_of(fakes: list[Any]) -> Any:
    return fakes[0].fake_mode if fakes else torch._guards.TracingContext.get().fake_mode


def graph_break(module: fx.GraphModule) -> tuple[str, list[FrameSummary]] | None:
    """Why and where Dynamo ended this graph before the function's end."""
    cause: Any = getattr(module, "compile_subgraph_reason", None)
    return (cause.reason, cause.user_stack) if cause is not None and cause.graph_break else None


def copy_node(graph: fx.Graph, node: fx.Node, lookup: Callable[[fx.Node], Any]) -> fx.Node:
    copy = graph.node_copy(node, lookup)
    if hasattr(node, "_dynamo_source"):
        copy._dynamo_source = node._dynamo_source  # type: ignore[attr-defined]
    return copy


register_backend = torch._dynamo.register_backend
may_vary = torch._dynamo.maybe_mark_dynamic


def keep_address(tensor: Tensor) -> None:
    """A CUDA graph may write only to inputs that are promised never to move."""
    if not hasattr(tensor, "_dynamo_static_input_type"):
        torch._dynamo.mark_static_address(tensor)


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, fx.Node) else node


def replace_by(node: fx.Node, function: Callable[..., Any], *args: Any) -> None:
    """Put the operators that `function` calls in the place of a node of Dynamo's graph."""
    graph, first = node.graph, node.prev
    tracer = fx.proxy.GraphAppendingTracer(graph)
    with graph.inserting_before(node):
        proxies = [fx.Proxy(arg, tracer) if isinstance(arg, fx.Node) else arg for arg in args]
        result = function(*proxies).node
    with fake_execution(example(node).fake_mode), torch.no_grad():
        while (first := first.next) is not node:
            values: Any = fx.node.map_arg(first.args, example)
            call: Any = (
                getattr(Tensor, first.target) if isinstance(first.target, str) else first.target
            )
            first.meta = node.meta | {"example_value": call(*values, **first.kwargs)}
    node.replace_all_uses_with(result)
    graph.erase_node(node)


def edit_whole_graph(edit: Callable[[fx.GraphModule], None]) -> None:
    """Call from an op's fake. However often it is asked for, `edit` runs once on each graph."""
    translator = getattr(tls, "current_tx", None)
    if translator is not None and edit not in translator.output.register_finalizer_fns:
        translator.output.add_graph_finalizer(edit)


def stored_attributes(module: fx.GraphModule) -> dict[fx.Node, str]:
    """The graph's results that the function assigns to an object's attribute, with its name."""
    translator = getattr(tls, "current_tx", None)
    stores = translator.output.side_effects.store_attr_mutations.values() if translator else ()
    held = ((name, x) for store in stores for name, x in store.items() if x.is_realized())
    names = {x.as_proxy().node.name: name for name, x in held if isinstance(x, TensorVariable)}
    return {node: names[node.name] for node in module.graph.nodes if node.name in names}


def written_inputs(module: fx.GraphModule) -> dict[fx.Node, torch.Tensor]:
    """The inputs that the graph edits in place, with their examples."""
    inputs = {n: n.meta.get("example_value") for n in module.graph.find_nodes(op="placeholder")}
    return {n: x for n, x in inputs.items() if isinstance(x, torch.Tensor) and version(x)}


def is_never_written(node: fx.Node) -> bool:
    """By the graph, through any view. An inference tensor does not tell."""
    return not example(node).is_inference() and not version(example(node))
