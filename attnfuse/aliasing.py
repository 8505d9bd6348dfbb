"""Whether views of one storage may touch the same bytes."""

from itertools import pairwise

from torch import Tensor


def lie_apart(tensors: list[Tensor]) -> bool:
    spans = sorted(map(_bytes_spanned, tensors))
    return all(stop <= start for (_, stop), (start, _) in pairwise(spans))


def _bytes_spanned(tensor: Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    last = first + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return first * tensor.itemsize, (last + 1) * tensor.itemsize
