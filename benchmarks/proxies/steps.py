"""The grids, binaries and host time of serving, with 32 heads on 8 of 128 and pages of 16."""

import math
import random
import re
import statistics
import time
from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from attnfuse import serving
from attnfuse.compat.triton_jit import specialisation
from benchmarks.proxies.driver import recorded

_LAUNCH_NOTHING = re.compile(r"aten::(.*empty.*|view|reshape|(un)?flatten|select|slice)")


def _half(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16)


@cache
def _pools() -> list[Tensor]:
    return [_half(4096, 16, 8, 128) for _ in "kv"]


def _step(queries: list[int], longest: int) -> Callable[[], Any]:
    return partial(
        serving.flash_attn_varlen_func,
        _half(sum(queries), 32, 128),
        *_pools(),
        torch.tensor([0, *queries]).cumsum(0).int(),
        max_seqlen_q=max(queries),
        max_seqlen_k=longest,
        seqused_k=torch.ones(len(queries), dtype=torch.int32),
        block_table=torch.zeros(len(queries), 512, dtype=torch.int32),
        causal=True,
    )


def programs_per_useful_one() -> float:
    """255 decodes beside a chunk of 2,048 tokens, against tiles of 128 rows that all have work."""
    with recorded() as launches:
        _step([1] * 255 + [2048], 4096)()
    return max(math.prod(launch.grid) for launch in launches) / (8 * (255 + 2048 * 4 // 128))


def binaries() -> int:
    """In 600 steps. Requests arrive at random, and prompts go in chunks of 512."""
    chance, seen = random.Random(0), set()
    requests: list[dict[str, int]] = []
    for _ in range(600):
        if chance.random() < 0.15:
            prompt = chance.randint(5, 1500)
            requests.append({"done": 0, "prompt": prompt, "end": prompt + chance.randint(20, 300)})
        queries = [max(1, min(512, r["prompt"] - r["done"])) for r in requests]
        for request, count in zip(requests, queries):
            request["done"] += count
        with recorded() as launches:
            if requests:
                _step(queries, max(r["done"] for r in requests))()
        seen |= {specialisation(x.kernel, x.arguments, x.options) for x in launches}
        requests = [r for r in requests if r["done"] < r["end"]]
    return len(seen)


def _microseconds(calls: Iterable[Callable[[], Any]]) -> float:
    times = []
    for call in calls:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times) * 1e6


def append_and_decode() -> tuple[float, int]:
    """The host's microseconds in `flash_attn_with_kvcache` for 8 sequences, and its launches."""
    new = [_half(8, 1, 8, 128) for _ in "kv"]
    where = {
        "cache_seqlens": torch.full((8,), 1000, dtype=torch.int32),
        "block_table": torch.zeros(8, 512, dtype=torch.int32),
    }
    call = partial(serving.flash_attn_with_kvcache, _half(8, 1, 32, 128), *_pools(), *new, **where)
    microseconds = _microseconds([call] * 500)
    cpu = [torch.profiler.ProfilerActivity.CPU]
    with recorded() as launches, torch.profiler.profile(activities=cpu) as profile:
        call()
    own = [event for event in profile.events() if event.name.startswith("aten::")]
    outermost = [event.name for event in own if event.cpu_parent not in own]
    return microseconds, len(launches) + sum(
        not _LAUNCH_NOTHING.fullmatch(name) for name in outermost
    )


def new_and_old_lengths() -> tuple[float, float]:
    """The host's microseconds in `flash_attn_varlen_func`, at new sizes and then at the same."""
    steps = [_step([1] * (1 + n % 4), 1024) for n in range(4)]
    steps += [_step([1] * others + [chunk], 1024) for others in range(8) for chunk in range(2, 9)]
    return _microseconds(steps), _microseconds(steps)
