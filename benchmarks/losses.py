"""A linear layer and its loss, whose logits are the largest tensor in training."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.costs import Table
from benchmarks.machine import Machine
from benchmarks.race import OURS, compiled, race

_TOKENS, _CLASSES = 2048, 32768


def _loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight), labels)


def _in_chunks(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return F.linear_cross_entropy(x, weight, labels, options=torch.nn.LinearCrossEntropyOptions())


def peak_bytes(run: Callable[[], Any]) -> int:
    """Of the tensors that a call allocates."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    results: Any = profile.profiler
    events = sorted(results.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(e.nbytes() for e in events if e.name() == "[memory]"))


def training(machine: Machine) -> Table:
    """`F.cross_entropy(F.linear(x, weight), labels)` and its gradients, for 2,048 tokens and 32,768
    classes in float32. "Chunks" is `F.linear_cross_entropy` with its default chunks. Memory is the
    peak beyond the inputs and their gradients; the logits would take 256 MiB."""
    table = [["width", "runs on", "ms", "Inductor", "chunks", "speed-up", "MiB", "Inductor's"]]
    for width, route in ((256, "a kernel"), (2048, "blocks")):
        leaves = [torch.randn(_TOKENS, width), torch.randn(_CLASSES, width) * width**-0.5]
        args = [*(x.requires_grad_() for x in leaves), torch.randint(_CLASSES, (_TOKENS,))]

        def step(function: Callable[..., Tensor], args: list[Tensor] = args) -> Tensor:
            return torch.autograd.grad(function(*args), args[:2])[0]

        functions = {OURS: compiled(_loss, OURS), "Inductor": compiled(_loss), "chunks": _in_chunks}
        steps: Any = {who: functools.partial(step, each) for who, each in functions.items()}
        steps[OURS](), steps["Inductor"]()
        held = sum(x.nbytes for x in leaves)
        peaks = [f"{(peak_bytes(steps[who]) - held) / 2**20:.0f}" for who in (OURS, "Inductor")]
        row = race(f"width {width}", steps)
        times = [f"{row.seconds[who] * 1e3:.0f}" if who in row.seconds else "" for who in steps]
        table.append([str(width), route, *times, f"**{row.speedup:.2f}**", *peaks])
    return table
