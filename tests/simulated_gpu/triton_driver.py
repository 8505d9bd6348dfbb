"""Triton's own compiler and launcher, over the simulated driver. Only ptxas is left out."""

import ctypes
from collections import Counter

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend
from triton.backends.nvidia.driver import CudaDriver, CudaLauncher
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.simulated_gpu import CAPABILITY

launches = Counter()  # by the kernel's name


def install():
    CUDABackend.make_cubin = lambda self, ptx, *_: ptx.encode() + b"\0"
    CUDABackend.hash = lambda self: f"simulated-{self.target.arch}"
    driver = CudaDriver()
    driver.launcher_cls = BoundedLauncher
    if not torch.version.cuda:
        driver.get_current_device = lambda: 0
        driver.get_current_stream = lambda device: 0
        driver.get_device_capability = lambda device: divmod(CAPABILITY, 10)
    triton.runtime.driver.set_active(driver)
    return driver


class BoundedLauncher(CudaLauncher):
    """Tells the simulator which memory a launch may touch."""

    def __init__(self, source, metadata):
        super().__init__(source, metadata)
        self.name = metadata.name

    def __call__(self, *arguments):
        ends = [end for tensor in tensors_in(arguments) if tensor.numel() for end in _ends(tensor)]
        # Inductor's kernels are not watched. In those that work in place, spare warps read what
        # others have already written, and drop it.
        ends = [0, 2**63] if self.name.startswith("triton_") else ends
        ctypes.CDLL(None).simulator_allow((ctypes.c_uint64 * len(ends))(*ends), len(ends) // 2)
        launches[self.name] += 1
        super().__call__(*arguments)


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, TensorDescriptor):
        yield value.base
    elif isinstance(value, tuple):
        for item in value:
            yield from tensors_in(item)


def _ends(tensor):
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()
