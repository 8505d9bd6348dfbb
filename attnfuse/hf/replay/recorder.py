"""Recording one call of a block, and proving that a replay of it would do the same.

The block really runs, once, under three observers. Python's profiler shows which code runs, and so
which state it can read. A function mode shows what the code asks of tensors, and a dispatch mode
shows the operators. The cache's length must reach nothing but the attention function.
"""

import gc
import sys
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from attnfuse.compat import dispatch, hf_recording, recording
from attnfuse.hf import callers, masks, routes, substitute
from attnfuse.hf.interrupts import with_cleanup
from attnfuse.hf.replay import keys
from attnfuse.hf.replay.memory import Places, Port, Scratch
from attnfuse.hf.replay.operators import Instruction, Translator
from attnfuse.hf.replay.watch import VALUES, CannotReplay, Watch

CACHE, UNREAD = object(), object()  # kinds of argument, beside ports and plain values

_PURE_BUILTINS = {"abs", "all", "any", "callable", "divmod", "getattr", "hasattr", "isinstance"}
_PURE_BUILTINS |= {"issubclass", "iter", "len", "max", "min", "next", "pow", "round", "setattr"}
_PURE_BUILTINS |= {"id", "sorted", "sum"}
_PURE_MODULES = {"math", "_operator", "torch"}
_PURE_OWNERS = (dict, OrderedDict, list, tuple, set, frozenset, str, int, float, Tensor, ContextVar)
# What code may learn of a tensor, apart from its attributes.
_METADATA = {"size", "dim", "ndimension", "numel", "stride", "element_size", "is_contiguous"}
_METADATA |= {"is_floating_point", "is_complex", "is_neg"}
_METADATA |= {"__len__", "__hash__", "__get__", "__setitem__"}
# These read a tensor's values without any operator.
_HIDDEN_READS = {"apply_", "map_", "map2_", "tensor_split"}


@dataclass
class Tape:
    """One block's step."""

    block: weakref.ref[nn.Module]
    structure: tuple[Any, ...] = ()  # of the arguments
    arguments: list[Any] = field(default_factory=list)
    instructions: list[Instruction] = field(default_factory=list)
    layer: int | None = None  # of the cache
    append: keys.Append | None = None
    attends: list[keys.Attend] = field(default_factory=list)
    results: list[Port | None] = field(default_factory=list)
    returns_tuple: bool = False
    constants: list[Any] = field(default_factory=list)
    follows: bool = False  # it can run straight after the tape before it


def flattened(args: Any, kwargs: Mapping[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """The structure of the arguments, and the arguments with tuples opened."""
    structure: list[Any] = [len(args), *kwargs]
    leaves: list[Any] = []
    for value in (*args, *kwargs.values()):
        if type(value) is tuple:
            structure.append((len(leaves), len(value)))
            leaves += value
        else:
            leaves.append(masks.for_a_step(value) if type(value) is masks.LazyMask else value)
    return tuple(structure), leaves


class BlockRecorder:
    def __init__(
        self, block: nn.Module, watch: Watch, scratch: Scratch, known: Mapping[int, Port]
    ) -> None:
        """`known` holds the ports that already stand for tensors, by the tensors' ids."""
        self.tape, self.watch, self.known = Tape(weakref.ref(block)), watch, known
        self.refusal: str | None = None
        self._to = Translator(Places(scratch, watch))
        self._given: dict[int, Any] = {}  # the tensors among the arguments
        self._ports: dict[int, Port] = {}  # of those that have been read
        self._cached: tuple[Tensor, ...] = ()  # what the cache returned
        self._is_busy = False
        self._on_event: Any = None

    def record(
        self, run: Callable[..., Any], args: Any, kwargs: Any, cache: Any, layer: int
    ) -> Any:
        """The block's own result. Afterwards, the tape is whole unless there is a refusal.

        `run(args, kwargs, listener)` runs the block.
        """
        self.tape.structure, leaves = flattened(args, kwargs)
        self._given = {id(x): x for x in leaves if isinstance(x, Tensor)}
        self._step(self._begin, leaves, cache)
        if self.refusal is not None:
            return run(args, kwargs, None)
        stand_in = _CacheStandIn(cache, self, layer)
        args, kwargs = masks.replaced(args, kwargs, lambda x: stand_in if x is cache else x)
        profiler, collects = sys.getprofile(), gc.isenabled()

        def observed() -> Any:
            gc.disable()  # a collection would run finalisers, as if the block had called them
            # If one runs all the same, Python 3.11 may call a profiler that it no longer holds.
            self._on_event = self._event
            self._observe()
            return run(args, kwargs, self._attend)

        def end() -> None:
            sys.setprofile(None)
            recording.stop_watching()
            self._on_event = None
            if collects:
                gc.enable()
            _restore_profiler(profiler)

        result = with_cleanup(observed, end)
        self._step(self._finish, leaves, cache, result)
        return result

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason

    def aside(self, work: Callable[[], Any]) -> Any:
        """Run attnfuse's own work, unobserved."""
        sys.setprofile(None)
        recording.stop_watching()
        try:
            return work()
        finally:
            self._observe()

    def _observe(self) -> None:
        if self.refusal is None:
            recording.start_watching(self._function, self._operator)
            sys.setprofile(self._on_event)

    def _step(self, work: Callable[..., Any], *args: Any) -> None:
        if self.refusal is None:
            try:
                work(*args)
            except CannotReplay as refusal:
                self.refusal = str(refusal)

    def _begin(self, leaves: list[Any], cache: Any) -> None:
        for x in leaves:
            if not (x is cache or isinstance(x, VALUES) or Port(None).fits(x)):
                raise CannotReplay(f"it is given a {type(x).__name__}")
        self.watch.add_root(self.tape.block())

    def _event(self, frame: types.FrameType, event: str, called: Any) -> None:
        if self.refusal is not None:
            sys.setprofile(None)
        elif event == "call" and not _is_exempt(frame):
            self._is_busy = True
            self._step(self.watch.add_code, frame.f_code, frame.f_globals)
            self._is_busy = False
        elif event == "c_call" and not _is_pure(called) and not _is_exempt(frame):
            self.refuse(f"{frame.f_code.co_name} calls {called.__qualname__}")

    def _function(self, function: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        profiler = sys.getprofile()
        sys.setprofile(None)
        try:
            if self._is_busy or self.refusal is not None:
                return function(*args, **kwargs)
            tensors = _tensors_in([args, list(kwargs.values())])
            self._is_busy = True
            self._step(self._read, tensors)
            self._is_busy = False
            result, name = function(*args, **kwargs), getattr(function, "__name__", "")
            copies_values = name in ("tensor", "as_tensor", "asarray", "new_tensor") and any(
                _tensors_in(x) for x in (*args, *kwargs.values()) if isinstance(x, list | tuple)
            )
            tells_values = tensors and name not in _METADATA and not _tensors_in([result])
            if copies_values or tells_values or name in _HIDDEN_READS:
                self.refuse(f"it calls {name} on a tensor")
            return result
        finally:
            sys.setprofile(profiler)

    def _operator(self, op: Any, args: Any, kwargs: Mapping[str, Any]) -> Any:
        result = op(*args, **kwargs)
        if not self._is_busy:
            self._step(self._to.add, op, args, kwargs, result)
        return result

    def _read(self, tensors: list[Tensor]) -> None:
        for x in tensors:
            port = self._ports.get(id(x))
            is_mask = type(x) is masks.LazyMask or (port is not None and port.buffer is None)
            if is_mask or any(x is cached for cached in self._cached):
                raise CannotReplay("it computes on its mask or on the cached keys")
            if port is None and id(x) in self._given:
                port = self.known.get(id(x))
                self._ports[id(x)] = port = Port(x) if port is None or port.buffer is None else port
                self._to.places.add_input(x, port)

    def updated(self, layer: int, new: tuple[Tensor, ...], cached: tuple[Tensor, ...]) -> None:
        self._step(self._append, layer, new)
        self._cached = cached

    def _append(self, layer: int, new: tuple[Tensor, ...]) -> None:
        self._read(list(new))
        if self.tape.append or not all(self._to.places.is_temporary(x) for x in new):
            raise CannotReplay("it does not append new keys to the cache exactly once")
        self.tape.layer, self.tape.append = layer, keys.Append(*map(self._to.places.of, new))
        for call in self.tape.append.calls:
            self._to.append(call)

    def _attend(self, call: substitute.Substitution) -> Any:
        def work() -> Any:
            result = call.run()
            self._step(self._attended, call, result[0])
            return result

        return self.aside(work)

    def _attended(self, call: substitute.Substitution, result: Tensor) -> None:
        if obstacle := call.obstacle():
            raise CannotReplay(obstacle)
        if not self._cached or call.key is not self._cached[0] or call.value is not self._cached[1]:
            raise CannotReplay("it attends to other keys than those of its layer of the cache")
        dense, places = call.dense(), self._to.places
        self._read([call.query, *dense.terms.values()])
        is_usual = call.query.dtype == call.key.dtype == call.value.dtype == result.dtype
        if dense.dropout or "bias" in dense.terms or call.query.shape[2] > 1 or not is_usual:
            raise CannotReplay("its attention has dropout, a bias, mixed dtypes or several queries")
        if not (places.is_temporary(call.query) and result.is_contiguous()):
            raise CannotReplay("its query or its attention's result has an unusual layout")
        on_sdpa = dense.takes_sdpa()
        if not on_sdpa and (missing := routes.why_no_kernels(result.device)):
            raise CannotReplay(missing)
        places.add_temporary(result)
        sinks = dense.terms.get("s_aux")
        attend = (keys.AttendOnSdpa if on_sdpa else keys.Attend)(
            dense.scoring(),
            places.of(call.query),
            None if sinks is None else places.lasting(places.of(sinks)),
            self._mask_port(call.mask),
            places.of(result),
        )
        self.tape.attends.append(attend)
        self._to.append(attend.instruction)

    def _mask_port(self, given: Tensor | None) -> Port | None:
        mask = masks.for_a_step(given) if type(given) is masks.LazyMask else given
        if mask is None:
            return None
        port = self._ports.get(id(mask)) or self.known.get(id(mask)) or Port(None)
        if id(mask) not in self._given or port.buffer is not None:
            raise CannotReplay("it computes on its mask")
        self._ports[id(mask)] = port
        return port

    def _finish(self, leaves: list[Any], cache: Any, result: Any) -> None:
        tape, places = self.tape, self._to.places
        if not self.watch.holds():
            raise CannotReplay("it changes an object that outlives it")
        tape.returns_tuple = type(result) is tuple
        results = result if tape.returns_tuple else (result,)
        tensors = [x for x in results if x is not None]
        are_new = all(
            type(x) is Tensor and places.is_temporary(x) and x.is_contiguous() for x in tensors
        )
        if not are_new or len(set(map(dispatch.storage_id, tensors))) < len(tensors):
            raise CannotReplay("it returns something other than new, contiguous tensors")
        for x in results:
            tape.results.append(port := None if x is None else Port(x))
            if port is not None and port.buffer is not None:
                self._to.copy(port.buffer, places.of(x))
        tape.arguments = [
            CACHE if x is cache else self._ports.get(id(x), UNREAD) if id(x) in self._given else x
            for x in leaves
        ]
        tape.instructions, tape.constants = self._to.instructions(), self._to.constants


class _CacheStandIn:
    """The cache, as a block that is being recorded sees it. It may only be appended to."""

    __slots__ = ("_fields",)

    def __init__(self, cache: Any, recorder: BlockRecorder, layer: int) -> None:
        object.__setattr__(self, "_fields", (cache, weakref.ref(recorder), layer))

    def __getattribute__(self, name: str) -> Any:
        cache, reference, layer = object.__getattribute__(self, "_fields")
        recorder = reference()
        if recorder is None or name == "__class__":
            return getattr(cache, name)
        if name != "update":
            recorder.refuse(f"it reads the cache's {name}")
            return getattr(cache, name)

        def update(
            key_states: Tensor, value_states: Tensor, layer_idx: int, *a: Any, **k: Any
        ) -> Any:
            def work() -> Any:
                cached = cache.update(key_states, value_states, layer_idx, *a, **k)
                if layer_idx != layer:
                    recorder.refuse("it uses another block's layer of the cache")
                recorder.updated(layer, (key_states, value_states), tuple(cached))
                return cached

            return recorder.aside(work)

        return update

    def __setattr__(self, name: str, value: Any) -> None:
        self.__setattr__(name, value)  # through `__getattribute__`, like the three below

    def __len__(self) -> int:
        return self.__len__()

    def __iter__(self) -> Any:
        return self.__iter__()

    def __getitem__(self, index: int) -> Any:
        return self.__getitem__(index)


def _is_exempt(frame: types.FrameType) -> bool:
    return callers.is_ours(frame) or hf_recording.is_recording_code(frame.f_globals)


def _is_pure(function: Any) -> bool:
    """Whether a native function touches only state that is watched."""
    owner = function.__self__
    if isinstance(owner, _PURE_OWNERS) or any(owner is kind for kind in (object, *_PURE_OWNERS)):
        return True
    module = getattr(function, "__module__", None) or ""
    if module == "builtins":
        return function.__name__ in _PURE_BUILTINS
    return module.partition(".")[0] in _PURE_MODULES


def _tensors_in(values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for x in values:
        if isinstance(x, Tensor):
            found.append(x)
        elif isinstance(x, list | tuple):
            found += _tensors_in(x)
    return found


def _restore_profiler(profiler: Any) -> None:
    sys.setprofile(profiler if callable(profiler) else None)
    if hasattr(profiler, "enable"):  # cProfile's is not a function
        profiler.enable()
