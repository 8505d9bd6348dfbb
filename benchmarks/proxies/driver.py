"""A stand-in for an H100, for a process in which Triton does not interpret."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget

from attnfuse.kernels import triton as lowering
from attnfuse.kernels.triton import runtime
from attnfuse.kernels.triton.runtime import Launch
from attnfuse.kernels.triton.target import Target
from attnfuse.runtime import lowerings


def install() -> None:
    """CPU tensors then take the Triton lowering, and results hold whatever was in memory."""
    utils = SimpleNamespace(
        get_device_properties=lambda device: {"max_shared_mem": 227 * 1024},
        load_binary=lambda *_: (1, 1, 0, 0, 1024),
        unload_module=lambda module: None,
    )
    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        launcher_cls=lambda *_: lambda *_: None,
        utils=utils,
    )
    triton.runtime.driver.set_active(driver)
    target = Target("sm_90", 132, converts_fp8=True)
    lowering.target_for = lambda *_: target
    lowerings.choose = lambda *_: "triton"
    lowerings.forced = lambda: "triton"


@contextmanager
def recorded() -> Iterator[list[Launch]]:
    """The launches of a block, which are neither compiled nor run."""
    found: list[Launch] = []
    with mock.patch.object(runtime, "run", lambda launches, _: found.extend(launches)):
        yield found
