"""The simulated device's memory is the host's."""

import torch


def on_host(tensor):
    """A CPU tensor at the same address. As in a CUDA graph, it does not keep the memory alive."""
    if not tensor.is_cuda:
        return tensor
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    memory = tensor.untyped_storage()
    place = memory.data_ptr(), torch.device("cpu"), memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*place)
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
