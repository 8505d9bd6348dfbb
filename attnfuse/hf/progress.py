"""Telling the user about a wait for a compiler, before it starts."""

import gc
import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from attnfuse.hf.interrupts import with_cleanup
from attnfuse.kernels.cpu import compiler

logger = logging.getLogger("attnfuse.hf")

_KERNELS = "attnfuse: building kernels, which takes some seconds; they are then kept on disk"
_GRAPH = "attnfuse: compiling the model, which can take a minute; later calls reuse it"


class _Thread(threading.local):
    depth = 0  # of the calls of models in progress
    said: str | None = None  # in the outermost of them


thread = _Thread()


def call(model: Callable[[], Any]) -> Any:
    """All the waits within one call of the user's are announced together."""
    depth, start = thread.depth, time.perf_counter()

    def run() -> Any:
        thread.depth = depth + 1
        return model()

    def end() -> None:
        thread.depth = depth
        if depth == 0 and thread.said is not None:
            said, thread.said = thread.said, None
            logger.info("attnfuse: that call took %.1f s", time.perf_counter() - start)
            if said == _GRAPH:
                gc.collect()  # compiling leaves cycles that hold weights, and would outlive `del`

    return with_cleanup(run, end)


def compiling() -> None:
    _announce(_GRAPH)


def _announce(message: str) -> None:
    if thread.depth > 0 and thread.said not in (message, _GRAPH):
        thread.said = message
        logger.warning(message)


def register() -> None:
    compiler.before_build.append(lambda: _announce(_KERNELS))
