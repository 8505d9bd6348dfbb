"""Biases that depend only on the distance between query and key become one short table.

T5's bucketed look-up then costs one contiguous load a score, with its logarithms computed by
PyTorch, once for each distance, and nothing of size queries x keys.
"""

from torch import Tensor

from attnfuse.ir import expr
from attnfuse.ir.expr import Expr
from attnfuse.ir.integers import split_linear
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import substitute, walk
from attnfuse.passes.indexing.indices import Index
from attnfuse.passes.indexing.sizes import tidy
from attnfuse.passes.recognise.reader import Reader, is_scored, needs_exact_bits


def tabulate_distances(reader: Reader, x: Expr) -> Expr:
    tables: dict[Expr, Expr] = {}

    def is_settled(node: Expr) -> bool:
        if node not in tables and not is_scored(node) and _is_costly(reader, node):
            # A mask stays outside the table, where tiles can be skipped by it.
            masks = (
                node.op in (Op.ADD, Op.WHERE, Op.ROUND_BF16, Op.ROUND_F16) and node.kind == "float"
            )
            table = None if masks or _is_part_checked(node) else _table(reader, node)
            if table is not None:  # an index keeps the bound that a launch relies on
                is_index = node.op == Op.CHECKED
                tables[node] = expr.apply(Op.CHECKED, table, node.args[1]) if is_index else table
        return node in tables or node.op == Op.DOT

    for _ in walk(x, stop=is_settled):
        pass
    return substitute(x, tables)


def _is_part_checked(x: Expr) -> bool:
    parts = walk(x, stop=lambda node: node.op == Op.LOAD)
    return x.kind == "int" and x.op != Op.CHECKED and any(node.op == Op.CHECKED for node in parts)


def _is_costly(reader: Reader, x: Expr) -> bool:
    lookups = (
        n for n in walk(x) if n.op == Op.CHECKED and reader.key in n.axes and n.axes & reader.rows
    )
    is_power = {Op.EXP, Op.LOG} <= x.ops and bool(x.axes & reader.rows)  # such as a decay
    return reader.key in x.axes and (any(True for _ in lookups) or needs_exact_bits(x) or is_power)


def _table(reader: Reader, x: Expr) -> Expr | None:
    space, key = reader.space, reader.key
    assert key is not None
    for row in [axis for axis in space.extents if axis in reader.rows & x.axes]:
        longest = tidy(space.extents[row] - 1)
        distance = space.axis("distance", tidy(space.extents[key] + longest))
        shifted = _by_distance(x, row, key, distance - space.scalar(longest))
        if shifted is not None:
            others = [axis for axis in space.extents if axis in shifted.axes - {distance}]
            table = reader.operands.tabulate(shifted, [*others, distance])
            table = reader.operands.shared(Tensor.contiguous, table)
            place = Index.of([(key, 1), (row, -1)], longest)
            return reader.operands.load(table, (*map(space.along, others), place), None)
    return None


def _by_distance(x: Expr, row: Expr, key: Expr, distance: Expr) -> Expr | None:
    """`x` with key - row replaced by `distance`, if it uses them in no other way."""
    found: dict[Expr, Expr] = {}

    def is_linear(node: Expr) -> bool:
        by_key = split_linear(node, key) if node.axes & {row, key} else None
        by_row = None if by_key is None else split_linear(by_key[1], row)
        if by_key is not None and by_row is not None and by_key[0] == -by_row[0]:
            found[node] = distance * expr.const(by_key[0]) + by_row[1]
        return node in found

    for _ in walk(x, stop=is_linear):
        pass
    shifted = substitute(x, found)
    return None if shifted.axes & {row, key} else shifted
