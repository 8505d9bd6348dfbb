"""Compiled code writes to the wrong place once its inputs share memory otherwise (2.11 to 2.14).

Dynamo has no guard on sharing, yet the passes and Inductor move reads past writes to other tensors.
And where written inputs overlap, as `pool[layer].unbind(1)` does, AOTAutograd merges them into one
base tensor and builds their places in it into the code. `Inputs.overlapping` finds those inputs.
The backend asks it at each call, and the serving ops, which any backend may compile, add guards.

https://github.com/pytorch/pytorch/pull/184481
https://github.com/pytorch/pytorch/pull/198097
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.comptime import comptime

from attnfuse.compat.dispatch import is_plain_fake, storage_id, tensors_in
from attnfuse.compat.symints import symbolic

Run = Callable[..., Any]
Groups = tuple[tuple[int, ...], ...]  # positions of inputs


@dataclass(frozen=True)
class Inputs:
    """The positions of a graph's plain tensors, and of those that it may write."""

    tensors: tuple[int, ...] = ()
    written: tuple[int, ...] = ()

    def overlapping(self, args: Sequence[Any]) -> Groups:
        """For each written storage, the inputs that share it, if any two of them overlap."""
        storages = list(map(storage_id, map(args.__getitem__, self.tensors)))
        if len(set(storages)) == len(storages):
            return ()
        groups: dict[int, list[int]] = {storage_id(args[n]): [] for n in self.written}
        for position, storage in zip(self.tensors, storages):
            if storage in groups:
                groups[storage].append(position)
        shared = (group for group in groups.values() if len(group) > 1)
        return tuple(tuple(group) for group in shared if not lie_apart([args[n] for n in group]))


def places(groups: Groups, args: Sequence[Any]) -> list[tuple[int, int]]:
    merged = (args[n] for group in groups for n in group)
    return [(x.storage_offset(), x.untyped_storage().nbytes()) for x in merged]


def only_at_these_places(run: Run, elsewhere: Run, groups: Groups, examples: Sequence[Any]) -> Run:
    expected = places(groups, examples)
    return lambda *args: (run if places(groups, args) == expected else elsewhere)(*args)


def for_each_overlap(
    run: Run, compile_again: Callable[[Groups], Run], inputs: Inputs, examples: Sequence[Any]
) -> Run:
    """`run` where inputs overlap as the examples do, and a new compilation for each other way."""
    known = {inputs.overlapping(examples): run}

    def checked(*args: Any) -> Any:
        groups = inputs.overlapping(args)
        if groups not in known:
            known[groups] = compile_again(groups)
        return known[groups](*args)

    return checked


def lie_apart(tensors: list[Tensor]) -> bool:
    spans = sorted(map(_bytes_spanned, tensors))
    return all(stop <= start for (_, stop), (start, _) in pairwise(spans))


def _bytes_spanned(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def returns_a_view_of(module: fx.GraphModule, positions: list[int]) -> bool:
    """Whether a result shares the storage of one of the inputs at these positions."""

    def storages(nodes: list[fx.Node]) -> set[int]:
        examples = tensors_in([node.meta.get("example_value") for node in nodes])
        return {storage_id(example) for example in examples if is_plain_fake(example)}

    inputs = module.graph.find_nodes(op="placeholder")
    results = module.graph.output_node().all_input_nodes
    return not storages(results).isdisjoint(storages([inputs[n] for n in positions]))


def guard_shared_offsets(written: torch.Tensor) -> None:
    """Call from traced code, before a write to a tensor that may be a view of a graph's input."""
    if torch.compiler.is_dynamo_compiling():
        comptime(_guard_shared_offsets)
        del written  # a use: torch 2.16 drops the arguments that a frame's own code never uses


def _guard_shared_offsets(context: Any) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    storage = storage_id(context.get_local("written").as_fake())
    inputs = [node.meta.get("grapharg") for node in context.graph().find_nodes(op="placeholder")]
    tensors = [arg for arg in inputs if arg is not None and arg.fake_tensor is not None]
    written = tuple(n for n, arg in enumerate(tensors) if storage_id(arg.fake_tensor) == storage)
    for group in Inputs(written, written).overlapping([arg.example for arg in tensors]):
        for arg in (tensors[n] for n in group):
            if isinstance(offset := symbolic(arg.fake_tensor.storage_offset()), int):
                source = CallFunctionNoArgsSource(AttrSource(arg.source, "storage_offset"))
                install_guard(source.make_guard(GuardBuilder.EQUALS_MATCH))
                # The compile cache's key leaves offsets out too, unless the graph's text has them.
                context.graph().call_function(torch._assert, (True, f"offset {offset}"))
