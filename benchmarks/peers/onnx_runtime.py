"""ONNX Runtime's attention ops, on tensors that are bound beforehand in the layout of each."""

from collections.abc import Callable
from typing import Any

import onnxruntime
import torch
from onnx import TensorProto, helper
from torch import Tensor

Call = Callable[[], Tensor]
_TYPES = {torch.float32: TensorProto.FLOAT, torch.int32: TensorProto.INT32}


def prefill(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Call:
    if is_causal:
        return _grouped(q, k, v, torch.empty_like(k), torch.empty_like(v))
    inputs = [_by_token(x) for x in (q, k, v)]
    return _bound("MultiHeadAttention", inputs, [], q.shape, num_heads=q.shape[1])


def decode(q: Tensor, k: Tensor, v: Tensor) -> Call:
    return _grouped(q, k[:, :, -1:], v[:, :, -1:], k.clone(), v.clone())


def _grouped(q: Tensor, k: Tensor, v: Tensor, *caches: Tensor) -> Call:
    """The new keys and values are written at the end of the caches, in place."""
    total = torch.tensor([caches[0].shape[2]], dtype=torch.int32)
    inputs = [*map(_by_token, (q, k, v)), *caches, (total - 1).repeat(len(q)), total]
    heads = {"num_heads": q.shape[1], "kv_num_heads": k.shape[1]}
    return _bound("GroupQueryAttention", inputs, list(caches), q.shape, **heads)


def _by_token(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2).contiguous()


def _bound(op: str, inputs: list[Tensor], written: list[Tensor], shape: Any, **heads: int) -> Call:
    out = torch.empty_like(inputs[0])
    sides = [
        {f"{side}{n}": x for n, x in enumerate(tensors)}
        for side, tensors in (("in", inputs), ("out", [out, *written]))
    ]
    node = helper.make_node(op, *map(list, sides), domain="com.microsoft", **heads)
    declared = [
        [helper.make_tensor_value_info(name, _TYPES[x.dtype], x.shape) for name, x in side.items()]
        for side in sides
    ]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], op, *declared)
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    binding = session.io_binding()
    for bind, side in zip((binding.bind_input, binding.bind_output), sides):
        for name, x in side.items():
            bind(name, "cpu", 0, _TYPES[x.dtype], tuple(x.shape), x.data_ptr())
    result = out.unflatten(2, (shape[1], -1)).transpose(1, 2)

    def run(alive: Any = sides) -> Tensor:
        session.run_with_iobinding(binding)
        return result

    return run
