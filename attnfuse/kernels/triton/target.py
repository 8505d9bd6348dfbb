"""What the lowering needs to know about the device."""

from dataclasses import dataclass
from functools import cache, lru_cache

import torch

from attnfuse.compat.faults import triton_interpreter
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Program, Site
from attnfuse.kernels.architectures import nvidia_architecture
from attnfuse.kernels.lowering import Unavailable


@dataclass(frozen=True)
class Target:
    architecture: str  # names a tuning table
    processors: int
    converts_fp8: bool = False

    @property
    def interpreted(self) -> bool:
        return self.architecture == "interpreter"

    @property
    def is_nvidia(self) -> bool:
        return self.architecture.startswith("sm_")


def target_for(program: Program, device: torch.device) -> Target:
    if triton_interpreter.ACTIVE:
        if _uses_bf16(program) and not triton_interpreter.computes_bf16():
            raise Unavailable("Triton's interpreter computes wrongly in bfloat16")
        return Target("interpreter", processors=4)
    if device.type != "cuda":
        raise Unavailable(f"for {device.type} tensors, TRITON_INTERPRET=1 must be set at start-up")
    return _gpu(device)


def require_device(device: torch.device) -> None:
    """Raises Unavailable for a GPU that is too old."""
    if device.type == "cuda" and not triton_interpreter.ACTIVE:
        _gpu(device)


@cache
def _gpu(device: torch.device) -> Target:
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip:
        return Target("gfx942", properties.multi_processor_count)
    return nvidia_target((properties.major, properties.minor), properties.multi_processor_count)


def nvidia_target(capability: tuple[int, int], processors: int) -> Target:
    if capability < (8, 0):
        raise Unavailable("the Triton kernels need a GPU of compute capability 8.0 or later")
    return Target(nvidia_architecture(capability), processors, capability >= (8, 9))


def fp32_precision(target: Target) -> str:
    """Triton would default to tf32, which PyTorch uses only when the user allows it."""
    allowed = target.is_nvidia and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return "tf32" if allowed else "ieee"


@lru_cache(maxsize=1024)
def _uses_bf16(program: Program) -> bool:
    dtypes = [node.value.dtype for node in program.loads]
    dtypes += [program.dtype] if isinstance(program, Site) else []
    return torch.bfloat16 in dtypes or any(Op.ROUND_BF16 in x.ops for x in program.expressions)
