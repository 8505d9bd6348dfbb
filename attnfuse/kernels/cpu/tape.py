"""Kernel calls on fixed addresses, which `templates/tape.h` makes one after another.

Nothing here keeps a tensor alive. Whoever runs a tape answers for its addresses.
"""

import ctypes
import struct
from array import array
from collections.abc import Callable, Sequence
from functools import cache

from attnfuse.ir.program import Site
from attnfuse.kernels.cpu import compiler, isa, runtime
from attnfuse.kernels.cpu.generate import file_text
from attnfuse.kernels.cpu.kernel import specialize
from attnfuse.kernels.cpu.sites import forward_struct, result_shapes
from attnfuse.kernels.geometry import Geometry


class BoundKernel:
    """A kernel with its sizes and strides."""

    def __init__(self, entry: runtime.Entry, numbers: bytes) -> None:
        self.numbers = array("q", numbers)
        function = ctypes.cast(entry, ctypes.c_void_p).value or 0  # type: ignore[arg-type]
        self.header = function, self.numbers.buffer_info()[0], 0, 0  # the threads come later


class NativeCall:
    """A launch and the addresses of its tensors. Both may be changed between runs."""

    def __init__(self, tensors: int) -> None:
        self._words = array("q", bytes(8 * (4 + tensors)))
        self._fill = struct.Struct(f"{4 + tensors}q").pack_into
        self.address = self._words.buffer_info()[0]

    def set(self, launch: BoundKernel, *addresses: int) -> "NativeCall":
        self._launch = launch
        self._fill(self._words, 0, *launch.header, *addresses)
        return self


def joined(calls: Sequence[NativeCall]) -> Callable[[], None]:
    """One function that makes them all. It releases the GIL."""
    kept = tuple(calls), array("q", [call.address for call in calls])
    run = runtime.caller(entry("tape", isa.chosen()), struct.pack("q", len(calls)))
    return lambda: run(runtime.thread_count(), [kept[1].buffer_info()[0]])


def attention(site: Site, geometry: Geometry) -> BoundKernel:
    """Its tensors are the operands, the summary, the result and the stats."""
    extras = result_shapes(site, geometry)
    kernel = specialize("forward", site, geometry, extras, lambda *a: [forward_struct(site, *a)])
    return BoundKernel(kernel.variant.run, kernel.variant.arguments.numbers(kernel.geometry))


@cache
def entry(template: str, instructions: isa.InstructionSet, *types: str) -> runtime.Entry:
    """Of a template that needs no generated code. Raises Unavailable."""
    return runtime.entry_point(compiler.load(file_text(template, types), instructions))
