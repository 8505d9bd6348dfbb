"""Which lowering runs a program, and what happens when it cannot."""

import functools
import hashlib
import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch

from attnfuse.compat import cuda_graphs
from attnfuse.ir import text
from attnfuse.ir.program import Program, Site, Summary, Update
from attnfuse.kernels.cpu import compiler, isa
from attnfuse.kernels.lowering import Lowering, Unavailable

LOWERINGS = ("triton", "cpu", "reference")
_BY_DEVICE = {"cuda": "triton", "cpu": "cpu"}
_warned: set[str] = set()


def forced() -> str | None:
    return os.environ.get("ATTNFUSE_KERNEL") or None


def serves(device: torch.device) -> bool:
    """Whether the device has a fused lowering, or one is forced on it."""
    return device.type in _BY_DEVICE or forced() is not None


def why_no_kernels(device: torch.device) -> str | None:
    """None if this machine can build kernels for the device. A single kernel may still fail."""
    if not serves(device):
        return f"there are no kernels for {device.type} tensors"
    return _obstacle(choose(device, forced()), device)


@functools.cache
def _obstacle(name: str, device: torch.device) -> str | None:
    try:
        if name == "triton":
            cast(Any, lowering(name)).require_device(device)
        elif name == "cpu":
            compiler.require_any_kernel(isa.chosen())
    except Unavailable as error:
        return str(error)
    return None


def keep_reference_out_of_graphs(device: torch.device) -> None:
    """For an op that may be compiled. The reference waits for the GPU, which a capture forbids."""
    is_gpu = device.type == "cuda" and torch.cuda.is_available()
    if is_gpu and (forced() == "reference" or why_no_kernels(device)):
        cuda_graphs.exclude_ops("attnfuse")


def _refusing_capture(kernel: Any, why: object) -> Any:
    """Raise if a CUDA graph captures the reference, as the user's own capture may try to."""
    problem = f"attnfuse: a CUDA graph cannot hold the PyTorch reference, which runs because {why}"

    def run(*args: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{problem}. Run this without CUDA graphs")
        return kernel(*args)

    return run


def choose(device: torch.device, name: str | None) -> str:
    """The lowering for a device, unless `name` forces one."""
    if name is None:
        return _BY_DEVICE.get(device.type, "reference")
    if name not in LOWERINGS:
        raise ValueError(f"attnfuse: the kernel must be one of {LOWERINGS}, not {name!r}")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"attnfuse: the cpu kernel cannot run on {device.type} tensors")
    if name == "triton" and device.type == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        raise ValueError("attnfuse: the triton kernel needs TRITON_INTERPRET=1 for CPU tensors")
    return name


def lowering(name: str) -> Lowering:
    try:
        return cast(Lowering, importlib.import_module(f"attnfuse.kernels.{name}"))
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed: `pip install {error.name}`") from error


def prepare(
    program: Program,
    device: torch.device,
    wanted: str | None,
    make: Callable[[Lowering], Any],
    deterministic: bool,
) -> tuple[str, Any]:
    """The lowering's name, and its kernel. If the kernel cannot be built, the reference runs in its
    place. That may be found only at the first launch, before anything has been written."""
    name = choose(device, wanted)
    kernel: Any

    def instead(why: object) -> Any:
        warn_of_fallback(program, "on the PyTorch reference", why)
        reference = make(lowering("reference"))
        return _refusing_capture(reference, why) if device.type == "cuda" else reference

    def run(*args: Any) -> Any:
        nonlocal kernel
        try:
            return kernel(*args)
        except Unavailable as error:
            kernel = instead(error)
            return kernel(*args)

    if name == "reference" and wanted is None:
        return name, instead(f"there are no kernels for {device.type} tensors")
    try:
        kernel = make(lowering(name))
    except Unavailable as error:
        return "reference", instead(error)
    if deterministic and getattr(kernel, "uses_atomics", False):
        return "reference", instead("this backward needs atomics, which are not deterministic")
    return name, run if name == "triton" else kernel  # only Triton compiles at a launch


def warn_of_fallback(program: Program, how: str, why: object) -> None:
    """Once for each program and cause. Python hides a repeated warning, so the text has a hash."""
    what = {Site: "attention", Summary: "mask summary", Update: "cache write"}[type(program)]
    name = hashlib.sha256(text.dumps(program).encode()).hexdigest()[:8]
    warn_once(f"running unfused, {how}, because {why} ({what} {name})")


def warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(f"attnfuse: {message}", RuntimeWarning, stacklevel=3)
