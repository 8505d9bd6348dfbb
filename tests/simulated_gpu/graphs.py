"""CUDA graphs. A capture runs nothing. A replay repeats its calls on the same addresses."""

import ctypes
import dataclasses
import traceback
from collections import Counter, defaultdict
from functools import partial

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from tests.simulated_gpu.memory import on_host
from tests.simulated_gpu.triton_driver import BoundedLauncher, tensors_in

replays = Counter()  # by the graph's number
_calls = defaultdict(list)
_runtime = ctypes.CDLL(None)


def install():
    _runtime.simulator_on_replay(_replay)


def is_capturing():
    return bool(_runtime.simulator_captured_graph())


def record(call):
    _calls[_runtime.simulator_captured_graph()].append(call)


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_long)
def _replay(graph):
    replays[graph] += 1
    try:
        with torch.inference_mode():
            for call in _calls[graph]:
                call()
    except Exception:  # it cannot pass through C, where it becomes a failed launch
        traceback.print_exc()
        return False
    return True


class CapturedLauncher(BoundedLauncher):
    def __call__(self, *arguments):
        if not all(tensor.is_cuda for tensor in tensors_in(arguments)):
            raise ValueError(f"the Triton kernel {self.name} was given a CPU tensor")
        if is_capturing():
            record(partial(super().__call__, *_addresses(arguments)))
        else:
            super().__call__(*arguments)


def _addresses(value):
    if isinstance(value, TensorDescriptor):
        return dataclasses.replace(value, base=on_host(value.base))
    if isinstance(value, torch.Tensor):
        return on_host(value)
    return tuple(map(_addresses, value)) if type(value) is tuple else value
