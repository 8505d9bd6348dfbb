"""`generate` on SmolLM2 in float32 with default settings: the wait, and the tokens a second."""

import copy
import functools
import json
import statistics
import sys
import tempfile
import time
from typing import Any

import torch
from torch import Tensor

import attnfuse
from benchmarks import costs, models
from benchmarks.costs import Table
from benchmarks.machine import Machine
from benchmarks.race import OURS
from examples.demo import Stopwatch

_REPLY, _TURNS = 24, 3


def start(machine: Machine) -> Table:
    """Seconds to a first reply of 24 tokens to a prompt of 100, in a new process, with stock's
    tokens. A cold start has empty caches, and a warm one finds those of the cold one. The yardstick
    is stock Inductor's cold compile of one forward pass."""

    def wait(how: str, layers: int, caches: str) -> float:
        return costs.apart(__name__, [how, str(layers), machine.device], caches)

    def cold(how: str, layers: int = 30) -> float:
        with tempfile.TemporaryDirectory() as caches:
            return wait(how, layers, caches)

    with tempfile.TemporaryDirectory() as caches:
        first, second = wait("enable", 30, caches), wait("enable", 30, caches)
    yardstick, by_name, shallow = cold("inductor"), cold("by name"), cold("enable", 4)
    return [
        ["start", "seconds", "ratio"],
        ["Inductor, one forward pass", f"{yardstick:.1f}", ""],
        ["`enable`, cold", f"{first:.1f}", f"**{first / yardstick:.2f}** of Inductor's"],
        ["by name, cold", f"{by_name:.1f}", f"**{by_name / yardstick:.2f}** of Inductor's"],
        ["`enable`, warm", f"{second:.1f}", f"**{second / first:.2f}** of cold"],
        ["`enable`, cold, 4 layers", f"{shallow:.1f}", f"30 layers take **{first / shallow:.2f}**"],
    ]


@torch.no_grad()
def speed(machine: Machine) -> Table:
    """Tokens a second in `generate`, from the median step, with stock's greedy tokens. The limit is
    what reading the weights and the cache once a step allows. By name only attention differs from
    stock, so the time that it saves, over the time that `enable` saves, is attention's share."""
    stock = models.load(models.SMOLLM, "sdpa")
    contenders = {
        OURS: attnfuse.hf.enable(copy.deepcopy(stock), options={"strict": True}),
        "by name": models.load(models.SMOLLM, "attnfuse"),
        "SDPA": stock,
    }
    table = [["context", "`enable`", "by name", "SDPA", "speed-up", "of the limit", "attention's"]]
    for length in (100, 4096):
        ids = _prompt(length)
        cache = stock(ids[:, :-1].clone(), logits_to_keep=1).cache if length > 100 else None
        steps: dict[str, list[float]] = {who: [] for who in contenders}
        for _ in range(_TURNS):
            replies = []
            for who, model in contenders.items():
                watch = Stopwatch()
                replies.append(_reply(model, ids, streamer=watch, cache=copy.deepcopy(cache)))
                steps[who] += watch.steps
            _require_same(*replies)
        ours, named, peer = map(statistics.median, steps.values())
        config = stock.config
        cached = (
            2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * length
        )
        limit = 4 * (stock.num_parameters() + cached) / machine.bandwidth
        rates = [f"{1 / seconds:.1f}" for seconds in (ours, named, peer)]
        shares = [f"{limit / ours:.0%}", f"{(peer - named) / (peer - ours):.0%}"]
        table.append([f"{length:,}", *rates, f"**{peer / ours:.2f}**", *shares])
    return table


def _prompt(length: int) -> Tensor:
    random = torch.Generator().manual_seed(0)
    ids = torch.randint(1000, 20000, (1, length), generator=random, device="cpu")
    return ids.to(torch.get_default_device())


def _reply(model: Any, ids: Tensor, **options: Any) -> Tensor:
    given = {name: value for name, value in options.items() if value is not None}
    return model.generate(ids, max_new_tokens=_REPLY, min_new_tokens=_REPLY, **given)


def _require_same(*replies: Tensor) -> None:
    if not all(torch.equal(reply, replies[0]) for reply in replies):
        raise AssertionError(f"the tokens of {OURS} are not stock's")


@torch.no_grad()
def _first_reply(how: str, layers: int) -> float:
    load = functools.partial(models.load, models.SMOLLM, num_hidden_layers=layers)
    model, ids = load("attnfuse" if how == "by name" else "sdpa"), _prompt(100)
    began = time.perf_counter()
    if how == "inductor":
        torch.compile(model)(ids, use_cache=False)
        return time.perf_counter() - began
    reply = _reply(attnfuse.hf.enable(model) if how == "enable" else model, ids)
    seconds = time.perf_counter() - began
    _require_same(reply, _reply(load("sdpa"), ids))
    return seconds


if __name__ == "__main__":
    if sys.argv[3] != "cpu":
        torch.set_default_device(sys.argv[3])
    print(json.dumps(_first_reply(sys.argv[1], int(sys.argv[2]))))
