"""Backward reads nothing that eager would have let the user overwrite.

    out = attend(q, k, v, mask)    ->  out = snapshot(attention(q, k, v, snapshot(mask)))
    mask.zero_(); out += residual

A fused backward reads every operand and the result. Eager's reads the weights in their place, so
the mask may be refilled and the result edited. Whatever could be is copied, unless eager saves it
too. Inductor cannot see into `snapshot`, where it would drop a clone.
"""

import math
from functools import cached_property

from attnfuse.compat import dispatch
from attnfuse.compat.autograd import saved_by
from attnfuse.compat.faults.dropped_copies import droppable
from attnfuse.passes.capture.trace import OPAQUE, PRODUCTS, AtenOp, Storage, Trace, Value
from attnfuse.passes.indexing.sizes import Sizes

_REACH = 64  # steps of eager's backward. To miss a tensor that it saves only costs a copy.


class Exposure:
    """Which storages code outside the graph may get hold of."""

    def __init__(self, trace: Trace, sizes: Sizes) -> None:
        self.trace, self.sizes = trace, sizes

    def elements(self, value: Value) -> int:
        """In the call being compiled."""
        return math.prod(self.sizes.examples(value.sizes))

    @cached_property
    def through_results(self) -> set[Storage]:
        """Inductor may return an op's argument as its result, where the op changes nothing. Only
        a product, a cast or another size rules that out."""
        found: set[Storage] = set()
        for op in reversed(self.trace.ops):
            if not (op.is_view or op.name == OPAQUE or op.name in PRODUCTS):
                for result in op.outputs + op.written:
                    if result.storage.escapes or result.storage in found:
                        found.update(v.storage for v in op.inputs if self._is_alike(v, result))
        return found

    def _is_alike(self, value: Value, result: Value) -> bool:
        same = value.dtype == result.dtype and self.elements(value) == self.elements(result)
        return same and not (value.storage.escapes or value.storage is result.storage)


class Saved:
    """What must be copied for the backward of a site that runs in the place of the op `at`."""

    def __init__(self, exposure: Exposure, at: AtenOp) -> None:
        self.exposure, self.trace, self.at = exposure, exposure.trace, at

    def result_is_at_risk(self, result: Value) -> bool:
        storage = result.storage
        return bool(storage.writes) or storage.escapes or storage in self.exposure.through_results

    def is_at_risk(self, operand: Value) -> bool:
        storage, maker = operand.storage, operand.root.op
        if storage.version(self.at.time) < len(storage.writes):
            return True
        if storage in self.exposure.through_results:
            return True
        if storage.is_input and self.trace.is_replayed:  # eager's backward reads it again too
            return False
        if storage.escapes and storage not in self._saved_by_eager:
            return True
        source = None if maker is None else _copied_by(maker)
        return source is not None and (
            self.is_at_risk(source) or bool(source.storage.writes_between(maker.time, self.at.time))  # type: ignore[union-attr]
        )

    @cached_property
    def _saved_by_eager(self) -> set[Storage | None]:
        """Dynamo's examples carry the autograd graph that eager would build."""
        assert self.at.owner is not None
        results = dispatch.tensors_in(self.at.owner.meta.get("example_value"))
        saved = (tensor for result in results[:1] for tensor in saved_by(result, _REACH))
        plain = filter(dispatch.is_plain_fake, saved)
        return {self.trace.storages.get(dispatch.storage_id(tensor)) for tensor in plain}


def _copied_by(op: AtenOp) -> Value | None:
    """The tensor that Inductor may use in the place of this op's result."""
    is_alike = len(op.inputs) == len(op.outputs) == 1 and op.inputs[0].dtype == op.outputs[0].dtype
    return op.inputs[0] if is_alike and op.name in droppable() else None
