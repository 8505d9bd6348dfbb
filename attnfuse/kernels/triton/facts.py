"""What generated code may know of a geometry.

The printer learns nothing but through these questions, and keeps the answers. Its text is
therefore right for every geometry that answers alike, and a new length needs no new text.
"""

from collections.abc import Callable, Mapping, Sequence

from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.integers import intervals
from attnfuse.ir.intervals import Interval
from attnfuse.kernels.geometry import Geometry, contiguous

NARROW = 2**31 - 2**16  # leaves space for the lanes that pad a tile

# Where a tensor's shape comes from: its position among the operands, or for a contiguous buffer
# a function of the geometry.
Origin = int | Callable[[Geometry], Sequence[int]]


class Facts:
    def __init__(
        self, geometry: Geometry, origins: Mapping[Operand, Origin], nodes: Sequence[Expr] = ()
    ) -> None:
        """The intervals of `nodes` are found at once, which is faster than one by one."""
        self.geometry, self._origins = geometry, origins
        self._intervals = intervals(nodes, geometry.ints)
        self._layouts: dict[str, tuple[Sequence[int], Sequence[int]]] = {}

    def interval(self, node: Expr) -> Interval:
        if node not in self._intervals:
            self._intervals |= intervals([node], self.geometry.ints)
        return self._intervals[node]

    def layout(self, tensor: Operand) -> tuple[Sequence[int], Sequence[int]]:
        """Its shape and its strides."""
        if tensor.name not in self._layouts:
            origin, geometry = self._origins[tensor], self.geometry
            if isinstance(origin, int):
                self._layouts[tensor.name] = geometry.shapes[origin], geometry.strides[origin]
            else:
                shape = origin(geometry)
                self._layouts[tensor.name] = shape, contiguous(shape)
        return self._layouts[tensor.name]

    def is_fixed(self, size: Expr) -> bool:
        low, high = self.interval(size)
        return low == high

    def number(self, size: Expr) -> int:
        return int(self.interval(size)[0])

    def is_one(self, size: Expr) -> bool:
        return self.number(size) == 1

    def first_that_holds(self, size: Expr, widths: tuple[int, ...]) -> int | None:
        return next((width for width in widths if self.number(size) <= width), None)

    def is_positive(self, size: Expr) -> bool:
        return self.number(size) > 0

    def unspecialised(self, size: Expr) -> int:
        """Never 1 or a multiple of 16, for each of which Triton would compile another binary."""
        return 4 * self.number(size) + 2

    def fits_unspecialised(self, size: Expr) -> bool:
        return abs(self.unspecialised(size)) < NARROW

    def small_power_of_two(self, size: Expr) -> int | None:
        value = self.number(size)
        return value if 0 < value <= 1024 and value & (value - 1) == 0 else None

    def fits_32_bits(self, node: Expr) -> bool:
        low, high = self.interval(node)
        return max(-low, high) < NARROW

    def is_redundant(self, check: Expr) -> bool:
        index, size = map(self.interval, check.args)
        return index[0] >= 0 and index[1] < size[0]

    def divides_plainly(self, division: Expr) -> bool:
        """Whether rounding towards zero is rounding down."""
        dividend, divisor = map(self.interval, division.args)
        return dividend[0] >= 0 and divisor[0] > 0

    def addressing(self, tensor: Operand) -> tuple[bool, list[int]]:
        """Whether offsets need 64 bits, and the unit in which each stride is passed. Triton notices
        multiples of 16, but 8 halves already fill a vector load."""
        shape, strides = self.layout(tensor)
        reach = sum([max(size - 1, 0) * step for size, step in zip(shape, strides)])
        return reach >= NARROW, [8 if step % 16 == 8 else 1 for step in strides]

    def stride(self, tensor: Operand, dim: int, unit: int) -> int:
        return self.layout(tensor)[1][dim] // unit

    def is_small(self, tensor: Operand) -> bool:
        """Whether its offsets, and its unspecialised strides, fit 32 bits."""
        shape, strides = self.layout(tensor)
        return 4 * sum([max(size, 1) * step for size, step in zip(shape, strides)]) + 2 < NARROW

    def unspecialised_stride(self, tensor: Operand, dim: int) -> int:
        return 4 * self.layout(tensor)[1][dim] + 2
