"""Attention that no kernel can express, and attention under `torch.func`."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Row, compiled, race

_HEADS, _LENGTH, _SIZE = 8, 2048, 64


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return q @ k.mT * _SIZE**-0.5


def _causal(scores: Tensor) -> Tensor:
    position = torch.arange(_LENGTH)
    return scores.masked_fill(position > position[:, None], -torch.inf)


def _talking_heads(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    before, after = v[0, 0, :_HEADS, : 2 * _HEADS].chunk(2, -1)
    scores = _causal(torch.einsum("bhij,hg->bgij", _scores(q, k), before / 3))
    return torch.einsum("bhij,hg->bgij", scores.softmax(-1), after) @ v


def _stick_breaking(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = _scores(q, k)
    rest = F.logsigmoid(-scores).tril(-1).flip(-1).cumsum(-1).flip(-1)
    return (scores + rest).exp().tril(-1) @ v


def _top_k(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = _scores(q, k)
    return scores.masked_fill(scores < scores.topk(16).values[..., -1:], -torch.inf).softmax(-1) @ v


def _in_float64(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (_causal(_scores(q.double(), k.double())).softmax(-1) @ v.double()).float()


def _tangent(q: Tensor, k: Tensor, v: Tensor) -> Any:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _scores(q, k).softmax(-1) @ v

    return torch.cat(torch.func.jvp(attend, (q, k, v), (k, v, q)))


def rows(machine: Machine) -> Iterator[Job]:
    """8 heads of 64 at 2,048 tokens, in float32. Talking heads, stick-breaking and float64 are
    causal. All but `jvp`, which runs on kernels, run in blocks."""
    forms = {"talking heads": _talking_heads, "stick-breaking": _stick_breaking}
    for name, form in (forms | {"top 16 keys": _top_k, "float64": _in_float64}).items():
        yield functools.partial(_row, name, form, trains=False)
        yield functools.partial(_row, f"{name}, training", form, trains=True)
    yield functools.partial(_row, "`torch.func.jvp`", _tangent, trains=False)


def _row(name: str, form: Callable[..., Tensor], trains: bool) -> Row:
    args = [torch.randn(1, _HEADS, _LENGTH, _SIZE, requires_grad=trains) for _ in "qkv"]

    def run(function: Callable[..., Tensor]) -> Tensor:
        out = function(*args)
        return torch.autograd.grad(out, args, out.detach())[1] if trains else out

    functions = {OURS: compiled(form, OURS), "Inductor": compiled(form)}
    return race(name, {who: functools.partial(run, each) for who, each in functions.items()})
