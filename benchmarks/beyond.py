"""What other weights, statistics and integer caches cost beside a bare softmax."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks import decode
from benchmarks.costs import Table
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Contenders, Row, compiled, race

_LENGTH, _SIZE = 2048, 64


def _scores(q: Tensor, k: Tensor) -> Tensor:
    position = torch.arange(_LENGTH)
    return (q @ k.mT * _SIZE**-0.5).masked_fill(position > position[:, None], -torch.inf)


def _softmax(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return _scores(q, k).softmax(-1) @ v


def _beside(statistic: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., Any]:
    def function(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        scores = _scores(q, k)
        weights = scores.softmax(-1)
        return weights @ v, statistic(scores, weights)

    return function


_FORMS: dict[str, Callable[..., Any]] = {
    "sigmoid": lambda q, k, v: (_scores(q, k) - 8).sigmoid() @ v,
    "squared ReLU": lambda q, k, v: (F.relu(_scores(q, k)).square() / _LENGTH) @ v,
    "with the largest logit": _beside(lambda s, p: s.amax((-2, -1))),
    "with a z-loss": _beside(lambda s, p: s.logsumexp(-1).square().mean()),
    "with the entropy": _beside(lambda s, p: -(p * p.clamp_min(1e-9).log()).sum(-1)),
    "with each key's weight": _beside(lambda s, p: p.sum(-2)),
}


@torch.no_grad()
def prefill(machine: Machine) -> Table:
    """Causal attention of 16 heads of 64 at 2,048 tokens, in float32. Each form takes turns with
    attnfuse's bare softmax and with the same code under Inductor. The Flex code has a causal
    `BlockMask` and ALiBi."""
    args = [torch.randn(1, 16, _LENGTH, _SIZE) for _ in "qkv"]
    blocks = create_block_mask(
        lambda b, h, i, j: j <= i, None, None, _LENGTH, _LENGTH, machine.device
    )
    slopes = torch.rand(16) / 8

    def flex(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return flex_attention(q, k, v, lambda s, b, h, i, j: s + slopes[h] * (j - i), blocks)

    table = [["form", "ms", "of the softmax's time", "speed-up over Inductor"]]
    for name, form in (_FORMS | {"`flex_attention`": flex}).items():
        functions = {OURS: compiled(form, OURS), "Inductor": compiled(form)}
        torch.testing.assert_close(*(f(*args) for f in functions.values()), rtol=2e-3, atol=2e-3)
        ours, stock, bare = _seconds(name, functions | {"softmax": compiled(_softmax, OURS)}, args)
        table.append([name, f"{ours * 1e3:.1f}", f"{ours / bare:.2f}", f"**{stock / ours:.1f}**"])
    return table


def _nibbles(x: Tensor) -> Tensor:
    return torch.stack([x & 15, x >> 4], -1).flatten(-2).float() - 8


def quantised(machine: Machine) -> Iterator[Job]:
    """One step of 8 sequences x 8 KV heads x 8,192 keys, with 4 query heads of 128 to each KV head.
    The integer caches have a scale for each token, and are read in plain PyTorch. Brackets give
    the time over that on a bfloat16 cache."""
    yield functools.partial(_quantised, "int8", Tensor.float, torch.int8, decode.HEAD_SIZE)
    yield functools.partial(_quantised, "4 bits", _nibbles, torch.uint8, decode.HEAD_SIZE // 2)


def _quantised(name: str, read: Callable[[Tensor], Tensor], dtype: torch.dtype, width: int) -> Row:
    shape, size = (8, 8, 8192), decode.HEAD_SIZE
    q, scales = torch.randn(8, 8 * decode.GROUP, 1, size), torch.rand(*shape, 1) / 64
    halves = [q.bfloat16(), *(torch.randn(*shape, size, dtype=torch.bfloat16) for _ in "kv")]
    k, v = (torch.randint(256, (*shape, width), dtype=torch.uint8).view(dtype) for _ in "kv")

    def step(attend: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend(q, read(k) * scales, read(v) * scales).view(q.shape)

    wide = f"{OURS}, bf16 cache"
    contenders: Contenders = {
        OURS: functools.partial(compiled(step, OURS), decode.attend, q, k, v),
        wide: functools.partial(compiled(decode.attend, OURS), *halves),
        "Inductor": functools.partial(compiled(step), decode.folded, q, k, v),
    }
    work: Any = {"flops": 4 * q.numel() * shape[2], "reads": (k, v, scales)}
    return race(name, contenders, unlike=[wide], **work)


def _seconds(name: str, functions: dict[str, Any], args: list[Tensor]) -> list[float]:
    contenders = {who: functools.partial(function, *args) for who, function in functions.items()}
    return list(race(name, dict(contenders), unlike=functions).seconds.values())
