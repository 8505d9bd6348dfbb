"""A CUDA build of PyTorch on the simulated GPU.

Dispatch, autocast, SDPA's choice of a kernel, Dynamo, Inductor and the bookkeeping of CUDA graphs
are PyTorch's own. Triton's kernels run in the simulator, and ATen's are replaced by the CPU's.
"""

import torch

from tests.simulated_gpu import aten, graphs, triton_driver


def install():
    # These two would reach NVIDIA's management library and cuBLAS.
    torch.cuda.device_count = torch._C._cuda_getDeviceCount
    torch._C._cuda_clearCublasWorkspaces = lambda: None
    aten.install()
    graphs.install()
    triton_driver.install().launcher_cls = graphs.CapturedLauncher
