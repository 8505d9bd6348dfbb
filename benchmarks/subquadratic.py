"""Linear attention in linear time, and sparse attention at its density."""

import functools
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from attnfuse import serving
from attnfuse.passes.recognise.launches import Launcher
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Row, compiled, race

_CHUNK = 64
QUADRATIC, BY_HAND = "the quadratic kernel", "chunks under Inductor"


def _decay(level: Tensor) -> Tensor:
    position = torch.arange(level.shape[-1])
    gap = level[..., None] - level[..., None, :]
    return gap.masked_fill(position > position[:, None], -torch.inf).exp()


def _as_in_the_paper(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    return (q @ k.mT * _decay(g.cumsum(-1))) @ v


@torch.compiler.disable  # unrolled, it would take minutes to compile
def _states_before(own: Tensor, kept: Tensor) -> Tensor:
    states = torch.zeros_like(own)
    for n in range(own.shape[2] - 1):
        torch.addcmul(own[:, :, n], states[:, :, n], kept[:, :, n], out=states[:, :, n + 1])
    return states


def _in_chunks(q: Tensor, k: Tensor, v: Tensor, g: Tensor) -> Tensor:
    q, k, v, g = (x.unflatten(2, (-1, _CHUNK)) for x in (q, k, v, g))
    level = g.cumsum(-1)
    own = (k * (level[..., -1:] - level).exp()[..., None]).mT @ v
    before = _states_before(own, level[..., -1, None, None].exp())
    return ((q @ k.mT * _decay(level)) @ v + q * level.exp()[..., None] @ before).flatten(2, 3)


def lengths(machine: Machine) -> Iterator[Job]:
    """Causal linear attention with a decay for each token, for 8 heads of 64 in float32. attnfuse
    is given the formula with its score matrix. "The quadratic kernel" is attnfuse with the state
    switched off, and the chunks of 64 tokens are written by hand."""
    for tokens in (128, 512, 8192, 131072):
        yield functools.partial(_at_a_length, tokens)


def _at_a_length(tokens: int) -> Row:
    args = *torch.randn(3, 1, 8, tokens, 64), F.logsigmoid(torch.randn(1, 8, tokens) + 5)
    functions = {OURS: compiled(_as_in_the_paper, OURS), BY_HAND: compiled(_in_chunks)}
    if tokens <= 8192:
        functions[QUADRATIC] = compiled(lambda *args: _as_in_the_paper(*args), OURS)
    steps = {who: functools.partial(function, *args) for who, function in functions.items()}
    if QUADRATIC in steps:
        with mock.patch.object(Launcher, "by_a_state", return_value={}):
            steps[QUADRATIC]()
    return race(f"{tokens:,} tokens", steps)


def others(machine: Machine) -> Iterator[Job]:
    """In float32. The delta rule has 8 heads of 128 and 2,048 tokens, and its peer is transformers'
    PyTorch fallback. The list has 256 of 8,192 keys for each query, for 4 heads of 64, and its peer
    is attnfuse on `k[index]`. There are 2,048 documents of 128 tokens for 4 heads of 64, and their
    peer is attnfuse on a batch."""
    yield from (_delta_rule, _listed, _documents)


def _delta_rule() -> Row:
    from transformers.models.qwen3_next.modeling_qwen3_next import torch_chunk_gated_delta_rule

    args = *torch.randn(3, 1, 2048, 8, 128), -torch.rand(1, 2048, 8) / 8, torch.rand(1, 2048, 8)

    def run(rule: Any) -> Tensor:
        return rule(*args, use_qk_l2norm_in_kernel=True)[0]

    rules = {
        OURS: serving.chunk_gated_delta_rule,
        "peer": inspect.unwrap(torch_chunk_gated_delta_rule),
    }
    return race(
        "the gated delta rule", {who: functools.partial(run, f) for who, f in rules.items()}
    )


def _listed() -> Row:
    def masked(q: Tensor, k: Tensor, v: Tensor, index: Tensor) -> Tensor:
        is_listed = torch.zeros(8192, 8192, dtype=torch.bool).scatter(-1, index, True)
        return (q @ k.mT / 8).masked_fill(~is_listed, -torch.inf).softmax(-1) @ v

    def gathered(q: Tensor, k: Tensor, v: Tensor, index: Tensor) -> Tensor:
        return ((q[:, :, None] @ k[:, index].mT / 8).softmax(-1) @ v[:, index])[:, :, 0]

    args = *torch.randn(3, 4, 8192, 64), torch.rand(8192, 8192).topk(256).indices
    forms = {OURS: masked, "peer": gathered}
    steps = {who: functools.partial(compiled(f, OURS), *args) for who, f in forms.items()}
    return race("a list of keys, as a mask", steps)


def _documents() -> Row:
    def packed(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        return (q @ k.mT / 8).masked_fill(ids[:, None] != ids, -torch.inf).softmax(-1) @ v

    def batched(q: Tensor, k: Tensor, v: Tensor, ids: Tensor) -> Tensor:
        q, k, v = (x.unflatten(1, (-1, 128)) for x in (q, k, v))
        return ((q @ k.mT / 8).softmax(-1) @ v).flatten(1, 2)

    args = *torch.randn(3, 4, 2**18, 64), torch.arange(2**18) // 128
    forms = {OURS: packed, "peer": batched}
    steps = {who: functools.partial(compiled(f, OURS), *args) for who, f in forms.items()}
    return race("documents, by their ids", steps)
