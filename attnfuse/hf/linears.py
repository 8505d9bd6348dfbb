"""Sending float32 linear layers on a CPU to the best that PyTorch has. No weight is copied.

One row is bound by memory, and is spelled as a product and a sum for Inductor to generate. More
rows go to oneDNN on the CPUs where it is known to be faster than `F.linear`.
"""

import functools
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from attnfuse.compat import dispatch, dynamo, hf_transforms, inductor, onednn
from attnfuse.hf.interrupts import with_cleanup
from attnfuse.kernels.cpu import isa
from attnfuse.runtime import library

_SMALL = 2**16  # in a weight with fewer elements, the call costs more than the product
# By vendor and instruction set: (rows, multiplications), from which on oneDNN was measured to take
# under 0.85 of MKL's time. The two round differently, so a table chooses and never a timing.
_ONEDNN_WINS = {("AuthenticAMD", "avx512_bf16"): ((3, 2**21), (1, 2**23))}


def fastest(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.backends.mkldnn.enabled and not torch.are_deterministic_algorithms_enabled():
        rows = math.prod(x.shape[:-1])
        for least_rows, least_work in thresholds():
            if rows >= least_rows and rows * weight.numel() >= least_work:
                return onednn.onednn_linear(x.contiguous(), weight, bias)
    return F.linear(x, weight, bias)


@functools.cache
def thresholds() -> tuple[tuple[int, int], ...]:
    """This CPU's row of the table."""
    if not (torch.backends.mkldnn.is_available() and torch.backends.mkl.is_available()):
        return ()
    try:
        words = Path("/proc/cpuinfo").read_text().split()
        vendor = words[words.index("vendor_id") + 2]  # after the colon
    except (OSError, ValueError):
        return ()
    return _ONEDNN_WINS.get((vendor, isa.supported()[0]), ())


linear = library.define(
    "linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    fastest,
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
)


class _OutputForward:
    """The `forward` of an output layer, for as long as any call of its model runs."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.calls: set[int] = set()

    def __call__(self, input: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        tensors = [input, weight] if bias is None else [input, weight, bias]
        is_special = torch.compiler.is_compiling() or torch.is_grad_enabled()
        is_special = is_special or torch.is_autocast_enabled("cpu")
        if not is_special and dispatch.are_plain(tensors) and _suits(*tensors):
            return fastest(input, weight, bias)
        return F.linear(input, weight, bias)


_lock = threading.RLock()


def with_output_layer(layer: Any, model: Callable[[], Any]) -> Any:
    """Run `model` with this layer on `fastest`. Between calls it is a plain `nn.Linear`, since
    quantisers look for exactly that type, and a lasting `forward` would keep its weight alive."""
    if type(layer) is not nn.Linear or torch.is_grad_enabled() or not thresholds():
        return model()

    def run() -> Any:
        with _lock:
            forward = vars(layer).setdefault("forward", _OutputForward(layer))
            if isinstance(forward, _OutputForward):
                forward.calls.add(id(model))
        return model()

    def end() -> None:
        with _lock:
            if isinstance(forward := vars(layer).get("forward"), _OutputForward):
                forward.calls.discard(id(model))
                if not forward.calls:
                    del layer.forward

    return with_cleanup(run, end)


def rewrite(module: fx.GraphModule, for_inductor: bool) -> None:
    if _is_transformed(module):
        return
    for node in module.graph.find_nodes(op="call_function", target=F.linear):
        x, weight, bias = (*node.args, None, None)[:3]
        tensors = [dynamo.example(arg) for arg in node.args if arg is not None]
        result = dynamo.example(node)
        if node.kwargs or not all(map(dispatch.is_plain_fake, [*tensors, result])):
            continue
        if result.requires_grad or result.dtype != torch.float32 or not _suits(*tensors):
            continue
        is_one_row = all(isinstance(size, int) and size == 1 for size in result.shape[:-1])
        if for_inductor and is_one_row:
            spelled = functools.partial(_one_row, result.shape, tensors[1].shape[1])
            dynamo.replace_by(node, spelled, x, weight, bias)
        else:
            dynamo.replace_by(node, linear, x, weight, bias)
    module.recompile()


def _is_transformed(module: fx.GraphModule) -> bool:
    """oneDNN's product has no rule for forward mode or `torch.func`, which a block may use."""
    nodes = module.graph.nodes
    return hf_transforms.active() is not None or any(map(hf_transforms.is_entered_by, nodes))


def _suits(x: Tensor, weight: Tensor, *bias: Tensor) -> bool:
    return (
        all(t.is_cpu and t.dtype == torch.float32 for t in (x, weight, *bias))
        and all(t.layout == torch.strided and not t.is_nested for t in (x, weight))
        and weight.ndim == 2 <= x.ndim
        and all(isinstance(size, int) for size in weight.shape)
        and weight.numel() >= _SMALL
        and weight.is_contiguous()
        and x.shape[-1] == weight.shape[1]
        and all(t.shape == weight.shape[:1] and t.is_contiguous() for t in bias)
    )


def _one_row(shape: torch.Size, inputs: int, x: Any, weight: Any, bias: Any) -> Any:
    row = inductor.computed_once(x.reshape(inputs), [1])
    result = (weight * row).sum(-1).view(*shape)
    return result if bias is None else result + bias
