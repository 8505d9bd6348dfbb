"""A few rows through all the linear layers of a model, as in a step of decoding."""

import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse.runtime import linear
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Row, race

# Layers, and the widths of the stream, the keys and the perceptron.
_MODELS = {"135M": (30, 576, 192, 1536), "1B": (8, 2048, 512, 8192)}


def layers(machine: Machine) -> Iterator[Job]:
    """The linear layers of SmolLM2-135M, and of 8 blocks of Llama 3.2 1B, each called from Python.
    Those that share their input are one call. Transposed weights lie as GPT-2's do."""
    if machine.device == "cpu":
        for rows in (1, 8):
            for model in _MODELS:
                yield functools.partial(_row, model, rows, torch.bfloat16)
        yield functools.partial(_row, "135M", 1, torch.float32)
        yield functools.partial(_row, "135M", 1, torch.bfloat16, transposed=True)


def _row(model: str, rows: int, dtype: torch.dtype, transposed: bool = False) -> Row:
    count, width, narrow, wide = _MODELS[model]
    block = [
        (width, [width, narrow, narrow]),
        (width, [width]),
        (width, [wide] * 2),
        (wide, [width]),
    ]

    def weight(outputs: int, inputs: int) -> Tensor:
        made = torch.randn(1, inputs).to(dtype).repeat(outputs, 1)
        return made.T.contiguous().T if transposed else made

    calls = [
        (
            torch.randn(rows, inputs).to(dtype),
            [weight(n, inputs) for n in sizes],
            [None] * len(sizes),
        )
        for inputs, sizes in block * count
    ]
    weights = [each for _, group, _ in calls for each in group]
    contenders = {
        OURS: lambda: [linear.apply_all(*call) for call in calls][-1][0],
        "`F.linear`": lambda: [F.linear(x, each) for x, group, _ in calls for each in group][-1],
    }
    name = f"{rows} x {model}, {str(dtype).removeprefix('torch.')}{', transposed' * transposed}"
    return race(name, contenders, flops=2 * rows * sum(map(Tensor.numel, weights)), reads=weights)
