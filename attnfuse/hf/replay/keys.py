"""The instructions that touch the cache. Its length changes, so each step binds them anew."""

import functools
from typing import Any

from torch import Tensor

from attnfuse.hf import sdpa, substitute
from attnfuse.hf.growth import Span
from attnfuse.hf.replay.memory import Port, Weight
from attnfuse.ir.program import Site
from attnfuse.ir.transforms.scales import unscaled
from attnfuse.kernels.cpu import pointwise, tape
from attnfuse.kernels.geometry import bind
from attnfuse.runtime import launch

Launches = dict[Any, Any]  # what one step has worked out; layers of one shape share an entry


@functools.lru_cache(maxsize=1024)
def _token(*kind: Any) -> object:
    """Equal kinds share one, which is quick to hash."""
    return object()


class Append:
    """Writes the new token's keys and values."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.new, self.calls = (keys, values), (tape.NativeCall(2), tape.NativeCall(2))
        self._kind = _token(*((x.dtype, x.shape, x.stride()) for x in self.new))
        self._addresses = keys.data_ptr(), values.data_ptr()

    def bind(self, span: Span, launches: Launches) -> bool:
        key = self._kind, span.layout
        kernels = launches.get(key) or launches.setdefault(key, self._kernels(span))
        if None in kernels:
            return False
        keys, values = span.addresses(span.stop - 1)
        self.calls[0].set(kernels[0], keys, self._addresses[0])
        self.calls[1].set(kernels[1], values, self._addresses[1])
        return True

    def _kernels(self, span: Span) -> list[tape.BoundKernel | None]:
        kernels = []
        for buffer, new in zip((span.keys, span.values), self.new):
            slot = buffer[:, :, :1]
            fits = slot.shape == new.shape and slot.dtype == new.dtype and buffer.is_cpu
            kernels.append(pointwise.launch("copy", slot, [new]) if fits else None)
        return kernels


class Attend:
    """One query for each sequence, on attnfuse's kernel."""

    def __init__(
        self,
        scoring: substitute.Scoring,
        query: Tensor,
        sinks: Tensor | Weight | None,
        mask: Port | None,
        result: Tensor,
    ) -> None:
        self.scoring, self.query, self.sinks, self.mask = scoring, query, sinks, mask
        self.result, terms = result, list(self._terms().values())
        self._addresses = query.data_ptr(), [x.data_ptr() for x in terms], result.data_ptr()
        self._kind = _token(scoring, *((x.dtype, x.shape, x.stride()) for x in (query, *terms)))
        self.instruction: Any = tape.NativeCall(7 + len(terms))

    def bind(self, span: Span, mask: Tensor | None, launches: Launches) -> None:
        layout = None if mask is None else (mask.dtype, mask.shape, mask.stride())
        key = self._kind, span.layout, span.stop - span.start, layout
        kernel, no_mask, summary = launches.get(key) or launches.setdefault(
            key, self._launch(span, mask)
        )
        query, terms, result = self._addresses
        hidden = no_mask if mask is None else mask.data_ptr()
        stats = 0
        self.instruction.set(
            kernel, query, *span.addresses(span.start), *terms, hidden, summary, result, stats
        )

    def _launch(self, span: Span, mask: Tensor | None) -> tuple[tape.BoundKernel, int, int]:
        keys, values = (x[:, :, span.start : span.stop] for x in (span.keys, span.values))
        call = self.scoring.call({"q": self.query, "k": keys, "v": values} | self._terms(), mask)
        site = launch.parse(call.program, Site)
        kernel = tape.attention(unscaled(site), bind(site, call.tensors, call.ints))
        summary = substitute.open_summary(call).data_ptr() if mask is None else 0
        return kernel, call.tensors[-1].data_ptr(), summary

    def _terms(self) -> dict[str, Tensor]:
        sinks = self.sinks() if isinstance(self.sinks, Weight) else self.sinks
        return {} if sinks is None else {"s_aux": sinks}


class AttendOnSdpa(Attend):
    """The same where PyTorch's kernel is preferred."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The instruction holds no `self`, which would make a cycle.
        bound: list[Any] = []
        query, result, scale = self.query, self.result, self.scoring.scale

        def run() -> None:
            (keys, values, start, stop, _), mask = bound.pop()
            keys, values = keys[:, :, start:stop], values[:, :, start:stop]
            mask = None if mask is None else mask[..., : stop - start]
            result.copy_(sdpa.attend(query, keys, values, mask, None, False, scale, 0.0))

        self._bound, self.instruction = bound, run

    def bind(self, span: Span, mask: Tensor | None, launches: Launches) -> None:
        self._bound[:] = [(span, mask)]
