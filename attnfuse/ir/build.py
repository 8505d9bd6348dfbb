"""The leaves of expressions, products and casts."""

from collections.abc import Iterable
from functools import lru_cache, reduce

import torch

from attnfuse.errors import ProgramError
from attnfuse.ir.expr import TRUE, Expr, Kind, Like, Operand, apply, const, kind_of, where
from attnfuse.ir.integers import intervals
from attnfuse.ir.primitives import ROUNDING_TO, Op


def param(position: int) -> Expr:
    return Expr(Op.PARAM, "int", value=position)


def axis(name: str, size: Like) -> Expr:
    size = const(size)
    if size.kind != "int" or size.ops & {Op.AXIS, Op.LOAD, Op.GIVEN}:
        raise ProgramError(f"the size of axis {name} must be made of integers and parameters")
    return Expr(Op.AXIS, "int", (size,), name)


def load(operand: Operand, *index: Like) -> Expr:
    args = tuple(map(const, index))
    if any(arg.kind != "int" for arg in args):
        raise ProgramError(f"{operand.name} is indexed by something that is not an integer")
    return Expr(Op.LOAD, kind_of(operand.dtype), args, operand)


def dot(feature: Expr, query: Expr, key: Expr) -> Expr:
    if feature.op != Op.AXIS or query.kind != "float" or key.kind != "float":
        raise ProgramError("dot takes an axis and two floats")
    return Expr(Op.DOT, "float", (feature, query, key))


def checked(index: Like, size: Like) -> Expr:
    return apply(Op.CHECKED, index, size)


def given(name: str) -> Expr:
    return Expr(Op.GIVEN, "float", value=name)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)


def convert(x: Like, kind: Kind) -> Expr:
    """What a cast between kinds does in PyTorch."""
    x = const(x)
    if x.kind == kind:
        return x
    if kind == "bool":
        return ~apply(Op.EQ, x, 0)
    if x.kind == "bool":
        return where(x, 1, 0) if kind == "int" else where(x, 1.0, 0.0)
    return apply(Op.TO_INT if kind == "int" else Op.TO_FLOAT, x)


def rounded(x: Expr, dtype: torch.dtype) -> Expr:
    """`x` as a tensor of a half-precision `dtype` would hold it."""
    op = ROUNDING_TO.get(dtype)
    return x if op is None or exact_in(x, dtype) else apply(op, x)


@lru_cache(maxsize=4096)
def exact_in(x: Expr, dtype: torch.dtype) -> bool:
    """Whether a half-precision `dtype` is known to hold every value of `x`."""
    if x.op == Op.LOAD:
        return x.value.dtype == dtype or x.value.dtype.itemsize == 1
    if x.op in (Op.WHERE, Op.NEG, Op.ABS, Op.MIN, Op.MAX, Op.DETACH):
        return all(exact_in(arg, dtype) for arg in x.args if arg.kind == "float")
    if x.op == Op.TO_FLOAT:
        return max(map(abs, intervals(x.args)[x.args[0]])) <= 256
    if x.op == Op.CONST:
        return apply(ROUNDING_TO[dtype], x) is x
    return x.op == ROUNDING_TO[dtype]
