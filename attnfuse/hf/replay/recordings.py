"""A model's recorded steps, which are kept from one call of `generate` to the next."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from attnfuse.hf.replay.memory import Scratch
from attnfuse.hf.replay.recorder import Tape
from attnfuse.hf.replay.watch import CannotReplay, Trail, Watch
from attnfuse.kernels.cpu import tape as native

_MOST_KEPT = 8


class Recording:
    """The tapes of one kind of step, in the order in which the model calls its blocks."""

    def __init__(self) -> None:
        self.refused: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.misses = 0  # the steps in a row that had to record
        self.clear()

    def clear(self) -> None:
        self.tapes: list[Tape] = []
        self.scratch: Scratch = {}
        self.watch = Watch()
        self._trail: Trail | None = None
        self._joined: dict[tuple[Any, ...], list[Callable[[], Any]]] = {}

    def replace_from(self, position: int, tape: Tape, watch: Watch) -> None:
        self.tapes, self.watch, self._trail, self._joined = (
            [*self.tapes[:position], tape],
            watch,
            None,
            {},
        )

    def run(self, start: int, stop: int) -> None:
        """Make the calls of these tapes. Native calls that follow one another are one call."""
        if (start, stop) not in self._joined:
            joined: list[Any] = []
            instructions = (x for tape in self.tapes[start:stop] for x in tape.instructions)
            for is_python, group in itertools.groupby(instructions, callable):
                calls: list[Any] = list(group)
                joined += calls if is_python else [native.joined(calls)]
            self._joined[start, stop] = joined
        for call in self._joined[start, stop]:
            call()

    def wake(self) -> None:
        watch = None if self._trail is None else self._trail.resume()
        if watch is None:
            self.clear()
        else:
            self.watch = watch

    def sleep(self) -> None:
        """Let go of the model."""
        try:
            if self._trail is None and self.watch.holds():
                self._trail = Trail(self.watch)
        except CannotReplay:
            self.clear()
        self.watch = Watch()


class Recordings:
    """A call takes a recording out while it uses it, so no two threads share buffers."""

    def __init__(self) -> None:
        self._idle: dict[Any, Recording] = {}

    def take(self, kind: Any) -> Recording:
        recording = self._idle.pop(kind, None) or Recording()
        recording.wake()
        return recording

    def put_back(self, kind: Any, recording: Recording) -> None:
        recording.sleep()
        self._idle[kind] = recording
        for oldest in list(self._idle)[:-_MOST_KEPT]:
            self._idle.pop(oldest, None)
