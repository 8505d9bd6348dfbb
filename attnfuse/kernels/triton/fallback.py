"""What happens when a kernel does not compile, or does not fit the device."""

import warnings
from collections.abc import Callable, Sequence

import torch

from attnfuse.kernels.lowering import Unavailable
from attnfuse.kernels.triton import runtime, tuning
from attnfuse.kernels.triton.runtime import Launch
from attnfuse.kernels.triton.tuning import Tiles


class Fallbacks:
    """Tiles, and ever smaller ones. Those that have failed are not tried again."""

    warned = False  # once in a process

    def __init__(self, tiles: Tiles) -> None:
        self._candidates = tuning.fallbacks(tiles)
        self._failures: dict[Tiles, str] = {}

    def run(self, launches: Callable[[Tiles], Sequence[Launch]], device: torch.device) -> None:
        for tiles in self._candidates:
            if tiles not in self._failures:
                try:
                    runtime.run(launches(tiles), device)
                except Unavailable as error:
                    self._failures[tiles] = str(error)
                    continue
                if self._failures and not Fallbacks.warned:
                    Fallbacks.warned = True
                    reason = self._failures[self._candidates[0]]
                    message = f"attnfuse: taking smaller tiles, because {reason}"
                    warnings.warn(message, RuntimeWarning, stacklevel=2)
                return
        raise Unavailable(self._failures[self._candidates[-1]])
