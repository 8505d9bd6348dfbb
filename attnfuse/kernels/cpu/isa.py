"""The instruction sets that kernels are built for, and which of them this CPU has."""

import os
import platform
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int  # floats to a vector; W in templates/vector.h
    flags: tuple[str, ...]
    needs: frozenset[str]  # as /proc/cpuinfo spells them

    @property
    def multiplies_bf16(self) -> bool:
        return "avx512_bf16" in self.needs


def _x86(name: str, lanes: int, features: str, *flags: str) -> InstructionSet:
    switches = [f"-m{feature.replace('_', '')}" for feature in features.split()]
    return InstructionSet(name, lanes, (*switches, *flags), frozenset(features.split()))


_AVX2 = "avx2 fma f16c"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
_AVX512_FLAGS = ("-DISA_AVX512", "-mtune=skylake-avx512", "-mprefer-vector-width=512")

# The best comes first.
INSTRUCTION_SETS = {
    isa.name: isa
    for isa in (
        _x86("avx512_bf16", 16, f"{_AVX512} avx512vbmi avx512_bf16", *_AVX512_FLAGS, "-DISA_BF16"),
        _x86("avx512", 16, _AVX512, *_AVX512_FLAGS),
        _x86("avx2", 8, _AVX2, "-DISA_AVX2", "-mtune=haswell"),
        InstructionSet("neon", 4, ("-DISA_NEON",), frozenset(["asimd"])),
        InstructionSet("portable", 4, (), frozenset()),
    )
}


@cache
def supported() -> tuple[str, ...]:
    features = _features()
    return tuple(name for name, isa in INSTRUCTION_SETS.items() if isa.needs <= features)


def has_amx() -> bool:
    return "amx_bf16" in _features()


@cache
def emulates_bf16() -> bool:
    """On such a CPU oneDNN offers a bfloat16 product, at a quarter of the speed of float32's."""
    return "avx512f" in _features() and "avx512_bf16" not in _features()


def chosen() -> InstructionSet:
    name = os.environ.get("ATTNFUSE_CPU_ISA") or supported()[0]
    if name not in supported():
        raise ValueError(
            f"attnfuse: on this CPU, ATTNFUSE_CPU_ISA must be one of {supported()}, not {name!r}"
        )
    return INSTRUCTION_SETS[name]


def _features() -> set[str]:
    if platform.machine().lower() in ("aarch64", "arm64"):
        return {"asimd"}
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return set(next(line for line in lines if line.startswith("flags")).split())
    except (OSError, StopIteration):
        known = {"AVX2": _AVX2, "AVX512": _AVX512}
        return set(known.get(torch.backends.cpu.get_cpu_capability(), "").split())
