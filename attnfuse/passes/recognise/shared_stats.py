"""A row's maximum and sum come free with its attention, so a statistic looks for them there."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find, walk
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing.indices import ORIGIN, Index
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.recognise.reader import Reader
from attnfuse.passes.recognise.weights import KernelWork


class LaunchedStats(NamedTuple):
    launcher: Any
    call: Call
    at: AtenOp  # where the call runs, unless something needs it sooner
    value: Value  # [2, ...]
    dims: list[int | None]  # each one's place among the score's axes


Known = dict[tuple[Any, ...], LaunchedStats]  # by signature


def entries(
    work: KernelWork, reader: Reader, launcher: Any, call: Call, stats: Value, index: Sequence[Expr]
) -> Known:
    if reader.operands.delayed_writes(work.score):
        return {}
    axes = _axes(work)
    dims = [axes.index(axis) if axis in axes else None for axis in index]
    found = LaunchedStats(launcher, call, reader.operands.at, stats, dims)
    return {_signature(work, reader, learns): found for learns in {False, reader.needs_grad}}


def find_stats(work: KernelWork, reader: Reader, known: Known) -> tuple[Any, Expr, Expr] | None:
    """The launcher that has them, and loads of the maximum and the sum."""
    found, at = known.get(_signature(work, reader, reader.needs_grad)), reader.operands.at
    if found is None:
        return None
    if at.time < found.at.time and not (
        at.grad_enabled == found.at.grad_enabled
        and all(_is_ready(value, at.time, found.at.time) for value in found.call.values)
    ):
        return None
    axes = _axes(work)
    point = [ORIGIN if dim is None else reader.space.along(axes[dim]) for dim in found.dims]
    top, total = (
        reader.operands.load(found.value, (Index(offset=n), *point), None) for n in (0, 1)
    )
    return found.launcher, top, total


def _is_ready(value: Value, time: int, until: int) -> bool:
    """Whether it holds at `time` what it holds at `until`."""
    if value.op is not None and value.op.owner is None:  # made by a rewrite
        return all(_is_ready(source, time, until) for source in value.op.inputs)
    return (value.op is None or value.op.time < time) and not value.storage.writes_between(
        time, until
    )


def _roots(work: KernelWork) -> list[Expr]:
    return [work.key, work.score, *([] if work.sink is None else [work.sink])]


def _axes(work: KernelWork) -> list[Expr]:
    return find(Op.AXIS, *_roots(work))


def _signature(work: KernelWork, reader: Reader, learns: bool) -> tuple[Any, ...]:
    """Equal for the same scores, whichever site named their axes, sizes and operands."""
    operands, numbers, nodes = reader.operands, dict[Expr, int](), list[Any]()
    for node in walk(*_roots(work)):
        if node.op == Op.DETACH and not learns:
            numbers[node] = numbers[node.args[0]]
            continue
        meaning: Any = repr(node.value) if node.is_const() else node.value
        if node.op == Op.LOAD:
            value = operands.values[node.value]
            meaning = value, value.storage.version(operands.at.time)
        elif node.op in (Op.AXIS, Op.PARAM):
            meaning = reader.space.params[node.value] if node.op == Op.PARAM else None
        numbers[node] = len(nodes)
        nodes.append((node.op, meaning, *(numbers[arg] for arg in node.args)))
    return work.softmax, learns, *nodes, *(numbers[root] for root in _roots(work))
