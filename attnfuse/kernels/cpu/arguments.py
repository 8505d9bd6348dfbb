"""What generated code takes at run time, and what it takes for granted.

Lengths, strides and constants travel in numbered slots, so that they leave the source alone. The
few facts that do shape the source are asked for through `assume`, and a kernel is reused for
any geometry that gives the same answers.
"""

import struct
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.integers import value_of
from attnfuse.ir.primitives import Op
from attnfuse.kernels.geometry import Geometry

T = TypeVar("T")

_CONSTANTS, _INTS, _STRIDES = 0, 1, 2  # the tables that slots are filled from


class Arguments:
    """`operands` are all the tensors of a call, in the order of the geometry's strides."""

    def __init__(self, operands: Sequence[Operand], geometry: Geometry) -> None:
        self.positions = {operand: position for position, operand in enumerate(operands)}
        self._geometry = geometry
        self._constants: list[int] = []
        self._slots: list[tuple[int, int]] = []
        self._assumptions: list[tuple[Callable[[Geometry], Any], Any]] = []

    def assume(self, fact: Callable[[Geometry], T]) -> T:
        answer = fact(self._geometry)
        self._assumptions.append((fact, answer))
        return answer

    def assume_of(self, size: Expr, fact: Callable[[int], T]) -> T:
        if Op.PARAM not in size.ops:
            return fact(value_of(size, ()))
        return self.assume(lambda geometry: fact(value_of(size, geometry.ints)))

    def has_unit_stride(self, operand: Operand, dim: int) -> bool:
        n = self.positions[operand]
        return self.assume(lambda g: g.strides[n][dim] == 1 or g.shapes[n][dim] <= 1)

    def slot(self, leaf: Expr) -> int:
        """A new slot each time: which numbers happen to be equal must not show in the source."""
        if leaf.op == Op.STRIDE:
            operand, dim = leaf.value
            self._slots.append((_STRIDES + self.positions[operand], dim))
        elif leaf.op == Op.PARAM:
            self._slots.append((_INTS, leaf.value))
        else:
            self._slots.append((_CONSTANTS, len(self._constants)))
            real = leaf.kind == "float"
            word = struct.unpack("I", struct.pack("f", leaf.value))[0] if real else leaf.value
            self._constants.append(word)
        return len(self._slots) - 1

    def fit(self, geometry: Geometry) -> bool:
        return all(fact(geometry) == answer for fact, answer in self._assumptions)

    def numbers(self, geometry: Geometry) -> bytes:
        tables = (self._constants, geometry.ints, *geometry.strides)
        return struct.pack(f"{len(self._slots)}q", *[tables[t][n] for t, n in self._slots])
