"""Keeping threads that run a model's blocks in different ways from overlapping.

A block that runs with no graph puts stand-ins on its modules, and Dynamo would guard on those.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from attnfuse.hf.interrupts import with_cleanup


class Turns:
    """Calls of one kind run together, and the others wait in order. It holds no lock, so an
    interrupt cannot leave one held."""

    def __init__(self) -> None:
        self._queue: dict[object, tuple[str, int]] = {}  # the kind of each call, and its thread

    def take(self, kind: str, call: Callable[[], Any]) -> Any:
        ticket, thread = object(), threading.get_ident()

        def run() -> Any:
            self._queue[ticket], pause = (kind, thread), 1e-4
            while len(self._queue) > 1 and self._must_wait(ticket, kind, thread):
                time.sleep(pause)
                pause = min(pause * 1.2, 0.02)
            return call()

        def leave() -> None:
            self._queue.pop(ticket, None)

        return with_cleanup(run, leave)

    def _must_wait(self, ticket: object, kind: str, thread: int) -> bool:
        queue = self._queue.copy()
        earlier = list(queue.values())[: list(queue).index(ticket)]
        is_nested = any(other == thread for _, other in earlier)
        return not is_nested and any(other != kind for other, _ in earlier)
