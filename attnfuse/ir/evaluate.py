"""Expressions as broadcast PyTorch operations, with one tensor dimension for each axis."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from attnfuse.ir.expr import COMPUTE_DTYPES, Expr, Operand
from attnfuse.ir.integers import value_of
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import walk


class Evaluator:
    """A result has size 1 along the axes that it does not depend on. Sizes may be symbolic."""

    def __init__(
        self,
        axes: Sequence[Expr],
        tensors: Mapping[Operand, Tensor],
        ints: Sequence[int],
        device: torch.device,
        windows: Mapping[Expr, tuple[int, int]] | None = None,  # axis: (start, length)
    ) -> None:
        self.axes, self.tensors, self.ints, self.device = list(axes), tensors, ints, device
        self.windows = {one: (0, value_of(one.size, ints)) for one in axes} | dict(windows or {})
        self.known: dict[Expr, Tensor] = {}

    def __call__(self, root: Expr) -> Tensor:
        def is_leaf(node: Expr) -> bool:
            return node in self.known or node.op in (Op.AXIS, Op.LOAD, Op.DOT)

        for node in walk(root, stop=is_leaf):
            if node not in self.known:
                self.known[node] = self._compute(node)
        return self.known[root]

    def formulas(self, roots: Sequence[Expr], given: Mapping[Expr, Tensor]) -> list[Tensor]:
        """Expressions of nothing but these names."""
        apart = Evaluator(self.axes, {}, self.ints, self.device)
        apart.known |= given
        return [apart(root) for root in roots]

    def shape(self, axes: Sequence[Expr] | frozenset[Expr]) -> list[int]:
        return [self.windows[one][1] if one in axes else 1 for one in self.axes]

    def element(self, node: Expr) -> Tensor:
        """A load, in the tensor's own dtype."""
        tensor = self.tensors[node.value]
        free = [index for index in node.args if index.op == Op.AXIS]
        if len(set(free)) == len(free) == sum(bool(i.ops - {Op.CONST}) for i in node.args):
            return self._view(tensor, node.args, free)
        if tensor.dtype.itemsize == 1 and tensor.is_floating_point():  # fp8 cannot be indexed
            return tensor.view(torch.uint8)[tuple(map(self, node.args))].view(tensor.dtype)
        return tensor[tuple(map(self, node.args))]

    def contract(self, along: Expr, left: Tensor, right: Tensor) -> Tensor:
        """The sum over an axis of left * right, without building the product."""
        dims = list(range(len(self.axes)))
        position = self.axes.index(along)
        sizes = [self.windows[along][1] if dim == position else -1 for dim in dims]
        rest = [dim for dim in dims if dim != position]
        product = torch.einsum(left.expand(sizes), dims, right.expand(sizes), dims, rest)
        return product.unsqueeze(position)

    def _view(self, tensor: Tensor, index: tuple[Expr, ...], free: list[Expr]) -> Tensor:
        for dim, entry in reversed(list(enumerate(index))):
            if entry.op == Op.AXIS:
                tensor = tensor.narrow(dim, *self.windows[entry])
            else:
                tensor = tensor.select(dim, entry.value)
        tensor = tensor.permute([free.index(one) for one in self.axes if one in free])
        return tensor[tuple(slice(None) if one in free else None for one in self.axes)]

    def _compute(self, node: Expr) -> Tensor:
        dtype = COMPUTE_DTYPES[node.kind]
        if node.op in (Op.CONST, Op.PARAM):
            return torch.full(
                self.shape([]), value_of(node, self.ints), dtype=dtype, device=self.device
            )
        if node.op == Op.AXIS:
            start, length = self.windows[node]
            return torch.arange(start, start + length, device=self.device).view(self.shape([node]))
        if node.op == Op.LOAD:
            return self.element(node).to(dtype)
        if node.op == Op.DOT:
            return self.contract(node.args[0], self(node.args[1]), self(node.args[2]))
        return node.op.reference(*(self.known[arg] for arg in node.args))
