"""Telling the user about the wait for the compiler, once for each model."""

import gc
import logging
import sys
import threading
from collections.abc import Callable
from typing import Any

from attnfuse.hf.interrupts import with_cleanup

logger = logging.getLogger("attnfuse.hf")

_WAITING = "attnfuse: compiling ..."


class _Thread(threading.local):
    depth = 0  # of the calls of models in progress
    seconds = 0.0  # that the outermost has waited
    compiles = 0


thread = _Thread()


class Progress:
    def __init__(self) -> None:
        self.has_reported = False

    def call(self, model: Callable[[], Any]) -> Any:
        """All the compiling within one call of the user's is reported together."""
        depth = thread.depth

        def run() -> Any:
            thread.depth = depth + 1
            return model()

        def end() -> None:
            thread.depth = depth
            self.waited(0.0)

        return with_cleanup(run, end)

    def starting(self) -> None:
        """On a terminal, begin the line that the report will overwrite."""
        thread.compiles += 1
        is_first = not self.has_reported and not thread.seconds
        if is_first and logger.isEnabledFor(logging.WARNING) and sys.stderr and sys.stderr.isatty():
            print(_WAITING, end="\r", file=sys.stderr, flush=True)

    def waited(self, seconds: float) -> None:
        thread.seconds += seconds
        if thread.depth == 0 and thread.seconds:
            level = logging.INFO if self.has_reported else logging.WARNING
            logger.log(
                level, "attnfuse: compiling took %.1f s; later calls reuse it", thread.seconds
            )
            self.has_reported, thread.seconds = True, 0.0
            gc.collect()  # compiling leaves cycles that hold weights, and would outlive `del model`
