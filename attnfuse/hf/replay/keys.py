"""The instructions that touch the cache. Its length changes, so each step binds them anew."""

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


class Append:
    """Writes the new token's keys, or its values."""

    def __init__(self, new: Tensor) -> None:
        self.new, self.call = new, tape.NativeCall(2)
        self._kind, self._address = (new.dtype, new.shape, new.stride()), new.data_ptr()

    def bind(self, buffer: Tensor, position: int, launches: Launches) -> bool:
        shape = buffer.shape
        key = self._kind, buffer.dtype, shape
        if key not in launches:
            slot, new = buffer[:, :, :1], self.new
            fits = slot.shape == new.shape and slot.dtype == new.dtype and buffer.is_cpu
            launches[key] = pointwise.launch("copy", slot, [new]) if fits else None
        if launches[key] is None:
            return False
        offset = position * shape[3] * buffer.itemsize
        self.call.set(launches[key], buffer.data_ptr() + offset, self._address)
        return True


class Attend:
    """One query for each sequence, on attnfuse's kernel."""

    def __init__(
        self,
        formula: substitute.Formula,
        query: Tensor,
        sinks: Tensor | Weight | None,
        mask: Port | None,
        result: Tensor,
    ) -> None:
        self.formula, self.query, self.sinks, self.mask = formula, query, sinks, mask
        self.result, terms = result, list(self._terms().values())
        self._addresses = query.data_ptr(), [x.data_ptr() for x in terms], result.data_ptr()
        self._kind = formula, *((x.dtype, x.shape, x.stride()) for x in (query, *terms))
        self.instruction: Any = tape.NativeCall(7 + len(terms))

    def bind(self, span: Span, mask: Tensor | None, launches: Launches) -> None:
        keys, values, start, stop = span
        layout = None if mask is None else (mask.dtype, mask.shape, mask.stride())
        key = self._kind, keys.shape, values.shape, stop - start, layout
        if key not in launches:
            launches[key] = self._launch(span, mask)
        kernel, no_mask, summary, key_bytes, value_bytes = launches[key]
        query, terms, result = self._addresses
        self.instruction.set(
            kernel,
            query,
            keys.data_ptr() + start * key_bytes,
            values.data_ptr() + start * value_bytes,
            *terms,
            no_mask if mask is None else mask.data_ptr(),
            summary,
            result,
            0,  # no stats
        )

    def _launch(self, span: Span, mask: Tensor | None) -> tuple[Any, ...]:
        keys, values = (x[:, :, span.start : span.stop] for x in span[:2])
        call = self.formula.call({"q": self.query, "k": keys, "v": values} | self._terms(), mask)
        site = launch.parse(call.program, Site)
        kernel = tape.attention(unscaled(site), bind(site, call.tensors, call.ints))
        summary = substitute.open_summary(call).data_ptr() if mask is None else 0
        steps = (x.stride(2) * x.itemsize for x in span[:2])
        return kernel, call.tensors[-1].data_ptr(), summary, *steps

    def _terms(self) -> dict[str, Tensor]:
        sinks = self.sinks() if isinstance(self.sinks, Weight) else self.sinks
        return {} if sinks is None else {"s_aux": sinks}


class AttendOnSdpa(Attend):
    """The same where PyTorch's kernel is preferred."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        # The instruction holds no `self`, which would make a cycle.
        bound: list[Any] = []
        query, result, scale = self.query, self.result, self.formula.scale

        def run() -> None:
            (keys, values, start, stop), mask = bound.pop()
            keys, values = keys[:, :, start:stop], values[:, :, start:stop]
            mask = None if mask is None else mask[..., : stop - start]
            result.copy_(sdpa.attend(query, keys, values, mask, None, False, scale, 0.0))

        self._bound, self.instruction = bound, run

    def bind(self, span: Span, mask: Tensor | None, launches: Launches) -> None:
        self._bound[:] = [(span, mask)]
