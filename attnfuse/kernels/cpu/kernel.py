"""A program's generated source and its binary, shared by every geometry that they fit."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from attnfuse.ir.expr import Operand
from attnfuse.ir.program import Program
from attnfuse.kernels.cpu import compiler, runtime
from attnfuse.kernels.cpu.arguments import Arguments
from attnfuse.kernels.cpu.generate import source_file
from attnfuse.kernels.cpu.isa import InstructionSet, chosen
from attnfuse.kernels.cpu.printer import Struct
from attnfuse.kernels.geometry import Geometry, contiguous


@dataclass(frozen=True)
class Variant:
    source: str
    arguments: Arguments
    isa: InstructionSet

    @cached_property
    def run(self) -> runtime.Entry:
        return runtime.entry_point(compiler.load(self.source, self.isa))


@dataclass(frozen=True)
class Kernel:
    program: Program
    variant: Variant
    geometry: Geometry

    def caller(self) -> Callable[[int, list[int]], None]:
        numbers = self.variant.arguments.numbers(self.geometry)
        return runtime.caller(self.variant.run, numbers, self.program, self.geometry.ints)


def specialize(
    template: str,
    program: Program,
    geometry: Geometry,
    extras: Mapping[Operand, Sequence[int]],
    structs: Callable[[Arguments, InstructionSet], list[Struct]],
    detail: Hashable = None,
) -> Kernel:
    """`extras` are the shapes of contiguous tensors that follow the operands in a call.
    `detail` is whatever else `structs` depends on."""
    shapes = geometry.shapes + tuple(map(tuple, extras.values()))
    strides = geometry.strides + tuple(map(contiguous, extras.values()))
    geometry = Geometry(geometry.ints, shapes, strides, geometry.device)
    isa = chosen()
    variants = _variants(template, program, detail, isa.name)
    variant = next((known for known in variants if known.arguments.fit(geometry)), None)
    if variant is None:
        arguments = Arguments([*program.operands, *extras], geometry)
        source = source_file(template, structs(arguments, isa), program, arguments, isa)
        variant = Variant(source, arguments, isa)
        variants.append(variant)
    return Kernel(program, variant, geometry)


@lru_cache(maxsize=1024)
def _variants(*key: Hashable) -> list[Variant]:
    return []
