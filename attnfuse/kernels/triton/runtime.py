"""From generated source to a launch."""

import hashlib
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from types import ModuleType
from typing import Any, Protocol, TypeVar

import torch
import triton.language as tl

from attnfuse.compat.faults import triton_interpreter
from attnfuse.ir.expr import Expr, Operand
from attnfuse.kernels import cache as disk
from attnfuse.kernels.geometry import Geometry
from attnfuse.kernels.lowering import Unavailable
from attnfuse.kernels.triton.device import parts, primitives
from attnfuse.kernels.triton.facts import Facts
from attnfuse.kernels.triton.printer import FP8, Module

_MOST_TEXTS = 8  # kept for one program


class Printed(Protocol):
    module: Module


Code = TypeVar("Code", bound=Printed)


def printed(make: Callable[..., Code], geometry: Geometry, *what: Any) -> tuple[Code, Facts]:
    """`make(geometry, *what)`, unless what it made for another geometry serves this one too."""
    known = _printed_before(make, *what)
    for code in known:
        if facts := code.module.facts_if_valid(geometry):
            return code, facts
    code = make(geometry, *what)
    known[:] = [code, *known[: _MOST_TEXTS - 1]]
    return code, Facts(geometry, code.module.tensors)


@lru_cache(maxsize=1024)
def _printed_before(*key: Any) -> list[Any]:
    return []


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

    def __init__(self, module: Module, facts: Facts) -> None:
        self._template: list[Any] = [0] * max(len(module.slots), 1)
        self._tensors = []
        positions = {tensor.name: n for n, tensor in enumerate(module.tensors)}
        for slot, filling in enumerate(module.slots):
            if isinstance(filling, Operand):
                self._tensors.append((slot, positions[filling.name], filling.dtype in FP8))
            elif isinstance(filling, Expr):
                self._template[slot] = filling.value
            else:
                question, subjects = filling
                self._template[slot] = question(facts, *subjects)

    def __call__(self, tensors: Sequence[Any]) -> tuple[Any, ...]:
        arguments = self._template.copy()
        for slot, position, is_fp8 in self._tensors:
            tensor = tensors[position]
            arguments[slot] = tensor.view(torch.uint8) if is_fp8 else tensor
        return tuple(arguments)


@dataclass(slots=True)
class Launch:
    """A kernel call as a value, so that it can also be compiled for a GPU that is not there."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    tuning: dict[str, Any] = field(default_factory=dict)

    @property
    def options(self) -> dict[str, Any]:
        # Fused with the subtraction of the maximum, a score's last product would keep its
        # rounding error, which for a masked score is large enough to overflow the exponential.
        return {"enable_fp_fusion": False, **self.tuning}


def run(launches: Sequence[Launch], device: torch.device) -> None:
    """A kernel that cannot be built raises `Unavailable`, and has written nothing."""
    if triton_interpreter.ACTIVE:
        for launch in launches:
            with triton_interpreter.mended():
                launch.kernel[launch.grid](*launch.arguments, **launch.options)
    elif device.index is None or device.index == torch.cuda.current_device():
        for launch in launches:
            _run_compiled(launch)
    else:
        with torch.cuda.device(device):
            run(launches, device)


def _run_compiled(launch: Launch) -> None:
    try:
        launch.kernel.run(*launch.arguments, grid=launch.grid, warmup=False, **launch.options)
    except Exception:
        # The compiler's passes raise RuntimeError, as a failed launch does. Building alone tells.
        try:
            build(launch)[launch.grid]  # indexing loads the binary, which checks that it fits
        except Exception as error:
            reason = str(error).strip().rpartition("\n")[2] or type(error).__name__
            name = launch.kernel.fn.__name__
            raise Unavailable(f"Triton cannot build the kernel `{name}`: {reason}") from error
        raise


def build(launch: Launch) -> Any:
    """The launch's binary."""
    return launch.kernel.warmup(*launch.arguments, grid=launch.grid, **launch.options)
