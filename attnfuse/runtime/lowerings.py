"""Which lowering runs a program, and what happens when it cannot."""

import importlib
import os
import warnings
from collections.abc import Callable
from typing import Any, cast

import torch

from attnfuse.kernels.lowering import Lowering, Unavailable

LOWERINGS = ("triton", "cpu", "reference")
_warned: set[str] = set()


def forced() -> str | None:
    return os.environ.get("ATTNFUSE_KERNEL") or None


def choose(device: torch.device, name: str | None) -> str:
    """The lowering for a device, unless `name` forces one."""
    if name is None:
        return {"cuda": "triton", "cpu": "cpu"}.get(device.type, "reference")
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
    """The lowering that was really taken, and its kernel."""
    try:
        kernel = make(lowering(name))
        if not (deterministic and getattr(kernel, "uses_atomics", False)):
            return name, kernel
    except Unavailable as error:
        warn_once(name, f"running unfused, on the PyTorch reference, because {error}")
    return "reference", make(lowering("reference"))


def warn_once(name: str, message: str) -> None:
    """One warning for each lowering that cannot run."""
    if name not in _warned:
        _warned.add(name)
        warnings.warn(f"attnfuse: {message}", RuntimeWarning, stacklevel=3)
