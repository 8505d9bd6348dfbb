"""The indices that a launch verifies before it writes anything."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from attnfuse.errors import IndexOutOfRange
from attnfuse.ir.build import all_of
from attnfuse.ir.expr import Expr, apply, const, where
from attnfuse.ir.integers import intervals, is_size, value_of
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Program, Site
from attnfuse.ir.traversal import find, walk

_ANY_DIVISOR = const(2**63 - 1)


def nonzero(divisor: Expr) -> Expr:
    """The same integer, checked as an index is."""
    size = apply(Op.CHECKED, apply(Op.ABS, divisor) - 1, _ANY_DIVISOR) + 1
    return where(divisor < 0, -size, size)


@dataclass(frozen=True)
class Check:
    node: Expr  # checked(index, size), which must change nothing at any point of its axes
    counts: dict[Expr, Expr]  # by axis; what lies past a ragged batch's count is exempt

    @property
    def index(self) -> Expr:
        return self.node.args[0]

    @property
    def fails(self) -> Expr:
        counted = all_of(axis < count for axis, count in self.counts.items())
        return counted & ((self.index < 0) | (self.index >= self.node.args[1]))


@lru_cache(maxsize=1024)
def checks(program: Program) -> tuple[Check, ...]:
    """Those that intervals cannot prove."""
    found, counts = find(Op.CHECKED, *program.expressions), {}
    if isinstance(program, Site):
        pairs = zip((program.key, *program.rows[:1]), (program.key_count, program.query_count))
        counts = {axis: count for axis, count in pairs if count is not None}
    known = intervals(found)
    return tuple(
        Check(node, {axis: count for axis, count in counts.items() if axis in node.axes})
        for node in found
        if known[node.args[0]][0] < 0 or known[node.args[0]][1] >= known[node.args[1]][0]
    )


def index_error(check: Expr, ints: Sequence[int], index: int | None = None) -> IndexOutOfRange:
    """The error for a `checked` node that fails, naming the tensors that hold the index."""
    outermost = walk(check.args[0], stop=lambda node: node.op == Op.LOAD)
    names = dict.fromkeys(node.value.name for node in outermost if node.op == Op.LOAD)
    source = f" in {' or '.join(names)}" if names else ""
    size = check.args[1]
    if size is _ANY_DIVISOR:
        return IndexOutOfRange(f"attnfuse: ZeroDivisionError: an integer divisor{source} is zero")
    bound = f" for size {value_of(size, ints)}" if is_size(size) else ""
    shown = "an index" if index is None else f"index {index}"
    return IndexOutOfRange(f"attnfuse: {shown}{source} is out of range{bound}")
