"""`attnfuse.export` and `attnfuse.fill_cache`: a fused model, and its kernels, for another host."""

import copy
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


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
) -> ExportedProgram:
    """`torch.export.export`, with attention and cache writes fused.

    A model that writes to its inputs or buffers, or is exported under `no_grad`, is for inference:
    its results are detached.
    """
    module = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes).module()
    exported.open_regions(module)
    is_inference = not torch.is_grad_enabled() or _writes_its_state(module)
    exported.add_examples(module, set() if is_inference else _learnt(module))
    with exported.editing(module):
        outcome = transform(module, options.parse(None, None))
        unfused = [site for site in describe.left_alone(outcome) if site.is_attention]
        if is_inference:  # the ops then have no backward, and a gradient must not just skip them
            _detach_results(module.graph)
    if unfused:
        lines = ["attnfuse: some attention is exported unfused:", *map(str, unfused)]
        warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=2)
    # Tracing again makes the signature, the metadata and the checks of sizes export's own.
    return torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes)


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
    values = [
        node.meta.get("val") for node in dispatch.tree_leaves(nodes) if isinstance(node, fx.Node)
    ]
    return set(map(dispatch.storage_id, dispatch.tensors_in(values)))


def _writes_its_state(module: fx.GraphModule) -> bool:
    """Batch norm's count of batches is no cache, so only floats count."""
    floats = [n for n in _state(module.graph) if _is_float(n)]
    calls = (node for node in module.graph.nodes if dispatch.is_operator(node.target))
    formals = (each for n in calls for each in dispatch.arguments(n.target, n.args, n.kwargs))
    written = [actual for _, actual, is_written in formals if is_written]
    return not _storages(floats).isdisjoint(_storages(written))


def _is_float(node: Any) -> bool:
    value = (
        node.meta.get("val", node.meta.get("example_value")) if isinstance(node, fx.Node) else None
    )
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _learnt(module: fx.GraphModule) -> set[fx.Node]:
    """Nothing guards an exported program, so any input or parameter may come to need a gradient."""
    return {
        node
        for node in _state(module.graph)
        if node.op == "placeholder"
        or isinstance(operator.attrgetter(str(node.target))(module), nn.Parameter)
    }


def _detach_results(graph: fx.Graph) -> None:
    output = graph.output_node()
    with graph.inserting_before(output):
        for result in filter(_is_float, output.all_input_nodes):
            output.replace_input_with(
                result, graph.call_function(torch.ops.aten.detach.default, (result,))
            )
