"""Each operator of a tape gives PyTorch's result, on new contents of the same buffers."""

import pytest
import torch
import torch.nn.functional as F

from attnfuse.compat import recording
from attnfuse.hf.replay.memory import Places, Port, Source
from attnfuse.hf.replay.operators import Translator
from attnfuse.hf.replay.watch import Watch
from attnfuse.kernels.cpu import tape

NATIVE = {
    "arithmetic": lambda x, w: (x + w[0]) * (x - 2) / (w[1].float() * w[1] + 1.5) - (-x),
    "in place": lambda x, w: x.clone().mul_(w[0]).add_(x).relu_(),
    "powers": lambda x, w: x**3 + torch.rsqrt(x**2 + 1),
    "activations": lambda x, w: torch.stack([x.tanh(), x.sigmoid(), F.silu(x), F.relu(x)], -1),
    "gelu": lambda x, w: F.gelu(x, approximate="tanh"),
    "sums": lambda x, w: torch.cat([x.mean(-1, keepdim=True), x.mT.sum(-1)[..., :3, None]], 2),
    "layer norm": lambda x, w: (
        F.layer_norm(x, x.shape[-1:], w[0], w[1]) + F.layer_norm(x, x.shape[-1:])
    ),
    "strides": lambda x, w: (x[..., 1::2].permute(2, 0, 1) * x[:, :, 0]).contiguous(),
    "a copy": lambda x, w: (x * 1)[:, 1:].copy_(x[:, :1]),
    "a constant": lambda x, w: x * torch.tensor([1.0, 2.0, 3.0]).add_(1)[:, None],
    "products": lambda x, w: F.linear(x, w, w[0, :5].contiguous()) + F.linear(x, w) @ w[:, :5],
    "a write between products": lambda x, w: F.linear(y := x * 1, w) + F.linear(y.mul_(2), w),
}
OTHERS = {
    "no rule": lambda x, w: x.softmax(1).cumsum(-1),
    "several results": lambda x, w: x.topk(2).values + w[0][x.argmax(-1, keepdim=True)],
    "options": lambda x, w: torch.add(x, x, alpha=3) + torch.div(x, 0.5, rounding_mode="floor"),
    "other types": lambda x, w: x.double().sum(-1) + (x > 0).sum(-1),
    "another dimension": lambda x, w: x.mean(1),
    "rows in place": lambda x, w: (x[0, :, :5] * 1).addmm_(x[0], w.T),
}


def replayed(function, recorded, given, weight):
    watch = Watch()
    watch.add_root(weight)
    translator, port = Translator(Places({}, watch)), Port(recorded)
    translator.places.add_input(recorded, port)

    def handle(op, args, kwargs):
        result = op(*args, **kwargs)
        translator.add(op, args, kwargs, result)
        return result

    with recording.OperatorWatcher(handle):
        result = function(recorded, weight)
    instructions = translator.instructions()
    for _ in range(2):  # the first run must leave nothing behind
        Source(given).copy_to(port)
        for instruction in instructions:
            (instruction if callable(instruction) else tape.joined([instruction]))()
    return translator.places.of(result), not any(map(callable, instructions))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("name", NATIVE | OTHERS)
@torch.no_grad()
def test_it_is_as_exact_as_pytorch(name, dtype):
    function = (NATIVE | OTHERS)[name]
    for width in (7, 300, 9000):
        recorded, given = (3 * torch.randn(2, 3, width).to(dtype) for _ in range(2))
        weight = torch.randn(5, width).to(dtype)
        found, is_native = replayed(function, recorded, given, weight)
        eager, exact = function(given, weight), function(given.double(), weight.double())
        assert found.dtype == eager.dtype and is_native == (name in NATIVE)
        least = torch.finfo(dtype).eps * exact.norm()
        assert (found - exact).norm() <= max(2 * (eager - exact).norm(), least)


@pytest.mark.parametrize("name", ["activations", "gelu", "powers", "arithmetic"])
@torch.no_grad()
def test_infinities_and_nan(name):
    given = torch.tensor([[[0.0, -0.0, 200, -200, 1e-30, torch.inf, -torch.inf, torch.nan]]])
    weight = torch.ones(5, 8)
    found, _ = replayed(NATIVE[name], torch.ones_like(given), given, weight)
    torch.testing.assert_close(found, NATIVE[name](given, weight), equal_nan=True)
