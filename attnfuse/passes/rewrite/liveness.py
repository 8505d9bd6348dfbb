"""Which ops still matter once some values are computed another way."""

from collections.abc import Mapping

import torch

from attnfuse.passes.capture.trace import OPAQUE, AtenOp, Storage, Trace, Value, values_in

# An op, or values for the first outputs of the one that is replaced, or nothing.
StandIn = AtenOp | Value | tuple[Value, ...] | None


class Liveness:
    def __init__(self, trace: Trace, replacements: Mapping[AtenOp, StandIn]) -> None:
        self.ops: set[AtenOp] = set()
        self.replaced = set(replacements)
        self.needed_by: dict[Value, AtenOp] = {}
        self._storages: set[Storage] = set()
        for op in reversed(trace.ops):
            if self._matters(op):
                self.ops.add(op)
                stand_in = replacements.get(op, op)
                if isinstance(stand_in, AtenOp):
                    self._need(stand_in.inputs + stand_in.bypassed, op)
                else:
                    self._need(values_in(stand_in), op)

    def reader_of(self, value: Value) -> AtenOp:
        """The op that a needed value ends up in, past any views."""
        op = self.needed_by[value]
        later = [output for output in op.outputs if output in self.needed_by]
        passes_on = op.is_view and later and op not in self.replaced
        return self.reader_of(later[0]) if passes_on else op

    def _matters(self, op: AtenOp) -> bool:
        if op.name == OPAQUE or not (op.outputs or op.written):
            return True
        if "::" in op.name and torch.Tag.nondeterministic_seeded not in op.target.tags:
            return True  # another library's op may have effects that its schema hides
        written = (value.storage for value in op.written)
        return any(value in self.needed_by for value in op.outputs) or any(
            storage.escapes or storage in self._storages for storage in written
        )

    def _need(self, values: list[Value], by: AtenOp) -> None:
        pending = list(values)
        while pending:
            value = pending.pop()
            if value not in self.needed_by:
                self.needed_by[value] = by
                self._storages.add(value.storage)
                if value.op is not None and value.op.owner is None:  # made by a rewrite
                    pending += value.op.inputs
