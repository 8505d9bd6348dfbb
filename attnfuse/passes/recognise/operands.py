"""The tensors and sizes that a program takes from the graph, and the call that passes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from attnfuse.errors import IndexOutOfRange, ProgramError
from attnfuse.ir import build, text
from attnfuse.ir.bounds import check_bounds
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import DTYPE_NAMES, Expr, Operand
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Program
from attnfuse.ir.traversal import find, rewrite, walk
from attnfuse.passes.capture.record import derive
from attnfuse.passes.capture.trace import OPAQUE, AtenOp, Trace, Value
from attnfuse.passes.indexing import views
from attnfuse.passes.indexing.indices import Index, Point, Space
from attnfuse.passes.indexing.sizes import Size, Sizes
from attnfuse.passes.reasons import Decline, Reason
from attnfuse.passes.recognise.saved import Saved


@dataclass(frozen=True)
class Call:
    text: str
    values: tuple[Value, ...]
    ints: tuple[Size, ...]

    @property
    def program(self) -> Any:
        return text.loads(self.text)

    def example(self, sizes: Sizes) -> tuple[Any, Any, Any, torch.device]:
        """The ints, shapes, strides and device of the call being compiled."""
        shapes = tuple(sizes.examples(value.sizes) for value in self.values)
        strides = tuple(sizes.examples(value.strides) for value in self.values)
        return sizes.examples(self.ints), shapes, strides, self.values[0].device


class Operands:
    """The leaves of one program, which will run in the place of the op `at`."""

    def __init__(
        self,
        trace: Trace,
        space: Space,
        at: AtenOp,
        device: torch.device,
        saved: Saved | None = None,
    ) -> None:
        self.trace, self.space, self.at, self.device = trace, space, at, device
        self.saved = saved  # None unless the program has a backward
        self.values: dict[Operand, Value] = {}
        self.delays: dict[Operand, list[AtenOp]] = {}  # writes that must wait for the program

    def load(self, value: Value, point: Point, time: int | None, may_delay: bool = False) -> Expr:
        """An element of `value` as it was at `time`; None for a value that a rewrite made."""
        if value.dtype not in DTYPE_NAMES:
            raise Decline(Reason.UNREADABLE_DTYPE, value.dtype)
        writes = [] if time is None else value.storage.writes_between(time, self.at.time)
        writes = [op for op in writes if not views.misses(self.space, op, value, point)]
        # Backward would read what a delayed write has left.
        if writes and not (may_delay and self.saved is None and self._can_wait(writes)):
            raise Decline(Reason.INPUT_OVERWRITTEN, writes[0].describe())
        value, point = views.as_written(self.space, value, point)
        if value.device != self.device:
            if value.sizes:
                raise Decline(Reason.TWO_DEVICES)
            value = self.shared(Tensor.to, value, self.device)
        operand = next((o for o, known in self.values.items() if known is value), None)
        operand = operand or Operand(f"t{len(self.values)}", value.dtype)
        self.values[operand] = value
        self.delays.setdefault(operand, []).extend(writes)
        shape = self.space.sizes.shape(value)
        return build.load(operand, *map(self._provable, point, shape))

    def kept(self, operand: Operand, is_fixed: bool = False) -> Value:
        """The operand's tensor, or a copy if it could change before backward reads it. One that
        `is_fixed` gets no gradient, which an optimiser tells from a gradient of zero."""
        value = self.values[operand]
        is_recorded = self.at.grad_enabled and value.storage.requires_grad
        if self.saved is None:  # reading may have passed through `no_grad` to a learnt tensor
            is_fixed = True
        elif self.saved.is_at_risk(value):
            value = self.shared(torch.ops.attnfuse.snapshot, value)
        return self.shared(Tensor.detach, value) if is_recorded and is_fixed else value

    def is_learnt(self, x: Expr) -> bool:
        """Whether a gradient may be wanted for a tensor that `x` loads."""
        sources = (self.values[node.value] for node in find(Op.LOAD, x))
        return self.saved is not None and any(v.storage.requires_grad for v in sources)

    def steady(self, value: Value, time: int) -> Value:
        """`value`, once it is known to hold at the program what it held at `time`."""
        if value.storage.writes_between(time, self.at.time):
            raise Decline(Reason.INDEX_OVERWRITTEN)
        return value

    def shared(self, compute: Callable[..., Any], *args: Any, key: Any = None) -> Any:
        """`derive`, done once for all the sites that ask for the same thing."""
        values = [arg for arg in args if isinstance(arg, Value)]
        versions = [value.storage.version(self.at.time) for value in values]
        names = [arg if isinstance(arg, Value) else str(arg) for arg in args]
        key = (key or compute, *names, *versions, self.at.grad_enabled)
        if key not in self.trace.shared:
            self.trace.shared[key] = derive(self.trace, compute, *args)
        return self.trace.shared[key]

    def tabulate(self, x: Expr, axes: Sequence[Expr], expand: bool = True) -> Value:
        """A tensor of `x` with one dimension for each axis, computed by PyTorch's own operators."""
        operands = list(dict.fromkeys(node.value for node in find(Op.LOAD, x)))
        values = list(map(self.kept, operands))
        ints = [self.space.sizes.symint(size) for size in self.space.params]

        def compute(*tensors: Tensor) -> Tensor:
            # A gather's backward sums in the dtype of its source, which half precision would spoil.
            wide = [t.float() if v.storage.requires_grad else t for t, v in zip(tensors, values)]
            at = _RaisingEvaluator(axes, dict(zip(operands, wide)), ints, self.device)
            return at(x).expand(at.shape(axes)) if expand else at(x)

        used = [(n, self.space.params[n.value]) for n in find(Op.PARAM, x, *axes)]
        return self.shared(compute, *values, key=(x, *axes, *used, expand))

    def delayed_writes(self, *roots: Expr) -> list[AtenOp]:
        return [op for node in find(Op.LOAD, *roots) for op in self.delays[node.value]]

    def call(self, program: Program, names: dict[Operand | str, str]) -> Call:
        """Number the operands and sizes in order of use, so that equal layers get equal text.

        `names` gives axes their names and operands a stem; named operands come first.
        """
        used = dict.fromkeys(node.value for node in find(Op.LOAD, *program.expressions))
        renamed: dict[Operand, Operand] = {}
        stems: list[str] = []
        named = [name for name in names if isinstance(name, Operand) and name in used]
        for operand in dict.fromkeys([*named, *used]):
            stem = names.get(operand) or _stem(self.values[operand])
            renamed[operand] = Operand(f"{stem}{stems.count(stem) or ''}", operand.dtype)
            stems.append(stem)
        params = [node.value for node in find(Op.PARAM, *program.expressions)]

        def rename(node: Expr) -> Expr | None:
            if node.op == Op.LOAD:
                return build.load(renamed[node.value], *node.args)
            if node.op == Op.AXIS:
                return build.axis(names.get(node.value, node.value), node.size)
            return build.param(params.index(node.value)) if node.op == Op.PARAM else None

        closed = replace(
            program.map(lambda x: rewrite(x, rename)), operands=tuple(renamed.values())
        )
        fixed = used.keys() - _differentiated(program)
        values = tuple(self.kept(operand, operand in fixed) for operand in renamed)
        ints, sizes = tuple(self.space.params[n] for n in params), self.space.sizes
        try:  # what a launch would refuse must be declined now
            source = text.dumps(closed)
            shapes = [sizes.examples(value.sizes) for value in values]
            check_bounds(text.loads(source), shapes, sizes.examples(ints))
        except (ProgramError, IndexOutOfRange) as error:
            raise Decline(Reason.BEYOND_KERNELS, error) from None
        return Call(source, values, ints)

    def _provable(self, index: Index, size: Size) -> Expr:
        """A launch bounds each index by intervals, which overshoot for related variables."""
        if len(index.terms) > 1 and any(variable.op != Op.AXIS for variable, _ in index.terms):
            index = self.space.clamp(index, size)
        return self.space.expr(index)

    def _can_wait(self, writes: list[AtenOp]) -> bool:
        """Whether these writes give the same results if they run just after the program."""
        start, stop = writes[0].time, self.at.time + 1
        for op in writes:
            storages = {value.storage for value in op.written}
            if op.name == OPAQUE or op.outputs or len(storages) > 1:
                return False
            (target,) = storages
            if op.grad_enabled != self.at.grad_enabled and any(
                value.storage.requires_grad for value in op.inputs
            ):
                return False
            readers = [r for r in target.reads if start <= r.time < stop and self._meet(op, r)]
            sources = [value.storage for value in op.inputs if value.storage is not target]
            if any(reader not in writes for reader in readers) or target.requires_grad:
                return False
            if any(source.writes_between(op.time, stop) for source in sources):
                return False
        return True

    def _meet(self, write: AtenOp, reader: AtenOp) -> bool:
        shared = (v for v in reader.inputs if v.storage is write.written[0].storage)
        return not all(views.is_apart(self.space.sizes, write, view) for view in shared)


def _differentiated(program: Program) -> set[Operand]:
    """The operands that it uses other than detached, or in a comparison."""
    nodes = walk(*program.expressions, stop=lambda n: n.op == Op.DETACH or n.kind != "float")
    return {node.value for node in nodes if node.op == Op.LOAD}


def _stem(value: Value) -> str:
    if value.dtype == torch.bool:
        return "mask"
    return "index" if not value.dtype.is_floating_point else "bias" if value.sizes else "scale"


class _RaisingEvaluator(Evaluator):
    def _compute(self, node: Expr) -> Tensor:
        if node.op != Op.CHECKED:
            return super()._compute(node)
        size = node.args[1]
        bound = size.value if size.is_const() else self.ints[size.value]
        return torch.ops.attnfuse.checked_index(self(node.args[0]), bound, "")
