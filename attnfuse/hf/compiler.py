"""Compiling a module's `forward` so that all the modules of its class share the code."""

import functools
import time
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
from attnfuse.hf import linears, masks, progress, returned_weights, routes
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

    def __init__(self, name: str, mode: str | None, given: Mapping[str, Any] | None) -> None:
        if name not in _BACKENDS:
            raise ValueError(f"attnfuse: backend must be one of {tuple(_BACKENDS)}, not {name!r}")
        options.parse(mode, given)
        # A mode is only a set of options.
        self.backend = _Backend(name, options.parse(mode, None).inductor | dict(given or {}))
        self.symbolic_attributes: frozenset[str] = frozenset()
        self.progress = progress.Progress()
        self._compiled: dict[type, Callable[..., Any]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_compiled": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "mode" in state:  # pickled by version 0.1
            state = vars(Compiler(state["backend"], state["mode"], state["options"]))
        vars(self).update(state)

    def with_defaults(self, mode: str | None, given: Mapping[str, Any] | None) -> "Compiler":
        """The same, with this mode and these options wherever `enable` was given none."""
        name = self.backend.compiler_name
        other = Compiler(name, mode, {**(given or {}), **self.backend.options})
        other.progress = self.progress
        return other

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
        compiles, start = progress.thread.compiles, time.perf_counter()
        reader, prefer = getattr(forward, "__self__", forward), self.backend.options.get("prefer")
        deferred = functools.partial(masks.deferred, reader=reader, prefer=prefer)
        result = compiled(forward, *masks.replaced(args, kwargs, deferred), recorded)
        returned_weights.a_block_has_run()
        if progress.thread.compiles != compiles:  # the kernels are built in the first run
            self.progress.waited(time.perf_counter() - start)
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
        self.progress.starting()
        prefer = choices.preference(self.backend.options.get("prefer"))
        with (
            private.settings_for_sharing(self.symbolic_attributes),
            routes.left_to_the_pass(prefer),
        ):
            yield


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
