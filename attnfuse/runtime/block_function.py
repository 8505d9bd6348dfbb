"""A program of blocks as a Python function of one block, with the layout of its tensors."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch
from attnfuse.errors import ProgramError
from attnfuse.ir.blocks import Blocks, Merge, Pullback, Slot

_NAMED = (torch.dtype, torch.layout, torch.memory_format)


@dataclass(frozen=True)
class BlockOutput:
    slot: Slot
    merge: Merge
    sources: Sequence[int]  # the inputs that its gradient reaches
    # Its shape and dtype, from the call's tensors and ints.
    like: Callable[[Sequence[Tensor], Sequence[int]], tuple[Sequence[int], torch.dtype]]


@dataclass(frozen=True)
class Interface:
    inputs: list[Slot]
    outputs: list[BlockOutput]


def number(literal: Any, ints: Sequence[Any]) -> Any:
    return ints[literal[1]] if isinstance(literal, tuple) else literal


def layout_of(program: Blocks) -> Interface:
    def like(shape: list[Any], dtype: str) -> Any:
        return lambda _, ints: ([number(size, ints) for size in shape], _named(dtype))

    outputs = [
        BlockOutput(r.slot, r.merge, r.sources, like(r.shape, r.dtype)) for r in program.results
    ]
    layout = Interface(program.inputs, outputs)
    for derivative in program.derivatives:
        layout = _derived_layout(layout, derivative)
    return layout


def _derived_layout(layout: Interface, derivative: Pullback) -> Interface:
    def like(n: int) -> Any:
        return lambda tensors, _: (tensors[n].shape, tensors[n].dtype)

    inputs = [*layout.inputs, *(layout.outputs[n].slot for n in derivative.results)]
    outputs = [
        BlockOutput(inputs[n], "sum", range(len(inputs)), like(n)) for n in derivative.inputs
    ]
    return Interface(inputs, layout.outputs * derivative.keeps_results + outputs)


Function = Callable[[Sequence[Tensor], Sequence[int]], Sequence[Tensor]]


def function_of(program: Blocks) -> Function:
    function = graph_of(program, [result.tensor for result in program.results])
    for derivative in program.derivatives:
        function = _derived(function, derivative)
    return function


def _derived(function: Function, derivative: Pullback) -> Function:
    inputs, results, keeps_results = derivative

    def derived(tensors: Sequence[Tensor], ints: Sequence[int]) -> Sequence[Tensor]:
        given, seeds = list(tensors[: -len(results)]), tensors[-len(results) :]
        is_nested = any(x.requires_grad for x in tensors)
        with torch.enable_grad():
            for n in inputs:
                given[n] = (
                    given[n] if given[n].requires_grad else given[n].detach().requires_grad_()
                )
            found = function(given, ints)
            pairs = [(found[n], seed) for n, seed in zip(results, seeds) if found[n].requires_grad]
            gradients: Sequence[Tensor] = [torch.zeros_like(given[n]) for n in inputs]
            if pairs:
                ends, seeds = zip(*pairs)
                starts = [given[n] for n in inputs]
                gradients = torch.autograd.grad(
                    ends, starts, seeds, create_graph=is_nested, materialize_grads=True
                )
        return [*(x.detach() for x in found if keeps_results), *gradients]

    return derived


def whole(program: Blocks, tensors: Sequence[Tensor], ints: Sequence[int]) -> list[Tensor]:
    """All the rows at once, in a form that `torch.func` can transform."""
    if not program.derivatives:
        found = graph_of(program, [result.tensor for result in program.results])(tensors, ints)
        return [x.to(_named(result.dtype)) for x, result in zip(found, program.results)]
    *earlier, (inputs, results, keeps_results) = program.derivatives
    given, seeds = tensors[: -len(results)], tensors[-len(results) :]

    def function(*varied: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        each = dict(enumerate(given)) | dict(zip(inputs, varied))
        found = whole(replace(program, derivatives=earlier), [*each.values()], ints)
        return [found[n] for n in results], found

    _, pull_back, *found = torch.func.vjp(function, *(given[n] for n in inputs), has_aux=True)
    return [*found[0] * keeps_results, *pull_back(list(seeds))]


def graph_of(program: Blocks, wanted: Sequence[int]) -> Function:
    """Only the steps that these tensors need."""
    graph = fx.Graph()
    given: Any = fx.Proxy(graph.placeholder("tensors"))
    ints: Any = fx.Proxy(graph.placeholder("ints"), given.tracer)
    tensors: list[Any] = [given[n] for n in range(len(program.inputs))]
    lengths = {
        name: next(x.size(dim) for x, dim in zip(tensors, dims) if dim is not None)
        for name, dims in zip(Slot._fields, zip(*program.inputs))
        if set(dims) != {None}
    }
    tags: dict[str, Callable[..., Any]] = {
        "tensor": tensors.__getitem__,
        "int": lambda n: ints[n],
        "size": lambda n, *names: math.prod((lengths[name] for name in names), start=read(n)),
        "float": float,
        "torch": _named,
        "device": torch.device,
    }

    def read(literal: Any) -> Any:
        if isinstance(literal, tuple):
            return tags[literal[0]](*literal[1:])
        return list(map(read, literal)) if isinstance(literal, list) else literal

    try:
        for step in program.steps:
            target = dispatch.aten_operator(step.operator, step.kwargs)
            kwargs = {name: read(arg) for name, arg in step.kwargs.items()}
            result = given.tracer.create_proxy(
                "call_function", target, tuple(read(step.args)), kwargs
            )
            is_single = dispatch.returns_one_tensor(target)
            tensors += [result] if is_single else [result[n] for n in range(step.results)]
        graph.output([tensors[n].node for n in wanted])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise ProgramError(f"attnfuse: a program of blocks is malformed: {error!r}") from None
    _keep_only_needed(graph)
    return fx.GraphModule({}, graph)


def _keep_only_needed(graph: fx.Graph) -> None:
    """A write is needed if something else uses the tensor that it writes, or a view of that."""
    needed: set[fx.Node] = {graph.output_node(), *graph.find_nodes(op="placeholder")}
    for node in [*reversed(graph.nodes)] * 2:
        is_write = dispatch.is_operator(node.target) and dispatch.mutates(node.target)
        if node in needed or (is_write and _storage_of(node) in needed):
            needed.update([node, *node.all_input_nodes])
    for node in reversed(graph.nodes):
        if node not in needed:
            graph.erase_node(node)


def _storage_of(node: fx.Node) -> fx.Node:
    is_part = node.target is operator.getitem and node.all_input_nodes[0].op != "placeholder"
    is_alias = dispatch.is_operator(node.target) and dispatch.returns_an_alias(node.target)
    return _storage_of(node.all_input_nodes[0]) if is_part or is_alias else node


def _named(name: str) -> Any:
    found = getattr(torch, name, None)
    if not isinstance(found, _NAMED):
        raise ProgramError(f"attnfuse: {name!r} is not a dtype, a layout or a memory format")
    return found
