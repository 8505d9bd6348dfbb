"""Finding 4-bit numbers in a key or a value, however their unpacking was spelled.

The expression is evaluated for every feature and every byte, so a match is a proof.
"""

import itertools
from functools import lru_cache
from typing import NamedTuple

import torch

from attnfuse.compat.dispatch import real_tensors
from attnfuse.ir.build import axis
from attnfuse.ir.evaluate import Evaluator
from attnfuse.ir.expr import Expr, Operand, const
from attnfuse.ir.primitives import Op
from attnfuse.ir.traversal import find, substitute

_BYTE = axis("byte", 256)


class Nibbles(NamedTuple):
    """A feature is (its nibble ^ flip) - zero."""

    first: Expr  # the load of a key's first byte
    in_halves: bool  # byte n holds the features n and n + size / 2, and not 2 n and 2 n + 1
    high_first: bool
    flip: int  # 8 for two's complement
    zero: int


@lru_cache(maxsize=256)
def nibbles(
    x: Expr, feature: Expr, size: int, ints: tuple[tuple[Expr, int], ...]
) -> Nibbles | None:
    """`ints` gives the parameters that `x` uses to find a feature."""
    loads = [node for node in find(Op.LOAD, x) if feature in node.axes]
    operand: Operand = loads[0].value
    if any(node.value != operand or node.args[:-1] != loads[0].args[:-1] for node in loads):
        return None
    fixed = {parameter: const(value) for parameter, value in ints}
    places, tables = [], []
    for position in range(size):
        one = substitute(x, fixed | {feature: const(position)})
        read = [node for node in find(Op.LOAD, one) if node.value == operand]
        if len(read) != 1 or not read[0].args[-1].is_const():
            return None
        places.append(read[0].args[-1].value)
        tables.append(_table(substitute(one, {read[0]: _signed(operand)})))
    row = Expr(Op.LOAD, "int", (*loads[0].args[:-1], const(places[0])), operand)
    for in_halves, high_first, flip in itertools.product((False, True), (False, True), (0, 8)):
        pairs = [divmod(n, size // 2)[::-1] if in_halves else divmod(n, 2) for n in range(size)]
        zero = flip - int(tables[0][0]) if tables[0] and abs(tables[0][0]) < 256 else 0
        shifts = (4, 0) if high_first else (0, 4)
        wanted = [
            tuple((byte >> shift & 15 ^ flip) - zero for byte in range(256)) for shift in shifts
        ]
        if list(zip(places, tables)) == [(places[0] + at, wanted[half]) for at, half in pairs]:
            return Nibbles(row, in_halves, high_first, flip, zero)
    return None


def _signed(operand: Operand) -> Expr:
    return (_BYTE + 128) % 256 - 128 if operand.dtype.is_signed else _BYTE


@lru_cache(maxsize=256)
def _table(x: Expr) -> tuple[float, ...]:
    if x.axes != {_BYTE} or x.ops & {Op.LOAD, Op.PARAM, Op.GIVEN}:
        return ()
    with real_tensors():
        return tuple(Evaluator([_BYTE], {}, (), torch.device("cpu"))(x).tolist())
