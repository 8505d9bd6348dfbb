"""Sending float32 linear layers on a CPU to the best that PyTorch has. No weight is copied.

One row is bound by memory, and is spelled as a product and a sum for Inductor to generate. More
rows go to oneDNN where that is clearly faster than `F.linear`, which on some CPUs it is by half.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from attnfuse.compat import dispatch, dynamo, inductor, onednn
from attnfuse.runtime import library

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]

_SMALL = 2**16  # in a weight with fewer elements, the call costs more than the product
_MOST_TIMED_ROWS, _MOST_TIMED_PRODUCTS = 128, 2**28  # more would rank them the same
_CLEARLY_FASTER = 0.85  # so that noise seldom decides

_winners: dict[tuple[Any, ...], Linear] = {}


def fastest(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if torch.are_deterministic_algorithms_enabled() or not torch.backends.mkldnn.enabled:
        return F.linear(x, weight, bias)
    rows = min(x.numel() // weight.shape[1], _MOST_TIMED_ROWS)
    if rows == 0:
        return F.linear(x, weight, bias)
    rounded = 1 << (rows - 1).bit_length()
    key = (rounded, weight.shape, torch.get_num_threads())
    best = _winners.get(key) or _winners.setdefault(key, _race(rounded, weight))
    return best(x.contiguous(), weight, bias)


linear = library.define(
    "linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor",
    fastest,
    lambda x, weight, bias: x.new_empty((*x.shape[:-1], weight.shape[0])),
)


def call(layer: nn.Linear, x: Tensor) -> Tensor:
    """A layer that lies outside the compiled blocks."""
    weight, bias = layer.weight, layer.bias
    tensors = [x, weight] if bias is None else [x, weight, bias]
    is_special = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
    if not is_special and dispatch.are_plain(tensors) and _suits(*tensors):
        return fastest(x, weight, bias)
    return F.linear(x, weight, bias)


def rewrite(module: fx.GraphModule, for_inductor: bool) -> None:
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


def _race(rows: int, weight: Tensor) -> Linear:
    if not torch.backends.mkldnn.is_available():
        return F.linear
    x = weight.new_ones(rows, weight.shape[1])
    weight = weight[: max(_MOST_TIMED_PRODUCTS // x.numel(), 64)]

    def seconds(contender: Linear) -> float:
        start = time.perf_counter()
        contender(x, weight, None)
        return time.perf_counter() - start

    turns = [(seconds(F.linear), seconds(onednn.onednn_linear)) for _ in range(5)]
    stock, other = map(min, zip(*turns))
    return onednn.onednn_linear if other < _CLEARLY_FASTER * stock else F.linear
