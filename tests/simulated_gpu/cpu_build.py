"""With a CPU build of PyTorch, ATTNFUSE_KERNEL=triton runs compiled kernels on CPU tensors."""

import torch

from attnfuse.kernels import triton as lowering
from attnfuse.kernels.triton.target import nvidia_target
from attnfuse.runtime import first_call, lowerings
from tests.simulated_gpu import CAPABILITY, triton_driver


def install():
    processors = triton_driver.install().utils.get_device_properties(0)["multiprocessor_count"]
    lowering.target_for = lambda *_: nvidia_target(divmod(CAPABILITY, 10), processors)
    choose = lowerings.choose
    lowerings.choose = lambda device, name: name if name == "triton" else choose(device, name)
    first_call.applies_to = lambda device: lowerings.forced() == "triton"
    torch.cuda.get_device_name = lambda device: f"simulated sm_{CAPABILITY}"
    torch.cuda.is_current_stream_capturing = lambda: False
