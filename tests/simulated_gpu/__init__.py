"""A simulated NVIDIA GPU, which runs the PTX that Triton compiles on the CPU.

    python -m tests.simulated_gpu 86 -m pytest tests/kernels/triton/test_gpu.py

starts Python with the rest of the arguments, on a GPU of compute capability 8.6. That process calls
`install`, as `tests/conftest.py` does. docs/triton-kernels.md says what is modelled.
"""

import functools
import os

CAPABILITY = int(os.environ.get("SIMULATED_GPU", "0"))  # 0 where none is simulated


@functools.cache
def install():
    """Connect Triton and PyTorch to the simulated GPU, if this process has one."""
    if not CAPABILITY:
        return
    import torch

    from tests.simulated_gpu import cpu_build, cuda_build

    (cuda_build if torch.version.cuda else cpu_build).install()
