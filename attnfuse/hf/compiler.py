"""Compiling a module's `forward` so that all the modules of its class share the code."""

import functools
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import fx

from attnfuse import backend, options
from attnfuse.compat import blocks as private
from attnfuse.compat import hf_recording, inductor
from attnfuse.errors import UnfusedAttention
from attnfuse.hf import linears, masks, pickles, progress, returned_weights, routes, substitute
from attnfuse.hf.replay.recordings import Recordings
from attnfuse.hf.turns import Turns
from attnfuse.runtime import choices

_BACKENDS = {"attnfuse": backend.inductor_backend, "attnfuse_eager": backend.eager_backend}


@dataclass(frozen=True)
class _Backend:
    """Dynamo shares compiled code between backends that compare equal."""

    compiler_name: str
    options: dict[str, Any]

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        returned_weights.check(module)
        linears.rewrite(module)
        return _BACKENDS[self.compiler_name](module, inputs, None, self.options)

    def reset(self) -> None:
        inductor.reset_cuda_graphs()


class Compiler:
    """The settings of one call of `enable`, and the functions compiled with them."""

    def __init__(
        self, name: str, mode: str | None, given: Mapping[str, Any] | None, unpads: bool = False
    ) -> None:
        if name not in _BACKENDS:
            raise ValueError(f"attnfuse: backend must be one of {tuple(_BACKENDS)}, not {name!r}")
        parsed = options.parse(mode, given)
        # A mode is only a set of options.
        self.backend = _Backend(name, options.parse(mode, None).inductor | dict(given or {}))
        self.symbolic_attributes: frozenset[str] = frozenset()
        self.unpads = unpads
        # A mode, Inductor's options and a dump all ask for a graph.
        self.wants_graphs = bool(mode or parsed.inductor or parsed.dump)
        self.turns, prefer = Turns(), self.backend.options.get("prefer")
        self.settings = substitute.Preferences(prefer, parsed.strict, turns=self.turns)
        self.logits_are_read = False  # in training: see `losses.py`
        self.recordings = Recordings()
        self._compiled: dict[type, Callable[..., Any]] = {}

    def __reduce__(self) -> Any:
        backend, attributes = self.backend, sorted(self.symbolic_attributes)
        fields = backend.compiler_name, backend.options, self.unpads, self.wants_graphs, attributes
        return pickles.restore, ("settings", *fields)

    def with_defaults(self, mode: str | None, given: Mapping[str, Any] | None) -> "Compiler":
        """The same, with this mode and these options wherever `enable` was given none."""
        name = self.backend.compiler_name
        return Compiler(name, mode, {**(given or {}), **self.backend.options})

    def run(
        self,
        kind: type,
        forward: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        recorded: dict[str, Any] | None = None,
    ) -> Any:
        compiled = self._compiled.get(kind)
        if compiled is None:
            entry = _entry_for(kind)
            around = functools.partial(self._compiling, entry)
            compiled = self._compiled[kind] = private.compile_with(entry, self.backend, around)
        reader, prefer = getattr(forward, "__self__", forward), self.backend.options.get("prefer")
        deferred = functools.partial(masks.deferred, reader=reader, prefer=prefer)
        args, kwargs = masks.replaced(args, kwargs, deferred)
        call = functools.partial(compiled, forward, args, kwargs, recorded)
        result = progress.call(lambda: self.turns.take("compiled", call))
        returned_weights.a_block_has_run()
        return result

    @contextmanager
    def _compiling(self, entry: Callable[..., Any]) -> Iterator[None]:
        if private.graphs_of(entry) >= private.GRAPH_LIMIT:
            message = (
                f"attnfuse: {entry.__name__} has been compiled {private.GRAPH_LIMIT} times, so "
                "calls that fit none of its graphs run unfused; TORCH_LOGS=recompiles says why"
            )
            if self.backend.options.get("strict"):
                raise UnfusedAttention(message)
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        progress.compiling()
        prefer = choices.preference(self.backend.options.get("prefer"))
        with (
            private.settings_for_sharing(self.symbolic_attributes),
            routes.left_to_the_pass(prefer),
        ):
            yield


def _restored(name: str, given: Any, unpads: bool, wants_graphs: bool, attributes: Any) -> Compiler:
    compiler = Compiler(name, None, given, unpads)
    compiler.wants_graphs |= wants_graphs
    compiler.symbolic_attributes = frozenset(attributes)
    return compiler


pickles.register("settings", _restored)


def _entry(
    forward: Callable[..., Any], args: Any, kwargs: Any, recorded: dict[str, Any] | None
) -> Any:
    args, kwargs = masks.replaced(args, kwargs, masks.built)
    if recorded is None:
        return forward(*args, **kwargs)
    return hf_recording.call(recorded, forward, args, kwargs)


@functools.cache
def _entry_for(kind: type) -> Callable[..., Any]:
    """Dynamo keeps graphs on a code object, and tries them in turn, so each class gets its own."""
    code = _entry.__code__.replace(co_name=kind.__name__)
    return types.FunctionType(code, globals(), kind.__name__)
