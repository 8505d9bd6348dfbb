"""Compiled code runs only on inputs that share memory as its examples did.

Dynamo has no guard on that, yet the passes and Inductor move reads past writes to other tensors.
And where written inputs overlap, as `pool[layer].unbind(1)` does, AOTAutograd merges them into one
base tensor and builds their places in it into the code.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from attnfuse.aliasing import lie_apart
from attnfuse.torch_internals import storage_id

Run = Callable[..., Any]
Groups = tuple[tuple[int, ...], ...]  # positions of inputs


@dataclass(frozen=True)
class Inputs:
    """The positions of a graph's plain tensors, and of those that it may write."""

    tensors: tuple[int, ...] = ()
    written: tuple[int, ...] = ()

    def overlapping(self, args: Sequence[Any]) -> Groups:
        """The inputs of each written storage, unless they lie apart in it."""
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
