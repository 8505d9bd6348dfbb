"""From generated source to a launch."""

import hashlib
import inspect
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from types import ModuleType
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from attnfuse.compat.faults import triton_interpreter
from attnfuse.ir.expr import Operand
from attnfuse.kernels import cache as disk
from attnfuse.kernels.triton.device import parts, primitives
from attnfuse.kernels.triton.printer import FP8, Module


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]


@cache
def load(source: str) -> ModuleType:
    """Triton reads a function's text from its file, so the source has to be saved."""
    # Triton's cache key misses what generated code imports, so the module's name covers that.
    name = f"attnfuse_{digest(source + inspect.getsource(primitives) + inspect.getsource(parts))}"
    module = ModuleType(name)
    module.__file__ = str(disk.store(f"{name}.py", source.encode()))
    sys.modules[name] = module
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


class Static:
    """A kernel's compile-time argument: generated functions and constants, equal by content.

    No member may be called `value` or `type`, which Triton's own wrapper of constants has.
    """

    def __init__(self, code: ModuleType | None = None, **members: Any) -> None:
        functions = {} if code is None else vars(code)
        vars(self).update({n: f for n, f in functions.items() if hasattr(f, "fn")})
        for name, member in members.items():
            if isinstance(member, tuple) and not triton_interpreter.ACTIVE:
                member = tuple(map(tl.constexpr, member))  # or 3.6 cannot pass one to a function
            setattr(self, name, tl.constexpr(member) if isinstance(member, int) else member)
        described = {name: _describe(member) for name, member in members.items()}
        self.cache_key = digest(f"{code and code.__name__} {described}")

    def __repr__(self) -> str:
        return f"static_{self.cache_key}"

    def __hash__(self) -> int:
        return hash(self.cache_key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Static) and other.cache_key == self.cache_key


def _describe(member: Any) -> str:
    return f"{member.fn.__module__}.{member.fn.__name__}" if hasattr(member, "fn") else repr(member)


class SlotFiller:
    """Fills a module's tuple `args` from the operands and then the buffers, in their order."""

    def __init__(self, module: Module) -> None:
        positions = {operand: n for n, operand in enumerate(module.layouts)}
        self._template: list[Any] = list(module.arguments) or [0]
        self._tensors = [
            (slot, positions[item], item.dtype in FP8)
            for slot, item in enumerate(module.arguments)
            if isinstance(item, Operand)
        ]

    def __call__(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        arguments = self._template.copy()
        for slot, position, is_fp8 in self._tensors:
            tensor = tensors[position]
            arguments[slot] = tensor.view(torch.uint8) if is_fp8 else tensor
        return tuple(arguments)


@dataclass(frozen=True, slots=True)
class Launch:
    """A kernel call as a value, so that it can also be compiled for a GPU that is not there."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Tensor | Static | tuple[Any, ...] | int | None, ...]
    tuning: dict[str, Any] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        # Fused with the subtraction of the maximum, a score's last product would keep its
        # rounding error, which for a masked score is large enough to overflow the exponential.
        return {"enable_fp_fusion": False, **self.tuning}


def run(launches: Sequence[Launch], device: torch.device) -> None:
    for launch in launches:
        with (
            triton_interpreter.mended() if triton_interpreter.ACTIVE else torch.cuda.device(device)
        ):
            launch.kernel[launch.grid](*launch.arguments, **launch.options)
