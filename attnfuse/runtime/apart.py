"""The op with which an exported program, which has no guards, refuses inputs that overlap anew."""

import itertools
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.dispatch import storage_id
from attnfuse.compat.faults.shared_inputs import lie_apart
from attnfuse.runtime import library


def _apart(tensors: list[Tensor], groups: list[int], names: str) -> Tensor:
    """Only tensors of one group may overlap. Group 0 is of those that are not written."""
    sharing: dict[int, list[int]] = {}
    for n, tensor in enumerate(tensors):
        if tensor.numel():
            sharing.setdefault(storage_id(tensor), []).append(n)
    for a, b in (pair for each in sharing.values() for pair in itertools.combinations(each, 2)):
        if groups[a] != groups[b] and not lie_apart([tensors[a], tensors[b]]):
            raise ValueError(
                f"attnfuse: {names.split()[a]} and {names.split()[b]} overlap in memory and one is "
                "written, but the examples lay apart: export the model with such inputs"
            )
    return _passed(tensors)


def _passed(tensors: list[Tensor], *unused: Any) -> Tensor:
    return tensors[0].new_ones((), dtype=torch.bool)


require_apart = library.define(
    "require_apart(Tensor[] tensors, int[] groups, str names) -> Tensor", _apart, _passed
)
