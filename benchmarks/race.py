"""Timing contenders in turns, once they have been seen to agree."""

import statistics
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from benchmarks import limits

OURS = "attnfuse"
BY_NAME = f"{OURS}, by name"
_TOLERANCE = {torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_SHORTEST_TURN = 0.02  # seconds

Contenders = dict[str, Callable[[], Any]]


@dataclass
class Row:
    name: str
    seconds: dict[str, float] = field(default_factory=dict)  # the median, for each contender
    flops: float = 0.0  # of unmasked work only
    bytes_read: float = 0.0
    least: float = 0.0  # the seconds that a CPU's limits allow, measured in turns with the rest

    @property
    def speedup(self) -> float:
        """Over the best peer."""
        peers = (time for name, time in self.seconds.items() if not name.startswith(OURS))
        return min(peers) / self.seconds[OURS]

    @property
    def speedup_over_compiled(self) -> float | None:
        """In a call so brief that entering compiled code counts, if the best peer does not."""
        times = [t for name, t in self.seconds.items() if name.startswith(("Inductor", "Flex"))]
        speedup = min(times, default=0) / self.seconds[OURS]
        return speedup if self.seconds[OURS] < 1e-3 and speedup > self.speedup else None

    @property
    def attentions_share(self) -> float | None:
        """Of the time saved against SDPA, what changing the attention alone saves."""
        if BY_NAME not in self.seconds:
            return None
        stock = self.seconds["SDPA"]
        return (stock - self.seconds[BY_NAME]) / (stock - self.seconds[OURS])


def compiled(function: Callable[..., Any], backend: str = "inductor") -> Callable[..., Any]:
    options = {"strict": True} if backend == OURS else None
    return torch.compile(function, backend=backend, dynamic=False, options=options)


def race(
    name: str,
    contenders: Contenders,
    budget: float = 3.0,
    unlike: Collection[str] = (),
    rest: float = 0.0,
    flops: float = 0.0,
    reads: Sequence[torch.Tensor] = (),
) -> Row:
    """A peer that cannot run is left out, and said so. Disagreement is an error, except of the
    contenders in `unlike`, which do other work. Each turn follows a `rest`, in seconds. The work
    is at least `flops` operations, and reading the tensors `reads`."""
    results, calls = {}, {}
    for who, run in contenders.items():
        try:
            result = run()
            results[who] = result.clone() if isinstance(result, torch.Tensor) else result
        except Exception as error:
            if who == OURS:
                raise
            print(f"  {who} cannot run {name}: {str(error)[:120]!r}", file=sys.stderr)
            continue
        calls[who] = max(1, round(_SHORTEST_TURN / _timed(run, 1)))
    for who, result in results.items():
        if who not in unlike:
            _require_agreement(results[OURS], result, f"{name}: {who}")
    del results, result
    bounds: Contenders = {}
    if torch.get_default_device().type == "cpu":
        bounds |= {"arithmetic": limits.computing(flops)} if flops else {}
        bounds |= {"memory": limits.reading(reads)} if reads else {}
    calls |= {who: max(1, round(_SHORTEST_TURN / _timed(run, 1))) for who, run in bounds.items()}
    contenders = contenders | bounds
    turns: dict[str, list[float]] = {who: [] for who in calls}
    deadline = time.perf_counter() + budget
    while len(next(iter(turns.values()))) < 3 or time.perf_counter() < deadline:
        for who, count in calls.items():
            time.sleep(rest)
            turns[who].append(_timed(contenders[who], count))
    seconds = {who: statistics.median(times) for who, times in turns.items()}
    least = max([seconds.pop(who) for who in bounds], default=0.0)
    row = Row(name, seconds, flops, sum(tensor.nbytes for tensor in reads), least)
    print(f"{name}: " + ", ".join(f"{n} {t * 1e3:.4g} ms" for n, t in row.seconds.items()))
    sys.stdout.flush()
    torch.compiler.reset()
    return row


def _timed(run: Callable[[], Any], count: int) -> float:
    _wait()
    start = time.perf_counter()
    for _ in range(count):
        run()
    _wait()
    return (time.perf_counter() - start) / count


def _wait() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _require_agreement(ours: Any, theirs: Any, who: str) -> None:
    if not isinstance(ours, torch.Tensor):
        agrees = ours == theirs
    else:
        error = (ours.float() - theirs.float().reshape(ours.shape)).norm()
        agrees = error <= _TOLERANCE.get(ours.dtype, 0) * ours.float().norm()
    if not agrees:
        raise AssertionError(f"{who} disagrees with {OURS}")
