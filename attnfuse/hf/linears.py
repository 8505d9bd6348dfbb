"""Sending a model's linear layers on a CPU to `runtime/linear.py`."""

import operator
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from transformers.pytorch_utils import Conv1D

from attnfuse.compat import dispatch, dynamo, hf_transforms, modules, recording
from attnfuse.ir.program import FLOAT_DTYPES
from attnfuse.runtime import call_cache, linear

KINDS: dict[Any, int] = {
    nn.Linear: 0,
    Conv1D: 1,
}  # the dimension of the weight that has the outputs
_SMALL = 2**16  # in a weight with fewer elements, the call costs more than the product


class LinearForward:
    """The `forward` of a linear layer, for as long as any call in `calls` runs."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer
        self.calls: set[int] = set()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Tensor:
        layer = self.layer
        is_special = torch.is_grad_enabled() or torch.is_autocast_enabled("cpu")
        if len(args) == 1 and not (kwargs or is_special or torch.compiler.is_compiling()):
            result = _served(args[0], *modules.weight_and_bias(layer), KINDS[type(layer)])
            if result is not None:
                return result
        return type(layer).forward(layer, *args, **kwargs)


def _served(x: Tensor, weight: Tensor, bias: Tensor | None, outputs: int) -> Tensor | None:
    """It runs for each layer of each call, so its checks are remembered."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    if recording.is_observed() or not dispatch.are_plain(tensors):
        is_plain = recording.is_recording_plain(tensors) or dispatch.are_plain(tensors)
        if not (is_plain and _suits(*tensors, outputs=outputs)):
            return None
        return linear.linear(x, weight.t() if outputs else weight, bias)
    try:
        key = outputs, *[(t.shape, t.stride(), t.dtype, t.is_cpu, t.layout) for t in tensors]
    except RuntimeError:  # a nested or compressed tensor has no strides
        return None
    entry = call_cache.entry("layer", *key)
    if entry.prepared is None:
        suits = _suits(*tensors, outputs=outputs)
        entry.prepared = suits and linear.prepare(x, [weight.t() if outputs else weight], [bias])
    product = entry.prepared
    return product(x, (weight.t() if outputs else weight,), (bias,))[0] if product else None


def can_gain(hidden: Tensor) -> bool:
    """For a block's input. Otherwise every layer would only be handed back to PyTorch."""
    rows = hidden.numel() // max(hidden.shape[-1], 1) if hidden.ndim else 0
    return not torch.is_grad_enabled() and linear.differs_from_stock(hidden.dtype, rows)


def served_among(found: Sequence[Any]) -> list[nn.Module]:
    """No subclass is served, and no class whose code another library has replaced."""
    if type(F.linear) is not types.BuiltinFunctionType:
        return []
    kinds = [
        k for k in KINDS if getattr(k.forward, "__globals__", {}).get("__name__") == k.__module__
    ]
    return [module for module in found if type(module) in kinds]


class _Product(NamedTuple):
    call: fx.Node
    input: fx.Node
    weight: fx.Node
    bias: fx.Node | None
    is_transposed: bool = False  # the weight is [inputs, outputs]


def rewrite(module: fx.GraphModule) -> None:
    """Layers that share their input become one call, in the place of the first."""
    if _is_transformed(module):
        return
    groups: dict[Any, list[_Product]] = {}
    for layer in filter(None, map(_as_layer, module.graph.nodes)):
        may_move = not layer.is_transposed and _may_run_earlier(layer)
        groups.setdefault(layer.input if may_move else layer, []).append(layer)
    # The latest go first, since one layer's result may be a later one's input.
    for first, *others in reversed(groups.values()):
        if others:
            _replace_together([first, *others])
        else:
            call = _transposed if first.is_transposed else linear.linear
            dynamo.replace_by(first.call, call, first.input, first.weight, first.bias)
    module.recompile()


def _as_layer(node: fx.Node) -> _Product | None:
    args: Any = node.args
    if node.op != "call_function" or node.kwargs:
        return None
    if node.target is F.linear:
        layer = _Product(node, args[0], args[1], args[2] if len(args) > 2 else None)
    elif node.target is torch.addmm:  # as GPT-2's Conv1D spells it
        layer = _Product(node, args[1], args[2], args[0], is_transposed=True)
    else:
        return None
    result, x, weight, *bias = (dynamo.example(arg) for arg in layer[:4] if arg is not None)
    if not all(map(dispatch.is_plain_fake, [result, x, weight, *bias])):
        return None
    is_plain = not result.requires_grad and result.dtype == x.dtype  # autocast would change it
    return (
        layer if is_plain and _suits(x, weight, *bias, outputs=int(layer.is_transposed)) else None
    )


def _may_run_earlier(layer: _Product) -> bool:
    parameters = [node for node in (layer.weight, layer.bias) if node is not None]
    return all(node.op == "placeholder" for node in parameters) and all(
        map(dynamo.is_never_written, [layer.input, *parameters])
    )


def _replace_together(layers: list[_Product]) -> None:
    first = layers[0].call
    graph, weights, biases = first.graph, [x.weight for x in layers], [x.bias for x in layers]
    with graph.inserting_before(first):
        call = graph.call_function(linear.linears, (first.args[0], weights, biases))
        call.meta = first.meta | {"example_value": [dynamo.example(x.call) for x in layers]}
        results = [graph.call_function(operator.getitem, (call, n)) for n in range(len(layers))]
    for layer, result in zip(layers, results):
        result.meta = layer.call.meta
        layer.call.replace_all_uses_with(result)
        graph.erase_node(layer.call)


def _transposed(x: Any, weight: Any, bias: Any) -> Any:
    return linear.linear(x, weight.t(), bias)


def _is_transformed(module: fx.GraphModule) -> bool:
    """The products have no rule for forward mode or `torch.func`, which a block may use."""
    nodes = module.graph.nodes
    return hf_transforms.active() is not None or any(map(hf_transforms.is_entered_by, nodes))


def _suits(x: Tensor, weight: Tensor, *bias: Tensor, outputs: int = 0) -> bool:
    """`outputs` says which dimension of the weight they are."""
    return (
        x.dtype in FLOAT_DTYPES
        and all(t.is_cpu and t.dtype == x.dtype for t in (x, weight, *bias))
        and all(t.layout == torch.strided and not t.is_nested for t in (x, weight))
        and weight.ndim == 2 <= x.ndim
        and all(isinstance(size, int) for size in weight.shape)
        and weight.numel() >= _SMALL
        and x.shape[-1] == weight.shape[1 - outputs]
        and all(t.shape == (weight.shape[outputs],) for t in bias)
    )
