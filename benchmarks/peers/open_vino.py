"""OpenVINO's attention op in float32, and its fused form on a stateful cache."""

from collections.abc import Callable
from typing import Any

import numpy as np
import openvino
import torch
from openvino import opset13 as op
from openvino.op.util import Variable, VariableInfo
from torch import Tensor

Call = Callable[[], Tensor]


def prefill(q: Tensor, k: Tensor, v: Tensor, is_causal: bool) -> Call:
    inputs = [op.parameter(list(x.shape), np.float32) for x in (q, k, v)]
    out = op.scaled_dot_product_attention(*inputs, causal=is_causal)
    return _bound(_request(openvino.Model([out], inputs)), [q, k, v])


def decode(q: Tensor, k: Tensor, v: Tensor) -> Call:
    """The graph of its exported language models. Each call adds a key to the cache."""
    given = [q, k[:, :, -1:].contiguous(), v[:, :, -1:].contiguous()]
    inputs = [op.parameter([-1, x.shape[1], -1, x.shape[3]], np.float32) for x in given]
    beams, heads = op.parameter([-1], np.int32), q.shape[1]
    repeated, writes = zip(*(_cache(name, x, beams, heads) for name, x in zip("kv", inputs[1:])))
    out = op.result(op.scaled_dot_product_attention(inputs[0], *repeated, causal=False))
    request = _request(openvino.Model([out], list(writes), [*inputs, beams]))
    for state in request.query_state():
        state.state = openvino.Tensor({"k": k, "v": v}[state.name][:, :, :-1].contiguous().numpy())
    return _bound(request, [*given, torch.arange(len(q), dtype=torch.int32)])


def _cache(name: str, new: Any, beams: Any, heads: int) -> tuple[Any, Any]:
    """The cache with the new token and a head for each of the queries', and its write."""
    info, shape = VariableInfo(), new.get_partial_shape()
    info.variable_id, info.data_type, info.data_shape = name, openvino.Type.f32, shape
    variable, own, size = Variable(info), shape[1].get_length(), shape[3].get_length()
    whole = op.concat([op.gather(op.read_value(variable), beams, 0), new], 2)
    ones = np.ones((1, 1, heads // own, 1, 1), np.float32)
    spread = op.multiply(op.unsqueeze(whole, 2), ones)
    return op.reshape(spread, [0, heads, -1, size], True), op.assign(whole, variable)


def _request(model: Any) -> Any:
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "KV_CACHE_PRECISION": "f32",
        "ENABLE_CPU_PINNING": False,  # the calling thread is every contender's
    }
    return openvino.Core().compile_model(model, "CPU", settings).create_infer_request()


def _bound(request: Any, tensors: list[Tensor]) -> Call:
    for n, x in enumerate(tensors):
        request.set_input_tensor(n, openvino.Tensor(x.numpy(), shared_memory=True))

    def run(alive: Any = tensors) -> Tensor:
        return torch.from_numpy(request.infer(share_outputs=True)[0])

    return run
