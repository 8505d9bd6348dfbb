"""Optional timing of tile sizes (ATTNFUSE_AUTOTUNE=1), with the winners kept on disk."""

import math
import os
from collections.abc import Callable, Sequence

import torch
import triton
import triton.testing

from attnfuse.kernels import cache
from attnfuse.kernels.lowering import Unavailable
from attnfuse.kernels.triton.runtime import digest
from attnfuse.kernels.triton.tuning import Tiles


def enabled(device: torch.device) -> bool:
    if os.environ.get("ATTNFUSE_AUTOTUNE") != "1" or device.type != "cuda":
        return False
    # Timing waits for the GPU, and its winner may differ from run to run.
    capturing = torch.cuda.is_current_stream_capturing()
    return not capturing and not torch.are_deterministic_algorithms_enabled()


def fastest(problem: str, candidates: Sequence[Tiles], time: Callable[[Tiles], float]) -> Tiles:
    """The remembered winner for a problem, or else the candidate that takes least time."""
    name = f"tiles-{digest(f'{problem} {triton.__version__}')}.txt"
    path, by_text = cache.lookup(name), {repr(tiles).encode(): tiles for tiles in candidates}
    if path is not None and (remembered := by_text.get(path.read_bytes())):
        return remembered

    def cost(tiles: Tiles) -> float:
        try:
            return time(tiles)
        except Unavailable:
            return math.inf

    winner = min(candidates, key=cost)
    cache.store(name, repr(winner).encode())
    return winner


def milliseconds(call: Callable[[], None], device: torch.device) -> float:
    with torch.cuda.device(device):
        return triton.testing.do_bench(call, warmup=5, rep=25, return_mode="median")
