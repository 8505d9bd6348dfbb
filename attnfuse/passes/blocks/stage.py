"""One pass over the blocks, which gives some of the small results of a large product."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat import dispatch, symints
from attnfuse.passes.blocks import spellings
from attnfuse.passes.blocks.axes import has_rule, is_elementwise, result_of
from attnfuse.passes.blocks.body import BlockBody, along_rows, carried
from attnfuse.passes.blocks.hidden_keys import hidden_keys
from attnfuse.passes.blocks.scores import Pair, readers_in, spread
from attnfuse.passes.blocks.writer import Writer
from attnfuse.passes.capture.record import derive, derive_with_ops, seed_for
from attnfuse.passes.capture.trace import OPAQUE, AtenOp, Value, map_tree, values_in
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.saved import Exposure, Saved

_FURTHEST = 16  # operators that may move up, to have an input ready in time


@dataclass(frozen=True)
class BlockSettings:
    large: Callable[[torch.device], int]  # the bytes of scores from which on blocks are used
    compiles: bool  # whether Inductor compiles a block
    may_guard: bool = True


class BlockPass:
    """`ends` are the ops whose results it gives, in order. Raises Decline."""

    def __init__(
        self, exposure: Exposure, pairs: Mapping[Value, Pair], ends: Sequence[AtenOp]
    ) -> None:
        self.exposure, self.trace, self.sizes = exposure, exposure.trace, exposure.sizes
        self.pairs, self.ends, self.skips_keys = pairs, list(ends), False
        self.ops = self._needed_ops()
        self.roots = [op for op in ends if any(map(self._is_read_outside, op.outputs))] or self.ends
        self.at = self.roots[0]  # it runs in the place of this op
        self.learns = any(self._learns(op) for op in self.roots)
        if self.learns and not self.at.grad_enabled:
            raise Decline(Reason.WRITTEN_UNDER_NO_GRAD)
        self.given = [value for op in self.roots for value in self._given_by(op)]
        self._copies: dict[Value, Tensor] = {}
        self._doubled: dict[Value, tuple[int, int]] = {}  # the dimension, and which row is meant
        results, ops = derive_with_ops(self.trace, self._replay)
        known = {self.trace.values[id(x)]: pairs[v] for v, x in self._copies.items() if v in pairs}
        ops = [op for op in ops if op.outputs or op.written]
        self.copied_pairs = spread(self.sizes, known, readers_in(ops))
        self.copied_pairs = {v: pair for v, pair in self.copied_pairs.items() if v.op in ops}
        try:
            self.body, self.side = along_rows(self.sizes, ops, results, self.copied_pairs, 0), 0
        except Decline as first:
            try:
                self.body, self.side = along_rows(self.sizes, ops, results, self.copied_pairs, 1), 1
            except Decline:
                raise first from None

    def replacements(self, settings: BlockSettings) -> dict[AtenOp, tuple[Value, ...]]:
        body: BlockBody = self.body
        keys = carried(self.sizes, body.ops, self.copied_pairs, 1 - self.side)
        # On a GPU, to read a mask for each block would wait for the device.
        on_cpu = result_of(self.at).device.type == "cpu"
        hidden = hidden_keys(self.sizes, body, keys) if on_cpu else None
        writer, self.skips_keys = Writer(self.sizes, body, hidden), hidden is not None
        is_few = isinstance(body.rows, int) and body.rows < 16
        found = writer.call(
            self.trace,
            self._kept,
            settings.large(result_of(self.at).device) // 8,
            settings.compiles and not is_few,
        )
        shaped = {
            value: derive(self.trace, partial(_like, value, self._doubled.get(value)), x)
            for value, x in zip(self.given, found)
        }
        return {op: tuple(shaped[value] for value in self._given_by(op)) for op in self.roots}

    def _needed_ops(self) -> list[AtenOp]:
        """The ends, the large tensors behind them, and whatever leads from one end to another."""
        later = {
            value.storage for op in self.ends for value in op.outputs if value not in self.pairs
        }
        later -= {value.storage for value in self.pairs}
        between = set(self.ends)
        for op in self.trace.ops[self.ends[0].time : self.ends[-1].time]:
            if any(value.op in between or value.storage in later for value in op.inputs):
                between.add(op)
                later.update(v.storage for v in op.outputs + op.written if v not in self.pairs)
        found, pending = set(self.ends), list(self.ends)
        while pending:
            op = pending.pop()
            if not has_rule(op) or spellings.spelling(op, lambda: None) is None:  # type: ignore[arg-type, return-value]
                raise Decline(Reason.NO_RULE, op.describe())
            for value in op.inputs:
                writes = value.storage.writes_between(0, op.time)
                is_large = value in self.pairs and value.op is not None and has_rule(value.op)
                if not is_large and value.op not in between:
                    if not between.isdisjoint(writes):
                        raise Decline(Reason.MAYBE_WRITTEN, writes[0].describe())
                    continue
                is_own = value.root in self.pairs and value.root.op and has_rule(value.root.op)
                is_followed = all(result_of(write) in self.pairs for write in writes)
                if writes and not (is_large and (is_followed or not is_own)):
                    raise Decline(Reason.MAYBE_WRITTEN, writes[0].describe())
                earlier = {value.op, *(writes if is_own else ())} - found
                found |= earlier  # type: ignore[arg-type]
                pending += earlier  # type: ignore[arg-type]
        return sorted(found, key=lambda op: op.time)

    def _is_read_outside(self, value: Value) -> bool:
        def leaves(user: AtenOp) -> bool:
            is_on_the_way = user not in self.ends and result_of(user) not in self.pairs
            return is_on_the_way and any(map(self._is_read_outside, user.outputs))

        return any(user not in self.ops or leaves(user) for user in value.users)

    def _given_by(self, op: AtenOp) -> list[Value]:
        wanted = [n for n, value in enumerate(op.outputs) if self._is_read_outside(value)]
        return op.outputs[: max(wanted, default=0) + 1]

    def _learns(self, op: AtenOp) -> bool:
        return op.grad_enabled and result_of(op).storage.requires_grad

    def _replay(self) -> list[Tensor]:
        for op in self.ops:
            self._copy(op, _FURTHEST)
        return [self._copies[value] for value in self.given]

    def _copy(self, op: AtenOp, reach: int) -> None:
        is_cut = self.at.grad_enabled and not op.grad_enabled
        if op.written and is_cut:
            raise Decline(Reason.WRITTEN_UNDER_NO_GRAD)
        args, kwargs = map_tree((op.args, op.kwargs), Value, partial(self._tensor, op, reach))
        args = [self._number(op, n, arg) for n, arg in enumerate(args)]
        call: Any = spellings.spelling(op, lambda: seed_for(self.trace, op))
        is_last = op in self.roots and not any(u in self.ops for v in op.outputs for u in v.users)
        if is_last and op.name in ("sum", "mean") and result_of(op).dtype.is_floating_point:
            call = partial(_in_float32, op)
        elif is_last and op.name in ("select", "slice"):
            call = self._two_rows(op) or call
        for value, copy in zip(values_in(op.result), dispatch.tensors_in(call(*args, **kwargs))):
            self._copies[value] = copy.detach() if is_cut else copy

    def _two_rows(self, op: AtenOp) -> Callable[..., Tensor] | None:
        """A single row would be taken for a dimension that broadcasts."""
        shape, dim = self.sizes.shape(op.args[0]), op.named["dim"] % len(op.args[0].sizes)
        if shape[dim] == 1 or (op.name == "slice" and self.sizes.shape(result_of(op))[dim] != 1):
            return None
        row = self.sizes.of(op.named.get("index", op.named.get("start")) or 0)
        row += shape[dim] if self.sizes.is_negative(row) else 0
        is_second = self.sizes.is_positive(row)
        self._doubled[result_of(op)] = dim, int(is_second)
        return lambda x, *unused: x.narrow(dim, self.sizes.symint(row - int(is_second)), 2)

    def _tensor(self, reader: AtenOp, reach: int, value: Value) -> Tensor:
        """An argument. One that the graph makes only later is computed again, in time."""
        start, stop = sorted((reader.time, self.at.time))
        is_inside = value in self._copies and value.root.op in self.ops
        if not is_inside and (writes := value.storage.writes_between(start, stop + 1)):
            raise Decline(Reason.INPUT_OVERWRITTEN, writes[0].describe())
        maker = value.op
        if value not in self._copies and maker is not None and maker.time >= self.at.time:
            is_pure = (
                maker.name != OPAQUE and "::" not in maker.name and not spellings.is_random(maker)
            )
            is_pure &= not (maker.written or (value.root.op is maker and value.storage.writes))
            if reach == 0 or not is_pure or (self._learns(maker) and not self.at.grad_enabled):
                raise Decline(Reason.INPUT_OVERWRITTEN, maker.describe())
            self._copy(maker, reach - 1)
        return self._copies.get(value, value.fake)

    def _number(self, op: AtenOp, position: int, arg: Any) -> Any:
        """A float that varies between calls, such as `d ** -0.5`, becomes an input."""
        if not isinstance(arg, torch.SymFloat) or isinstance(symints.symbolic(arg), float):
            return arg
        if is_elementwise(op) and dispatch.takes_a_tensor(op.target, position):
            return torch.ones((), dtype=torch.float64, device=result_of(op).device) * arg  # type: ignore[operator]
        return arg

    def _kept(self, value: Value) -> Value:
        """A copy, if it could change before backward reads it."""
        if not (self.learns and Saved(self.exposure, self.at).is_at_risk(value)):
            return value
        key = torch.ops.attnfuse.snapshot, value, self.at
        if key not in self.trace.shared:
            self.trace.shared[key] = derive(self.trace, *key[:2])
        return self.trace.shared[key]


def _in_float32(op: AtenOp, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """A sum or a mean whose blocks can be added without rounding each."""
    x = x.to(torch.promote_types(result_of(op).dtype, torch.float32))
    x = x / (x.numel() // result_of(op).fake.numel()) if op.name == "mean" else x
    return x.sum(op.named.get("dim"), op.named.get("keepdim", False))


def _like(value: Value, row: tuple[int, int] | None, x: Tensor) -> Tensor:
    """With its dtype and strides, and no view."""
    x = x if row is None else x.select(*row).reshape(value.sizes)
    order = value.memory_order()
    x = x.permute(order).to(value.dtype, memory_format=torch.contiguous_format, copy=True)
    return x if order == sorted(order) else x.permute([*map(order.index, sorted(order))]).clone()
