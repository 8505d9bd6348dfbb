"""Graph inputs that share a storage which the graph writes, such as `pool[layer].unbind(1)`.

Unless they lie apart, AOTAutograd merges them into one base tensor and builds their places in it
into the compiled code. Nothing guards those, so a call on the next layer's views would write to
this layer's.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor


def merged_inputs(groups: Sequence[Sequence[int]], inputs: Sequence[Any]) -> list[int]:
    """`groups` holds the positions of inputs that share a written storage."""
    return [n for group in groups if not lie_apart([inputs[n] for n in group]) for n in group]


def places(positions: Sequence[int], inputs: Sequence[Any]) -> list[tuple[int, int]]:
    return [(inputs[n].storage_offset(), inputs[n].untyped_storage().nbytes()) for n in positions]


def only_at_these_places(
    compiled: Callable[..., Any],
    elsewhere: Callable[..., Any],
    positions: Sequence[int],
    inputs: Sequence[Any],
) -> Callable[..., Any]:
    expected = places(positions, inputs)
    return lambda *args: (compiled if places(positions, args) == expected else elsewhere)(*args)


def lie_apart(tensors: list[Tensor]) -> bool:
    spans = sorted(map(_bytes_spanned, tensors))
    return all(stop <= start for (_, stop), (start, _) in pairwise(spans))


def _bytes_spanned(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize
