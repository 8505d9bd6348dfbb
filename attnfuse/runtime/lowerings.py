"""Which lowering runs a program, and what happens when it cannot."""

import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch

from attnfuse.kernels.lowering import Lowering, Unavailable

LOWERINGS = ("triton", "cpu", "reference")
_BY_DEVICE = {"cuda": "triton", "cpu": "cpu"}
_warned: set[str] = set()


def forced() -> str | None:
    return os.environ.get("ATTNFUSE_KERNEL") or None


def serves(device: torch.device) -> bool:
    """Whether the device has a fused lowering, or one is forced on it."""
    return device.type in _BY_DEVICE or forced() is not None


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


def prepare(name: str, make: Callable[[Lowering], Any], deterministic: bool) -> tuple[str, Any]:
    """The lowering that is taken, and its kernel. The reference stands in for one that cannot be
    built, which may show only at its launch. A kernel has written nothing by then."""

    kernel: Any

    def instead(error: Unavailable) -> Any:
        warn_once(name, f"running unfused, on the PyTorch reference, because {error}")
        return make(lowering("reference"))

    def run(*args: Any) -> Any:
        nonlocal kernel
        try:
            return kernel(*args)
        except Unavailable as error:
            kernel = instead(error)
            return kernel(*args)

    try:
        kernel = make(lowering(name))
    except Unavailable as error:
        return "reference", instead(error)
    if deterministic and getattr(kernel, "uses_atomics", False):
        return "reference", make(lowering("reference"))
    return name, run if name == "triton" else kernel  # only Triton compiles at a launch


def warn_once(name: str, message: str) -> None:
    """One warning for each lowering that cannot run."""
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"attnfuse: {message}", RuntimeWarning, stacklevel=3)
