"""From a body to the text of its program, and the call that runs it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import symints
from attnfuse.ir import blocks
from attnfuse.ir.blocks import Blocks, Mask, Operation, Result, Slot
from attnfuse.passes.blocks.axes import FACTORIES, RESHAPES, Place, result_of
from attnfuse.passes.blocks.body import BlockBody
from attnfuse.passes.blocks.hidden_keys import HiddenKeys
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import AtenOp, Trace, Value, values_in
from attnfuse.passes.indexing.sizes import Size, Sizes, tidy
from attnfuse.passes.reasons import Decline, Reason

_Use = tuple[Value, Place | None, Place | None]  # a tensor, with the places of its rows and keys
_NAMED = (torch.dtype, torch.layout, torch.memory_format)


class Writer:
    def __init__(self, sizes: Sizes, body: BlockBody, hidden: HiddenKeys | None) -> None:
        self.sizes, self.body, self.hidden = sizes, body, hidden
        self.made = {value for op in body.ops for value in op.outputs}
        self.inputs = list(
            dict.fromkeys(u for op in body.ops for u in self._uses(op) if u[0] not in self.made)
        )
        self.ints: list[Size] = []
        self.steps: list[Operation] = []
        self.count = len(self.inputs)  # of the tensors so far
        self.numbers: dict[Value | _Use, int] = {}
        for number, use in enumerate(self.inputs):
            self.numbers[use] = number if self._is_whole(*use[:2]) else self._reshaped(number, use)
        for op in body.ops:
            self._write(op)

    def call(
        self, trace: Trace, kept: Callable[[Value], Value], block_bytes: int, compiles: bool
    ) -> list[Value]:
        """The results. `kept` gives a tensor that backward may read in the place of an input."""
        body = self.body
        results = [self._result(value) for value in body.results]
        largest = max(
            (value for op in body.ops for value in op.outputs if value.parent is None),
            key=lambda value: math.prod(self.sizes.examples(value.sizes)) * value.dtype.itemsize,
        )
        rows = body.place_of(largest)
        per_row: Size = self.sizes.quotient(self._elements(largest), rows.extent) if rows else 1
        masks = [
            Mask(self._number(op, n), keys.dim, self._literal(hiding))
            for op, n, hiding in (self.hidden.hiding if self.hidden else ())
            if (keys := self._uses(op)[n][2]) is not None
        ]
        program = Blocks(
            [self._slot(*use) for use in self.inputs],
            self.steps,
            results,
            self._int(per_row * largest.dtype.itemsize),
            block_bytes,
            sorted(masks, key=repr),
            [],
        )
        ints = [self.sizes.symint(size) for size in self.ints]

        def run(*tensors: Tensor) -> list[Tensor]:
            given = [self._with_plain_rows(x, use[1]) for x, use in zip(tensors, self.inputs)]
            found = torch.ops.attnfuse.blocks(blocks.dumps(program), given, ints, compiles)
            return [x.view(value.sizes) for x, value in zip(found, body.results)]

        return derive(trace, run, *(kept(use[0]) for use in self.inputs))

    def _uses(self, op: AtenOp) -> list[_Use]:
        crossing = self.hidden and self.hidden.places.get(op)
        keys = crossing.inputs if crossing else [None] * len(op.inputs)
        return list(zip(op.inputs, self.body.places[op].inputs, keys))

    def _use_of_result(self, op: AtenOp) -> _Use:
        crossing = self.hidden and self.hidden.places.get(op)
        return result_of(op), self.body.places[op].result, crossing.result if crossing else None

    def _number(self, op: AtenOp, position: int) -> int:
        use = self._uses(op)[position]
        return self.numbers[use[0] if use[0] in self.made else use]

    def _write(self, op: AtenOp) -> None:
        rows, result = self.body.places[op].result, self._use_of_result(op)
        if op.name in RESHAPES:
            self.numbers[result[0]] = self._reshaped(self._number(op, 0), result)
        elif (
            rows is not None
            and op.name == "slice"
            and op.named["dim"] % len(result[0].sizes) == rows.dim
        ):
            self.numbers[result[0]] = self._number(op, 0)  # its inputs have been sliced
        else:
            tensors = (("tensor", self._number(op, n)) for n in range(len(op.inputs)))
            args = [self._literal(arg, tensors) for arg in op.args]
            kwargs = {name: self._literal(arg, tensors) for name, arg in op.kwargs.items()}
            if op.name in (*FACTORIES, "expand"):
                args[op.name == "expand"] = self._shape(*result)
            results = values_in(op.result)
            first = self._add(
                Operation(str(op.target).removeprefix("aten."), args, kwargs, len(results))
            )
            self.numbers |= {value: first + n for n, value in enumerate(results)}

    def _add(self, step: Operation) -> int:
        self.steps.append(step)
        self.count += step.results
        return self.count - step.results

    def _reshaped(self, number: int, like: _Use) -> int:
        return self._add(
            Operation("reshape.default", [("tensor", number), self._shape(*like)], {}, 1)
        )

    def _shape(self, value: Value, rows: Place | None, keys: Place | None) -> list[Any]:
        """In one block."""
        shape: list[Any] = [[size] for size in self.sizes.shape(value)]
        for name, place in (("rows", rows), ("keys", keys)):
            if place is not None:
                shape[place.dim][0] = self.sizes.quotient(shape[place.dim][0], place.extent)
                shape[place.dim].append(name)
        return [("size", self._int(n), *names) if names else self._int(n) for n, *names in shape]

    def _int(self, size: Size) -> Any:
        size = tidy(size)
        if not isinstance(size, int) and size not in self.ints:
            self.ints.append(size)
        return size if isinstance(size, int) else ("int", self.ints.index(size))

    def _literal(self, arg: Any, tensors: Any = None) -> Any:
        if isinstance(arg, Value):
            return next(tensors)
        if isinstance(arg, list | tuple):
            return [self._literal(item, tensors) for item in arg]
        if isinstance(arg, torch.SymInt):
            return self._int(self.sizes.of(arg))
        if isinstance(arg, _NAMED):
            return "torch", str(arg).removeprefix("torch.")
        if isinstance(arg, torch.device):
            return "device", str(arg)
        arg = symints.symbolic(arg)
        if not isinstance(arg, bool | int | float | str | None):
            raise Decline(Reason.ODD_ARGUMENT, "an operator", type(arg).__name__)
        return ("float", str(arg)) if isinstance(arg, float) and not math.isfinite(arg) else arg

    def _is_whole(self, value: Value, rows: Place | None) -> bool:
        """Whether the rows have a dimension to themselves, if it has any."""
        return rows is None or self.sizes.same(self.sizes.shape(value)[rows.dim], rows.extent)

    def _apart(self, value: Value, rows: Place | None, length: Any) -> list[Any]:
        """Its shape, with a dimension of this length for the rows alone."""
        shape = list(self.sizes.shape(value))
        if rows is not None:
            outer = self.sizes.quotient(shape[rows.dim], tidy(rows.extent * rows.inner))
            parts = [length] if self._is_whole(value, rows) else [outer, length, rows.inner]
            shape[rows.dim : rows.dim + 1] = parts
        return shape

    def _slot(self, value: Value, rows: Place | None, keys: Place | None) -> Slot:
        more = not self._is_whole(value, rows)
        is_later = rows is not None and keys is not None and keys.dim > rows.dim
        return Slot(rows and rows.dim + more, keys and keys.dim + 2 * (more and is_later))

    def _with_plain_rows(self, x: Tensor, rows: Place | None) -> Tensor:
        if rows is None:
            return x
        symint, dim = self.sizes.symint, rows.dim
        if not self.sizes.same(self.sizes.of(x.shape[dim]), rows.extent):
            x, dim = x.unflatten(dim, (-1, symint(rows.extent), symint(rows.inner))), dim + 1
        is_all = rows.offset == 0 and rows.extent == self.body.rows
        return x if is_all else x.narrow(dim, symint(rows.offset), symint(self.body.rows))

    def _result(self, value: Value) -> Result:
        assert value.op is not None
        _, rows, keys = self._use_of_result(value.op)
        number = self.numbers[value]
        if rows is not None and not self._is_whole(value, rows):
            shape = [self._int(size) for size in self._apart(value, rows, 0)]
            shape[rows.dim + 1] = "size", 1, "rows"
            number = self._add(Operation("reshape.default", [("tensor", number), shape], {}, 1))
        shape = [self._int(size) for size in self._apart(value, rows, self.body.rows)]
        dtype, merge = str(value.dtype).removeprefix("torch."), self.body.merges.get(value, "sum")
        return Result(
            self._slot(value, rows, keys), number, shape, dtype, merge, self._sources(value)
        )

    def _sources(self, result: Value) -> list[int]:
        """A write counts for all of its storage."""
        reached, found = {result} if result.dtype.is_floating_point else set(), set[int]()
        for op in reversed(self.body.ops):
            storages = {value.storage for value in reached}
            writes = any(value.storage in storages for value in op.written)
            if (writes or not reached.isdisjoint(op.outputs)) and not _has_no_slope(op):
                floats = [use for use in self._uses(op) if use[0].dtype.is_floating_point]
                reached.update(use[0] for use in floats)
                found.update(self.inputs.index(use) for use in floats if use in self.inputs)
        return sorted(found)

    def _elements(self, value: Value) -> Size:
        return tidy(math.prod(self.sizes.shape(value)))


def _has_no_slope(op: AtenOp) -> bool:
    return op.name == "detach" or op.name.endswith("_like")
