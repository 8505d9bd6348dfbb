"""Replaying a model's blocks while it decodes.

The model's own `forward` still calls each block. The first of those calls runs the tapes of all the
blocks, and each later call checks its arguments and collects its result. The tapes write only past
the end of the cache, so work done ahead can be dropped at any time.
"""

import logging
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, DynamicCache

from attnfuse.compat import hf_recording, hf_transforms, modules, recording
from attnfuse.hf import direct, eager, growth, linears, substitute
from attnfuse.hf.interrupts import with_cleanup
from attnfuse.hf.replay import keys
from attnfuse.hf.replay.memory import Port, Source
from attnfuse.hf.replay.recorder import CACHE, UNREAD, BlockRecorder, Tape, flattened
from attnfuse.hf.replay.recordings import Recording, Recordings
from attnfuse.kernels.cpu import isa
from attnfuse.kernels.cpu import tape as native
from attnfuse.kernels.lowering import Unavailable
from attnfuse.runtime import lowerings

logger = logging.getLogger("attnfuse.hf")

_MOST_CHANGES = 3  # in one call of `generate`; recording costs as much as many steps
_ATTENTIONS = AttentionInterface()


class Replay:
    """One call of `generate`."""

    def __init__(self, recordings: Recordings) -> None:
        self.recordings = recordings
        self.taken: dict[Any, Recording] = {}
        self.changes = 0  # the steps that found a recording out of date
        self.step: ReplayedStep | None = None

    def recording(self, kind: Any) -> tuple[Recording, bool]:
        """Also whether this is its first step."""
        is_first = kind not in self.taken
        if is_first:
            self.taken[kind] = self.recordings.take(kind)
        return self.taken[kind], is_first

    def end(self) -> None:
        while self.taken:
            self.recordings.put_back(*self.taken.popitem())


class _Replaying(threading.local):
    replay: Replay | None = None


_thread = _Replaying()


def while_generating(recordings: Recordings, generate: Callable[[], Any]) -> Any:
    outer, replay = _thread.replay, Replay(recordings)

    def run() -> Any:
        _thread.replay = replay
        return generate()

    def end() -> None:
        _thread.replay = outer
        replay.end()

    return with_cleanup(run, end)


def while_stepping(recordings: Recordings, forward: Callable[[], Any]) -> Any:
    """One call of the model. A call from inside it, as by a hook, must not touch its buffers."""
    replay, generation = _thread.replay, growth.current.generation
    if replay is None or generation is None or replay.recordings is not recordings:
        return forward()
    outer = replay.step

    def run() -> Any:
        replay.step = step = ReplayedStep(replay, generation, is_over=outer is not None)
        result = forward()
        step.finish()
        return result

    def end() -> None:
        replay.step = outer

    return with_cleanup(run, end)


def current_step(recordings: Recordings) -> "ReplayedStep | None":
    replay = _thread.replay
    if replay is None or replay.recordings is not recordings or replay.step is None:
        return None
    return None if replay.step.is_over else replay.step


class ReplayedStep:
    """`block` returns NotImplemented for a call that has to take the ordinary path."""

    recording: Recording

    def __init__(self, replay: Replay, generation: growth.Generation, is_over: bool) -> None:
        self.replay, self.generation, self.is_over = replay, generation, is_over
        self.settings: Any = None  # of the process, at the first block
        self.cache: Any = None
        self.position = 0  # the next tape
        self.ahead = 0  # the tapes before this one have run
        self.may_follow = False  # the last block was replayed
        self.is_on = self.is_first = self.has_missed = False
        self.sources: dict[Port, Source] = {}
        self.buffers: dict[int, Any] = {}  # that each tape has written to
        self.launches: keys.Launches = {}

    def block(
        self,
        block: nn.Module,
        layer: int,
        original: Callable[..., Any],
        args: Any,
        kwargs: Any,
        settings: substitute.Preferences,
    ) -> Any:
        structure, leaves = flattened(args, kwargs)
        if self.position < self.ahead:
            tape = self.recording.tapes[self.position]
            if self._was_foreseen(tape, block, structure, leaves):
                return self._collect(tape)
            tape.follows, self.ahead = False, 0
        if self.settings is None and not self._begin(block, leaves):
            return self._give_up()
        recorded, may_follow, self.may_follow = self.recording, self.may_follow, False
        layers = self.cache.layers
        if block in recorded.refused or not (
            0 <= layer < len(layers) and growth.is_dynamic(layers[layer])
        ):
            return NotImplemented
        upcoming = recorded.tapes[self.position : self.position + 1]
        is_next = bool(upcoming) and upcoming[0].block() is block
        parts = None if is_next else direct.parts_of(block)
        if not is_next and (parts is None or parts.has_hooks):
            return NotImplemented
        if self.settings != _settings() or not any(x is self.cache for x in leaves):
            return self._give_up()
        if not recorded.watch.holds():
            recorded.clear()
            self.position, self.sources, is_next, may_follow = 0, {}, False, False
        if is_next and self._load(upcoming[0], structure, leaves):
            return self._run_ahead()
        parts = parts or direct.parts_of(block)
        if parts is None or parts.has_hooks:
            return NotImplemented
        if self._span(layer) is None or not self._may_record():
            return self._give_up()

        def run(args: Any, kwargs: Any, listener: Any) -> Any:
            told = settings._replace(listener=listener)
            return direct.run(parts, told, lambda: original(*args, **kwargs))

        with self.generation.lock:
            return self._record(block, layer, run, args, kwargs, may_follow)

    def _begin(self, block: nn.Module, leaves: list[Any]) -> bool:
        tensors = [x for x in leaves if isinstance(x, Tensor)]
        self.cache = cache = next((x for x in leaves if type(x) is DynamicCache), None)
        if cache is None or not tensors or not tensors[0].is_cpu:
            return False
        self.settings = _settings()
        is_stock = "update" not in vars(cache) and eager.is_from_transformers(type(cache).update)
        is_step = tensors[0].ndim > 2 and tensors[0].shape[-2] == 1
        if self.settings is None or cache.offloading or not (is_stock and is_step):
            return False
        # A block that is refused for its dropout is tried again after `eval()`.
        trains = any(module.training for module in block.modules())
        kind = tensors[0].shape, tensors[0].dtype, len(tensors), trains, self.settings
        self.recording, self.is_first = self.replay.recording(kind)
        # A model in which every step differs is not tried again, even by later calls.
        self.is_on = max(self.replay.changes, self.recording.misses) <= _MOST_CHANGES
        return self.is_on

    def finish(self) -> None:
        """After a step that ran to its end."""
        if self.is_on:
            self.recording.misses = self.recording.misses + 1 if self.has_missed else 0

    def _give_up(self) -> Any:
        self.is_over = True
        return NotImplemented

    def _may_record(self) -> bool:
        if not self.has_missed:
            self.has_missed = True
            self.replay.changes += not self.is_first
        try:
            for template in ("tape", "pointwise"):
                native.entry(template, isa.chosen())
        except Unavailable as error:
            lowerings.warn_once(f"steps are not replayed, because {error}")
            self.replay.changes = _MOST_CHANGES + 1
        return self.replay.changes <= _MOST_CHANGES

    def _was_foreseen(self, tape: Tape, block: nn.Module, structure: Any, leaves: Any) -> bool:
        if tape.block() is not block or tape.structure != structure:
            return False
        for expected, x in zip(tape.arguments, leaves):
            if type(expected) is Port:
                if not self.sources[expected].is_still(x):
                    return False
            elif not self._is_as_recorded(expected, x):
                return False
        if tape.layer is None:
            return True
        buffers = getattr(self.cache.layers[tape.layer], "buffers", None)
        return buffers is self.buffers[self.position] and buffers.copies is None

    def _is_as_recorded(self, expected: Any, x: Any) -> bool:
        if expected is CACHE:
            return x is self.cache
        if expected is UNREAD:
            return type(x) is Tensor
        return type(x) is type(expected) and x == expected

    def _load(self, tape: Tape, structure: Any, leaves: list[Any]) -> bool:
        """Copy the arguments to the tape's ports, if they suit it."""
        if tape.structure != structure:
            return False
        loaded: dict[Port, Any] = {}
        for expected, x in zip(tape.arguments, leaves):
            if type(expected) is not Port:
                if not self._is_as_recorded(expected, x):
                    return False
            elif not expected.fits(x) or loaded.setdefault(expected, x) is not x:
                return False
        for port, x in loaded.items():
            self.sources[port] = Source(x)
            self.sources[port].copy_to(port)
        return True

    def _span(self, index: int) -> growth.Span | None:
        """Make space for one token in a layer. None unless the layer grows in place."""
        layers = self.cache.layers
        return self.generation.next_span(layers[index]) if 0 <= index < len(layers) else None

    def _bind(self, tape: Tape, span: Any) -> bool:
        if tape.append is not None and not tape.append.bind(span, self.launches):
            return False
        for attend in tape.attends:
            mask = None if attend.mask is None else self.sources[attend.mask].tensor
            if mask is not None and not _suits(mask, attend.query, span.stop - span.start):
                return False
            attend.bind(span, mask, self.launches)
        return True

    def _run_ahead(self) -> Any:
        tapes, stop = self.recording.tapes, self.position
        with self.generation.lock:
            while stop < len(tapes) and (stop == self.position or tapes[stop].follows):
                if (layer := tapes[stop].layer) is not None:
                    span = self._span(layer)
                    if span is None or not self._bind(tapes[stop], span):
                        break
                    self.buffers[stop] = self.cache.layers[layer].buffers
                stop += 1
            if stop == self.position:
                return self._give_up()
            self.recording.run(self.position, stop)
            self.ahead = stop
            return self._collect(tapes[self.position])

    def _collect(self, tape: Tape) -> Any:
        if tape.layer is not None:
            with self.generation.lock:
                self.cache.layers[tape.layer].advance(1)
        return self._results(tape)

    def _results(self, tape: Tape) -> Any:
        results: list[Tensor | None] = []
        for port in tape.results:
            if port is None or port.buffer is None:
                results.append(None)
            else:
                self.sources[port] = source = Source(port.buffer.clone())
                results.append(source.tensor)
        self.position, self.may_follow = self.position + 1, True
        return tuple(results) if tape.returns_tuple else results[0]

    def _record(
        self, block: nn.Module, layer: int, run: Any, args: Any, kwargs: Any, may_follow: bool
    ) -> Any:
        """The result comes from the new tape, so that it has the bits of every later replay."""
        recorded, span = self.recording, self._span(layer)
        known = {id(x.tensor): port for port, x in self.sources.items() if x.is_still(x.tensor)}
        recorder = BlockRecorder(block, recorded.watch.copy(), recorded.scratch, known)
        result = recorder.record(run, args, kwargs, self.cache, layer)
        tape, watch, refusal = recorder.tape, recorder.watch, recorder.refusal
        del recorder  # it holds views of the cache
        self.generation.after_block(self.cache.layers[layer])
        if refusal is not None:
            recorded.refused.add(block)
            logger.info("attnfuse: a %s is not replayed, as %s", type(block).__name__, refusal)
            return result
        if not (self._load(tape, *flattened(args, kwargs)) and self._bind(tape, span)):
            self._give_up()
            return result
        earlier = recorded.tapes[: self.position]
        tape.follows = (
            may_follow
            and all(x in known.values() for x in tape.arguments if type(x) is Port)
            and (tape.layer is None or all(x.layer != tape.layer for x in earlier))
            and not any(map(_is_wrapped, (earlier[-1].block(), block)))
        )
        recorded.replace_from(self.position, tape, watch)
        recorded.run(self.position, self.position + 1)
        return self._results(tape)


def _is_wrapped(block: Any) -> bool:
    """Other code then runs between two blocks, and may change anything."""
    return hf_recording.has_other_hooks(block) or "forward" in vars(block)


def _suits(mask: Tensor, query: Tensor, count: int) -> bool:
    shape = mask.shape
    return (
        len(shape) == 4
        and shape[0] in (1, len(query))
        and shape[1:3] == (1, 1)
        and shape[3] >= count
    )


def _settings() -> tuple[Any, ...] | None:
    """What attnfuse's own code reads as a block runs. None if nothing may be replayed."""
    if (
        torch.is_grad_enabled()
        or torch.is_autocast_enabled("cpu")
        or recording.is_observed()
        or modules.has_global_hooks()
        or hf_transforms.active()
        or hf_recording.is_collecting()
        or lowerings.forced() not in (None, "cpu")
    ):
        return None
    return (
        torch.is_inference_mode_enabled(),
        torch.get_default_dtype(),
        os.environ.get("ATTNFUSE_PREFER"),
        lowerings.forced(),
        isa.chosen(),
        _ATTENTIONS["sdpa"],
        F.scaled_dot_product_attention,
        F.linear,
        *(kind.forward for kind in linears.KINDS),
    )
