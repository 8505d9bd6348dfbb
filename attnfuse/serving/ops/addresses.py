"""Where a token lies in a KV cache, as index expressions. Reads and writes both use these."""

from collections.abc import Callable, Mapping

from attnfuse.ir.build import load, param
from attnfuse.ir.expr import Expr, Operand, apply
from attnfuse.ir.primitives import Op
from attnfuse.programs.attention import SEQUENCE
from attnfuse.serving.ops.shapes import Extents

POOL, ROWS, CAPACITY = map(param, range(4, len(Extents._fields)))

# Keeps an index that was read from a tensor inside [0, size): `checked` or `clamped`.
Limit = Callable[[Expr, Expr], Expr]


def clamped(index: Expr, size: Expr) -> Expr:
    """For an index that another launch has checked."""
    return apply(Op.MAX, apply(Op.MIN, index, size - 1), 0)


def in_pages(position: Expr, page_size: int) -> tuple[Expr, Expr]:
    """The page, and the offset in it."""
    return position // page_size, position % page_size


def sequence_row(operands: Mapping[str, Operand], limit: Limit) -> Expr:
    """This sequence's row of the block table, or of the cache if there is no table."""
    if "cache_batch_idx" not in operands:
        return SEQUENCE
    return limit(load(operands["cache_batch_idx"], SEQUENCE), ROWS)


def token_address(
    operands: Mapping[str, Operand], position: Expr, page_size: int, limit: Limit
) -> tuple[Expr, Expr]:
    """The cache's first two indices for the token at this position of the sequence."""
    row = sequence_row(operands, limit)
    if "block_table" not in operands:
        return row, position
    column, offset = in_pages(position, page_size)
    return limit(load(operands["block_table"], row, column), POOL), offset
