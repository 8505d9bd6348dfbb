"""`attnfuse.export` and `attnfuse.fill_cache`: a fused model, and its kernels, for another host."""

import copy
import inspect
import operator
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from attnfuse import options
from attnfuse.backend import transform
from attnfuse.compat import dispatch, exported
from attnfuse.kernels.cpu import compiler
from attnfuse.kernels.lowering import Unavailable
from attnfuse.report import describe
from attnfuse.runtime.apart import require_apart

_BY_INDEX = ("index_", "scatter", "put")


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """`torch.export.export`, with attention and cache writes fused.

    A model that writes to a cache, or is exported under `no_grad`, is for inference: its results
    are detached.
    """
    module = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes).module()
    exported.open_regions(module)
    writes = _writes_to_state(module.graph)
    is_inference = not torch.is_grad_enabled() or any(_is_cache_write(*write) for write in writes)
    if is_inference and torch.is_grad_enabled() and model.training:
        message = "the model writes to a cache, so its exported results have no gradient"
        advice = "call eval() or export under no_grad if none is wanted"
        warnings.warn(f"attnfuse: {message}: {advice}", RuntimeWarning, stacklevel=2)
    written = _storages([target for _, target in writes])
    exported.add_examples(module, set() if is_inference else _learnt(module))
    with exported.editing(module):
        outcome = transform(module, options.parse(None, None))
        unfused = [site for site in describe.left_alone(outcome, {}) if site.is_attention]
        if is_inference:  # the ops then have no backward, and a gradient must not just skip them
            _detach_results(module.graph)
        is_rewritten = any(done.after is not done.before for done in outcome.rewrites)
        if written and is_rewritten and module.graph.find_nodes(op="placeholder"):
            _check_overlaps(module, written)
    if unfused:
        lines = ["attnfuse: some attention is exported unfused:", *map(str, unfused)]
        warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=2)
    # Tracing again makes the signature, the metadata and the checks of sizes export's own.
    shapes = _for_each_argument(dynamic_shapes, model, args, kwargs or {})
    return torch.export.export(module, args, kwargs, dynamic_shapes=shapes)


def fill_cache(
    model: ExportedProgram | Callable[..., Any],
    folder: str | os.PathLike[str],
    args: tuple[Any, ...] | None = None,
    kwargs: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Run an exported or compiled model once, and put the C++ kernels in use in `folder`.

    A host with no compiler runs them when ATTNFUSE_CACHE_DIR names it. An exported program runs on
    a copy of its buffers, and by default on a copy of its example inputs.
    """
    if isinstance(model, ExportedProgram):
        if args is None and kwargs is None:
            if model.example_inputs is None:
                raise ValueError("attnfuse: the program holds no example inputs, so give args")
            args, kwargs = exported.cloned(model.example_inputs)
        module = model.module()
        model = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
    model(*(args or ()), **(kwargs or {}))
    try:
        files = compiler.copy_loaded(Path(folder))
    except Unavailable as error:
        raise RuntimeError(f"attnfuse: the cache cannot be filled, because {error}") from None
    if not files:
        raise ValueError("attnfuse: the model ran no C++ kernel: export or compile it, on the CPU")
    return files


def _state(graph: fx.Graph) -> list[fx.Node]:
    return [node for node in graph.nodes if node.op in ("placeholder", "get_attr")]


def _storages(nodes: Any) -> set[int]:
    leaves = (node for node in dispatch.tree_leaves(nodes) if isinstance(node, fx.Node))
    return {dispatch.storage_id(value) for node in leaves for value in exported.values(node)}


def _for_each_argument(
    shapes: Any, model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> Any:
    """An exported module has one parameter for each argument, in the order that they were given."""
    if not shapes or not isinstance(shapes, dict | tuple | list):
        return shapes
    call = inspect.signature(model.forward).bind(*args, **kwargs)
    call.arguments.update(shapes if isinstance(shapes, dict) else zip([*call.arguments], shapes))
    by_name = call.arguments | call.kwargs
    return (*call.args[: len(args)], *(by_name[name] for name in kwargs))


def _writes_to_state(graph: fx.Graph) -> list[tuple[fx.Node, fx.Node]]:
    """Each call that writes to an input or a buffer, and the tensor that it is given to write."""
    state = _storages(_state(graph))
    return [
        (call, target)
        for call in graph.nodes
        if dispatch.is_operator(call.target)
        for _, actual, is_written in dispatch.arguments(call.target, call.args, call.kwargs)
        for target in dispatch.tree_leaves(actual)
        if is_written and not state.isdisjoint(_storages(target))
    ]


def _is_cache_write(call: fx.Node, target: fx.Node) -> bool:
    """A cache is written in part. A running average or a count is written whole."""
    name = dispatch.op_name(call.target)
    is_view = dispatch.is_operator(target.target) and not dispatch.mutates(target.target)
    is_into_a_view = name == "copy_" and (is_view or target.target is operator.getitem)
    return _is_float(target) and (is_into_a_view or "::" in name or name.startswith(_BY_INDEX))


def _check_overlaps(module: fx.GraphModule, written: set[int]) -> None:
    """The rewrite moves reads past writes to other tensors, and no guard would notice a call
    whose inputs share memory in a new way."""
    graph, numbers = module.graph, {storage: n for n, storage in enumerate(written, 1)}
    nodes = [n for n in _state(graph) if not _is_parameter(module, n) and _storages(n)]
    groups = [numbers.get(_storages(node).pop(), 0) for node in nodes]
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        tensors = [node if node.op == "placeholder" else graph.node_copy(node) for node in nodes]
        names = " ".join(str(node.target) for node in nodes)
        passed = graph.call_function(require_apart, (tensors, groups, names))
        # The op raises by itself. The assertion keeps it from being removed as unused.
        graph.call_function(dispatch.assert_on_device, (passed, "attnfuse: inputs overlap"))


def _is_float(node: Any) -> bool:
    value = (
        node.meta.get("val", node.meta.get("example_value")) if isinstance(node, fx.Node) else None
    )
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _learnt(module: fx.GraphModule) -> set[fx.Node]:
    """Nothing guards an exported program, so any input or parameter may come to need a gradient."""
    return {n for n in _state(module.graph) if n.op == "placeholder" or _is_parameter(module, n)}


def _is_parameter(module: fx.GraphModule, node: fx.Node) -> bool:
    is_attribute = node.op == "get_attr"
    return is_attribute and isinstance(operator.attrgetter(str(node.target))(module), nn.Parameter)


def _detach_results(graph: fx.Graph) -> None:
    output = graph.output_node()
    with graph.inserting_before(output):
        for result in filter(_is_float, output.all_input_nodes):
            output.replace_input_with(
                result, graph.call_function(torch.ops.aten.detach.default, (result,))
            )
