"""A statistic of a site's scores joins the site's pass over them, and then reads its stats."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from attnfuse.ir.expr import Expr
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find, walk
from attnfuse.passes.capture.trace import AtenOp, Value
from attnfuse.passes.indexing.indices import ORIGIN, Index
from attnfuse.passes.recognise.operands import Call
from attnfuse.passes.recognise.reader import Reader
from attnfuse.passes.recognise.weights import KernelWork

Signature = tuple[Any, ...]


class LaunchedStats(NamedTuple):
    launcher: Any
    call: Call
    at: AtenOp  # where the call runs, unless something needs it sooner
    value: Value  # [stats, ...]
    dims: list[int | None]  # each one's place among the score's axes


@dataclass
class SharedStats:
    launched: dict[Signature, LaunchedStats] = field(default_factory=dict)
    # What statistics have asked for: names of stats, and a pass whose scores others can repeat.
    wanted: dict[Signature, set[str]] = field(default_factory=dict)
    same_bits: set[Signature] = field(default_factory=set)

    def ask(self, work: KernelWork, reader: Reader, names: set[str], same_bits: bool) -> None:
        signature = _signature(work, reader, reader.needs_grad)
        self.wanted.setdefault(signature, set()).update(names)
        self.same_bits |= {signature} if same_bits else set()

    def asked_of(self, work: KernelWork, reader: Reader) -> tuple[set[str], bool]:
        served = _served(work, reader) if self.wanted else set()
        names = {name for signature in served for name in self.wanted.get(signature, ())}
        return names, not served.isdisjoint(self.same_bits)


def entries(
    work: KernelWork, reader: Reader, launcher: Any, call: Call, stats: Value, index: Sequence[Expr]
) -> dict[Signature, LaunchedStats]:
    if reader.operands.delayed_writes(work.score):
        return {}
    axes = _axes(work)
    dims = [axes.index(axis) if axis in axes else None for axis in index]
    found = LaunchedStats(launcher, call, reader.operands.at, stats, dims)
    return dict.fromkeys(_served(work, reader), found)


def find_stats(
    work: KernelWork, reader: Reader, launched: dict[Signature, LaunchedStats]
) -> tuple[LaunchedStats, dict[str, Expr]] | None:
    """The call that has them, and a load of each."""
    found, at = launched.get(_signature(work, reader, reader.needs_grad)), reader.operands.at
    if found is None:
        return None
    if at.time < found.at.time and not (
        at.grad_enabled == found.at.grad_enabled
        and all(_is_ready(value, at.time, found.at.time) for value in found.call.values)
    ):
        return None
    axes = _axes(work)
    point = [ORIGIN if dim is None else reader.space.along(axes[dim]) for dim in found.dims]
    return found, {
        name: reader.operands.load(found.value, (Index(offset=n), *point), None)
        for n, name in enumerate(found.call.program.reducer.stats)
    }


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


def _served(work: KernelWork, reader: Reader) -> set[Signature]:
    """A pass with gradients also serves a statistic that needs none."""
    return {_signature(work, reader, learns) for learns in {False, reader.needs_grad}}


def _signature(work: KernelWork, reader: Reader, learns: bool) -> Signature:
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
    return work.reduction, learns, *nodes, *(numbers[root] for root in _roots(work))
