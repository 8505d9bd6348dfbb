"""Tiles that the GPU's copy engine (TMA) can fetch, so that no thread computes their addresses."""

from dataclasses import dataclass

from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.kernels.triton.facts import NARROW, Facts

ALIGNMENT = 16  # bytes, of the base and of each stride
WIDEST = 256  # elements to a side of a tile
_MOST_DIMENSIONS = 5


@dataclass(frozen=True)
class TmaLoad:
    """A load whose tile is a rectangle of its tensor. TMA reads zeros past the two axes' ends."""

    element: Expr
    outer: tuple[int, ...]  # the dimensions on which a whole tile has one index
    along: int  # the dimension of the rows or keys
    features: int

    @staticmethod
    def of(element: Expr, axis: Expr, feature: Expr) -> "TmaLoad | None":
        if element.op != Op.LOAD or axis not in element.args or feature not in element.args:
            return None
        along, features = element.args.index(axis), element.args.index(feature)
        rest = [dim for dim in range(len(element.args)) if dim not in (along, features)]
        outer = tuple(dim for dim in rest if not element.args[dim].is_const(0))
        if any(element.args[dim].axes & {axis, feature} for dim in outer):
            return None
        return (
            TmaLoad(element, outer, along, features) if len(outer) + 2 <= _MOST_DIMENSIONS else None
        )

    def sizes(self, facts: Facts) -> tuple[list[int], list[int]] | None:
        """The descriptor's shape and strides, if the hardware takes them."""
        tensor, index = self.element.value, self.element.args
        shape, strides = facts.layout(tensor)
        sizes = [shape[dim] for dim in self.outer]
        sizes += [facts.geometry.size(index[dim]) for dim in (self.along, self.features)]
        steps = [strides[dim] for dim in (*self.outer, self.along)]
        spans = [step * tensor.dtype.itemsize for step in steps]
        fits = all(0 < span < 2**40 and span % ALIGNMENT == 0 for span in spans)
        fits = fits and all(0 < size < NARROW for size in sizes) and strides[self.features] == 1
        return (sizes, [*steps, 1]) if fits else None


def descriptor(
    tensor: Tensor, sizes: tuple[list[int], list[int]], height: int, width: int
) -> TensorDescriptor:
    shape, strides = sizes
    return TensorDescriptor(tensor, shape, strides, [*[1] * (len(shape) - 2), height, width])
