"""Running Python on fake tensors while noting the ATen operations it comes down to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from attnfuse.compat import dispatch
from attnfuse.passes.capture import idioms
from attnfuse.passes.capture.decompositions import DECOMPOSITIONS
from attnfuse.passes.capture.trace import (
    PRODUCTS,
    SOFTMAXES,
    AtenOp,
    Storage,
    Trace,
    Value,
    map_tree,
    values_in,
)


class Recorder(dispatch.DispatchMode):
    def __init__(self, trace: Trace, owner: fx.Node | None, grad_enabled: bool) -> None:
        super().__init__()
        self.trace, self.owner, self.grad_enabled = trace, owner, grad_enabled
        self.ops: list[AtenOp] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "prim" or dispatch.op_name(func).startswith(("sym_", "is_")):
            return func(*args, **kwargs)
        expand = DECOMPOSITIONS.get(dispatch.op_name(func))
        if expand is not None or dispatch.is_composite(func):
            with self:
                result = (expand or func.decompose)(*args, **kwargs)
            if result is not NotImplemented:
                return result
        if dispatch.op_name(func) == "detach" and self._is_from_a_factory(args[0]):
            return args[0]
        traced, named = map_tree((tuple(args), kwargs), Tensor, self.value)
        op = AtenOp(dispatch.op_name(func), func, traced, named, self.owner, self.grad_enabled)
        if self.owner is not None and (result := self._respelled(op)) is not NotImplemented:
            return result
        result = func(*args, **kwargs)
        if dispatch.mutates(func):
            formals = dispatch.arguments(func, op.args, op.kwargs)
            op.written = values_in([actual for _, actual, is_written in formals if is_written])
        op.result = map_tree(result, Tensor, lambda tensor: self._output(op, tensor))
        if self.grad_enabled and any(value.storage.requires_grad for value in op.inputs):
            for value in op.outputs + op.written:
                value.storage.requires_grad |= (
                    value.dtype.is_floating_point or value.dtype.is_complex
                )
        self.ops.append(op)
        return result

    def _is_from_a_factory(self, tensor: Tensor) -> bool:
        """Under a dispatch mode, `torch.zeros` and its like detach their own result."""
        made = self.ops[-1] if self.ops else None
        return made is not None and not made.inputs and made.outputs == [self.value(tensor)]

    def _respelled(self, op: AtenOp) -> Tensor:
        start = len(self.ops)
        with self:
            result = idioms.respell(op)
        for place, part in enumerate(self.ops[start:]):
            is_moved = place == 0 and part.name == op.name  # a reduction that now comes first
            if part.name in (*PRODUCTS, *SOFTMAXES) or is_moved:
                part.bypassed = op.inputs
        return result

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self.trace.values:  # a literal, as in torch.tensor(0.5)
            self.trace.values[id(tensor)] = Value(tensor, Storage())
        return self.trace.values[id(tensor)]

    def _output(self, op: AtenOp, tensor: Tensor) -> Value:
        known = self.trace.values.get(id(tensor))
        if known in op.written and torch.Tag.inplace_view not in op.target.tags:
            return known
        storage = dispatch.storage_id(tensor)
        parent = next((v for v in op.inputs if dispatch.storage_id(v.fake) == storage), None)
        parent = None if op.name == "lift_fresh" else parent
        value = Value(tensor, parent.storage if parent else Storage(), op, parent)
        self.trace.values[id(tensor)] = value
        op.outputs.append(value)
        return value


def derive(trace: Trace, compute: Callable[..., Any], *args: Any) -> Any:
    """Values for a function of Values. Its ops join the graph where something first needs them.

    The function must be free of writes, or return the op itself through `derive_write`.
    """
    return _record(trace, compute, args)[0]


def derive_with_ops(trace: Trace, compute: Callable[[], Any]) -> tuple[Any, list[AtenOp]]:
    """`derive`, and the ops in their order."""
    return _record(trace, compute, ())


def seed_for(trace: Trace, op: AtenOp) -> Value:
    """Of a random op's numbers. It is drawn once, whoever asks and in whichever gradient mode."""
    if op not in trace.shared:
        device = (op.outputs or op.written)[0].device
        with dispatch.real_tensors():  # out of sight of a `derive` that is under way
            trace.shared[op] = derive(trace, lambda: torch.randint(0, 2**62, (), device=device))
    return trace.shared[op]


def derive_write(trace: Trace, compute: Callable[..., Any], *args: Any) -> AtenOp:
    """The last op of a function that ends in a write."""
    return _record(trace, compute, args)[1][-1]


def derive_whole(trace: Trace, target: Any, *args: Value, **kwargs: Any) -> Value:
    """One call of a composite operator, which is left for autograd and the device to take apart."""
    op = AtenOp(dispatch.op_name(target), target, args, kwargs, None, grad_enabled=True)
    with _as_derived(trace):
        result = target(*(value.fake for value in args), **kwargs)
    op.result = trace.values[id(result)] = Value(result, Storage(), op)
    op.outputs.append(op.result)
    return op.result


@contextmanager
def _as_derived(trace: Trace) -> Iterator[None]:
    with dispatch.fake_execution(trace.fake_mode), torch.no_grad():
        for device in dispatch.AUTOCAST_DEVICES:
            torch.set_autocast_enabled(device, False)
        yield


def _record(trace: Trace, compute: Callable[..., Any], args: Any) -> tuple[Any, list[AtenOp]]:
    recorder = Recorder(trace, None, grad_enabled=True)
    fakes = map_tree(args, Value, lambda value: value.fake)
    with _as_derived(trace), recorder:
        result = compute(*fakes)
    return map_tree(result, Tensor, recorder.value), recorder.ops
