"""`attnfuse.export` and `attnfuse.fill_cache`: a fused model, and its kernels, for another host."""

import copy
import inspect
import operator
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from attnfuse import options
from attnfuse.backend import transform
from attnfuse.compat import dispatch, exported
from attnfuse.compat.faults import flex_on_cpu, merged_strides
from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site
from attnfuse.ir.traversal import find
from attnfuse.kernels.cpu import compiler
from attnfuse.kernels.lowering import Unavailable
from attnfuse.passes.recognise.rules.reductions import matrices
from attnfuse.passes.recognise.sites import Fusion
from attnfuse.passes.rewrite.graph import Rewrite
from attnfuse.report import describe
from attnfuse.runtime import exported_ops, ops


def export(
    model: nn.Module,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    **settings: Any,
) -> ExportedProgram:
    """`torch.export.export`, with attention and cache writes fused.

    Under `no_grad` the program is for inference: its parameters are frozen, and a backward pass
    through it raises an error.
    """
    if settings.get("preserve_module_call_signature"):
        raise ValueError("attnfuse: preserve_module_call_signature is not supported in an export")
    with flex_on_cpu.exporting(), merged_strides.simplified():
        plain = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, **settings)
    module, trains = plain.module(), torch.is_grad_enabled()
    exported.open_regions(module)
    written = _written_storages(module.graph)
    exported.add_examples(module, set(_learnt(module)) if trains else set())
    with exported.editing(module), merged_strides.simplified():
        outcome = transform(module, replace(options.parse(None, None), may_guard=False))
        unfused = [site for site in describe.left_alone(outcome, {}) if site.is_attention]
        is_rewritten = any(done.after is not done.before for done in outcome.rewrites)
        for done in outcome.rewrites:
            _follow_dtypes(done)
            _copy_only_for_backward(done.after)
        if is_rewritten and not trains:
            _refuse_gradients(module)
        if written and is_rewritten and module.graph.find_nodes(op="placeholder"):
            _check_overlaps(module, written)
    if unfused:
        lines = ["attnfuse: some attention is exported unfused:", *map(str, unfused)]
        warnings.warn("\n".join(lines), RuntimeWarning, stacklevel=2)
    # Tracing again makes the signature, the metadata and the checks of sizes export's own.
    shapes = _for_each_argument(dynamic_shapes, model, args, kwargs or {})
    settings["strict"] = False
    with merged_strides.simplified():
        return torch.export.export(module, args, kwargs, dynamic_shapes=shapes, **settings)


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


def _written_storages(graph: fx.Graph) -> set[int]:
    """Of the inputs and buffers that some call writes to."""
    targets = [
        actual
        for call in graph.nodes
        if dispatch.is_operator(call.target)
        for _, actual, is_written in dispatch.arguments(call.target, call.args, call.kwargs)
        if is_written
    ]
    return _storages(targets) & _storages(_state(graph))


def _follow_dtypes(done: Rewrite) -> None:
    """A program names its result's dtype, where a product follows autocast and its operands."""
    for fusion in done.plan.fusions:
        # Stock export forgets an autocast that is on around it. Here it is in the program.
        is_cast = torch.is_autocast_enabled(fusion.root.device.type)
        dtypes = {fusion.root.dtype, *[torch.float32] * is_cast}
        values = _read(done, fusion, dtypes, lambda site: [site.value])
        sides = _read(done, fusion, dtypes, lambda site: site.products)
        values += _read_by_states(done, fusion, dtypes)
        follow: Any = exported_ops.like_a_product, *values[:1]
        if not fusion.launcher.reader.product:  # a statistic; autocast keeps a loss in float32
            is_loss = fusion.root.op is not None and fusion.root.op.name == "gather"
            values = [] if is_loss or not fusion.root.dtype.is_floating_point else sides
            follow = exported_ops.like_a_sum, sides
        elif fusion.candidate.product.bypassed:  # it is spelled as a sum
            follow = exported_ops.like_a_sum, values + sides
        elif not is_cast and _is_cast_by_hand(done, fusion):
            follow = exported_ops.like_a_product, done.node_of[fusion.root]
        if values and fusion.root in done.node_of:
            result = done.node_of[fusion.root]
            with done.after.inserting_after(result):
                cast = done.after.call_function(follow[0], (result, follow[1]))
            cast.meta = dict(result.meta)
            result.replace_all_uses_with(cast, lambda user: user is not cast)  # noqa: B023


def _is_cast_by_hand(done: Rewrite, fusion: Fusion) -> bool:
    """Whether its values pass through a cast, such as `v.float()`, that changed nothing here."""
    values = matrices(fusion.candidate.product)[1 - fusion.candidate.side]
    while (maker := values.root.op) is not None and maker.name == "clone":
        values = maker.inputs[0]
    casts = done.before.find_nodes(op="call_function", target=torch.ops.aten.to.dtype)
    results = (done.plan.trace.results[node] for node in casts)
    return any(getattr(result, "storage", None) is values.storage for result in results)


def _read(
    done: Rewrite, fusion: Fusion, dtypes: set[torch.dtype], parts: Callable[[Site], Sequence[Expr]]
) -> list[fx.Node]:
    """The tensors of these dtypes that some parts of its programs load."""
    values = (
        call.values[call.program.operands.index(node.value)]
        for launcher in (fusion.launcher, *fusion.launcher.sources)
        for call in launcher.calls
        for node in find(Op.LOAD, *parts(call.program))
        if node.value.dtype in dtypes
    )
    return [done.node_of[value] for value in values if value in done.node_of]


def _read_by_states(done: Rewrite, fusion: Fusion, dtypes: set[torch.dtype]) -> list[fx.Node]:
    loads = find(Op.LOAD, *(call.value for call in fusion.launcher.states))
    values = (fusion.launcher.operands.values[node.value] for node in loads)
    return [done.node_of[x] for x in values if x.dtype in dtypes and x in done.node_of]


def _copy_only_for_backward(graph: fx.Graph) -> None:
    """A program that can train may be called under `no_grad`, and must not then copy its cache."""
    for node in graph.find_nodes(op="call_function", target=ops.snapshot):
        source = node.all_input_nodes[0]
        if source.op in ("placeholder", "get_attr"):
            node.target = exported_ops.snapshot_for_backward


def _check_overlaps(module: fx.GraphModule, written: set[int]) -> None:
    """The rewrite moves reads past writes to other tensors, and no guard would notice a call
    whose inputs share memory in a new way."""
    graph, numbers = module.graph, {storage: n for n, storage in enumerate(written, 1)}
    nodes = [n for n in _state(graph) if not _is_parameter(module, n) and _storages(n)]
    groups = [numbers.get(_storages(node).pop(), 0) for node in nodes]
    with graph.inserting_before(graph.find_nodes(op="placeholder")[-1].next):
        tensors = [node if node.op == "placeholder" else graph.node_copy(node) for node in nodes]
        names = " ".join(str(node.target) for node in nodes)
        passed = graph.call_function(exported_ops.require_apart, (tensors, groups, names))
        # The op raises by itself. The assertion keeps it from being removed as unused.
        graph.call_function(dispatch.assert_on_device, (passed, "attnfuse: inputs overlap"))


def _is_float(node: Any) -> bool:
    value = (
        node.meta.get("val", node.meta.get("example_value")) if isinstance(node, fx.Node) else None
    )
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _learnt(module: fx.GraphModule) -> list[fx.Node]:
    """Nothing guards an exported program, so any input or parameter may come to need a gradient."""
    return [n for n in _state(module.graph) if n.op == "placeholder" or _is_parameter(module, n)]


def _is_parameter(module: fx.GraphModule, node: fx.Node) -> bool:
    is_attribute = node.op == "get_attr"
    return is_attribute and isinstance(operator.attrgetter(str(node.target))(module), nn.Parameter)


def _refuse_gradients(module: fx.GraphModule) -> None:
    """The ops then have no backward, and a gradient must not just pass them by."""
    graph, frozen = module.graph, dict[int, nn.Parameter]()
    for name, weight in list(module.named_parameters(remove_duplicate=False)):
        owner, _, leaf = name.rpartition(".")
        same = frozen.setdefault(id(weight), nn.Parameter(weight.detach(), requires_grad=False))
        setattr(module.get_submodule(owner), leaf, same)
    output, sources = graph.output_node(), list(filter(_is_float, _learnt(module)))
    with graph.inserting_before(output):
        for result in filter(_is_float, output.all_input_nodes):
            if result.op not in ("placeholder", "get_attr"):
                guarded = graph.call_function(exported_ops.no_gradient, (result, sources))
                output.replace_input_with(result, guarded)
