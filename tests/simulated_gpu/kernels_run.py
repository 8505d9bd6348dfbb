"""Whose attention kernels a call runs, under a CUDA build."""

from tests.simulated_gpu import CAPABILITY, aten, fused_attention, triton_driver

HAS_KERNELS = CAPABILITY >= 80


def fused_kernels_in(call):
    """How often our attention kernel runs, and how often one of PyTorch's."""
    triton_driver.launches.clear()
    aten.calls.clear()
    call()
    forwards = [name for name in fused_attention.KERNELS if "backward" not in name]
    return triton_driver.launches["attend"], sum(aten.calls[name] for name in forwards)
