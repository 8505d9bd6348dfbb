"""Running a program on one block of rows after another."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import autograd, dynamo
from attnfuse.errors import ProgramError
from attnfuse.ir import blocks
from attnfuse.ir.blocks import Slot
from attnfuse.runtime import block_compiler
from attnfuse.runtime.block_function import BlockOutput, function_of, graph_of, layout_of, number

_FEWEST_BLOCKS = 12
_ROWS_AT_ONCE, _KEYS_AT_ONCE = 16, 32  # blocks end at multiples of these


class Loop:
    def __init__(self, text: str, compiles: bool) -> None:
        self.program = program = blocks.loads(text)
        self.layout, self.compiles = layout_of(program), compiles
        self._masks = graph_of(program, [mask.tensor for mask in program.masks])
        function, outputs = function_of(program), self.layout.outputs

        def step(totals: list[Tensor], tensors: list[Tensor], ints: list[int]) -> None:
            for total, found, output in zip(totals, function(tensors, ints), outputs):
                if output.slot.rows is not None:
                    total.copy_(found)
                elif output.merge == "sum":
                    total.add_(found)
                else:
                    total.copy_(
                        (torch.maximum if output.merge == "max" else torch.minimum)(total, found)
                    )

        self._step: Callable[..., None] = block_compiler.compiled(step, text) if compiles else step

    def __call__(self, tensors: Sequence[Tensor], ints: list[int]) -> list[Tensor]:
        layout, tensors = self.layout, [x.detach() for x in tensors]
        rows = self._length(tensors, "rows")
        likes = [output.like(tensors, ints) for output in layout.outputs]
        totals = [_start(output, *like, tensors[0]) for output, like in zip(layout.outputs, likes)]
        height, slots = (
            self._height(tensors, ints, rows),
            [output.slot for output in layout.outputs],
        )
        with autograd.in_a_plain_state(tensors[0].device):
            for first in range(0, rows, height):
                window = first, min(height, rows - first)
                keys = self._keys_in_use(tensors, ints, window) if self.program.masks else None
                given, parts = (
                    [self._part(*each, window, keys, rows % height) for each in zip(*both)]
                    for both in ((tensors, layout.inputs), (totals, slots))
                )
                self._step(parts, given, ints)
        return [total.to(dtype) for total, (_, dtype) in zip(totals, likes)]

    def _length(self, tensors: Sequence[Tensor], name: str) -> int:
        dims = [getattr(slot, name) for slot in self.layout.inputs]
        lengths = {x.shape[dim] for x, dim in zip(tensors, dims) if dim is not None}
        if len(tensors) != len(dims) or len(lengths) != 1:
            raise ProgramError(f"attnfuse: the tensors do not have the {name} that a program needs")
        return lengths.pop()

    def _height(self, tensors: Sequence[Tensor], ints: list[int], rows: int) -> int:
        """Each block reads the shared tensors again, so it should not be much smaller than them."""
        row_bytes, budget = max(number(self.program.row_bytes, ints), 1), self.program.block_bytes
        if rows * row_bytes <= 2 * budget:
            return max(rows, 1)
        shared = sum(x.nbytes for x, slot in zip(tensors, self.program.inputs) if slot.rows is None)
        most = min(max(budget, shared) // row_bytes, math.ceil(rows / _FEWEST_BLOCKS))
        even = (
            n for n in range(most, most * 3 // 4, -1) if rows % n == 0 and n % _ROWS_AT_ONCE == 0
        )
        return next(even, most // _ROWS_AT_ONCE * _ROWS_AT_ONCE) or max(most, 2)

    def _keys_in_use(self, tensors: Sequence[Tensor], ints: list[int], window: Any) -> int:
        given = [_narrowed(x, slot.rows, *window) for x, slot in zip(tensors, self.layout.inputs)]
        keys, stop = self._length(tensors, "keys"), 1
        for mask, found in zip(self.program.masks, self._masks(given, ints)):
            hiding = float(mask.hiding[1]) if isinstance(mask.hiding, tuple) else mask.hiding
            others = [dim for dim in range(found.ndim) if dim != mask.keys]
            is_seen = (found != hiding).view(torch.uint8)
            seen = (is_seen.amax(others) if others else is_seen).nonzero()
            stop = max(stop, int(seen[-1]) + 1 if len(seen) else 0)
        return min(math.ceil(stop / _KEYS_AT_ONCE) * _KEYS_AT_ONCE, keys)

    def _part(self, x: Tensor, slot: Slot, window: Any, keys: int | None, is_ragged: int) -> Tensor:
        x = _narrowed(_narrowed(x, slot.rows, *window), slot.keys, 0, keys).detach()
        if self.compiles:  # or it would compile again for the second length
            for dim in (slot.keys, slot.rows if is_ragged else None):
                if dim is not None:
                    dynamo.may_vary(x, dim)
        return x


def _narrowed(x: Tensor, dim: int | None, first: int, length: Any) -> Tensor:
    return x if dim is None else x.narrow(dim, first, length)


def _start(output: BlockOutput, shape: Sequence[int], dtype: torch.dtype, like: Tensor) -> Tensor:
    """Sums over the blocks are kept in float32 at least."""
    if output.slot.rows is not None:
        return (like.new_empty if output.slot.keys is None else like.new_zeros)(shape, dtype=dtype)
    if output.merge == "sum":
        wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
        return like.new_zeros(shape, dtype=wide)
    if dtype == torch.bool:
        return like.new_full(shape, output.merge == "min", dtype=dtype)
    largest = math.inf if dtype.is_floating_point else torch.iinfo(dtype).max
    least = -math.inf if dtype.is_floating_point else torch.iinfo(dtype).min
    return like.new_full(shape, least if output.merge == "max" else largest, dtype=dtype)


loop_for = functools.lru_cache(maxsize=256)(Loop)
