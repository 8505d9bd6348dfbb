"""Scalar expressions over axes and tensors: the one language of scores, masks and addresses.

An expression is a bool, an int64 or a float32. Nodes are interned, so equal means identical.
`apply` and the operators check kinds, and fold only what is exact. `build.py` makes the leaves.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, Literal

import numpy
import torch

from attnfuse.compat.dispatch import real_tensors
from attnfuse.errors import ProgramError
from attnfuse.ir.primitives import Op

Kind = Literal["bool", "int", "float"]

DTYPES = {
    "bool": torch.bool,
    "u8": torch.uint8,
    "i8": torch.int8,
    "i16": torch.int16,
    "i32": torch.int32,
    "i64": torch.int64,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}

# These reduce over their first argument, an axis.
_BINDERS = (Op.DOT, Op.REDUCE, Op.LISTED)


def kind_of(dtype: torch.dtype) -> Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


@dataclass(frozen=True)
class Operand:
    """A tensor argument of a program. The name is for people: errors and dumps show it."""

    name: str
    dtype: torch.dtype


class Expr:
    """One node. `Op` says what its `args` and `value` are."""

    __slots__ = ("__weakref__", "args", "axes", "kind", "op", "ops", "tree_size", "value")
    _interned: ClassVar[weakref.WeakValueDictionary[Any, Expr]] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    op: Op
    kind: Kind
    args: tuple[Expr, ...]
    value: Any
    axes: frozenset[Expr]  # the free axes
    ops: frozenset[Op]  # every op in the tree
    tree_size: int  # its nodes, with a shared one counted at each use

    def __new__(cls, op: Op, kind: Kind, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
        # repr keeps 0.0 apart from -0.0, and NaN equal to itself.
        key = (op, kind, args, repr(value) if isinstance(value, float) else value)
        with cls._lock:
            node = cls._interned.get(key)
            if node is None:
                node = super().__new__(cls)
                node.op, node.kind, node.args, node.value = op, kind, args, value
                node.ops = frozenset([op]).union(*(arg.ops for arg in args))
                node.tree_size = 1 + sum(arg.tree_size for arg in args)
                node.axes = frozenset().union(*(arg.axes for arg in args))
                if op == Op.AXIS:
                    node.axes = frozenset([node])
                elif op in _BINDERS:
                    node.axes -= {args[0]}
                cls._interned[key] = node
            return node

    @property
    def size(self) -> Expr:
        """An axis's length."""
        assert self.op == Op.AXIS
        return self.args[0]

    def is_const(self, number: float | None = None) -> bool:
        return self.op == Op.CONST and (number is None or self.value == number)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; combine conditions with &, | and ~")

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args)) or self.value})"

    def __add__(self, other: Like) -> Expr:
        return apply(Op.ADD, self, other)

    def __radd__(self, other: Like) -> Expr:
        return apply(Op.ADD, other, self)

    def __sub__(self, other: Like) -> Expr:
        return apply(Op.SUB, self, other)

    def __rsub__(self, other: Like) -> Expr:
        return apply(Op.SUB, other, self)

    def __mul__(self, other: Like) -> Expr:
        return apply(Op.MUL, self, other)

    def __rmul__(self, other: Like) -> Expr:
        return apply(Op.MUL, other, self)

    def __truediv__(self, other: Like) -> Expr:
        return apply(Op.DIV, self, other)

    def __rtruediv__(self, other: Like) -> Expr:
        return apply(Op.DIV, other, self)

    def __floordiv__(self, other: Like) -> Expr:
        return apply(Op.FLOORDIV, self, other)

    def __mod__(self, other: Like) -> Expr:
        return apply(Op.MOD, self, other)

    def __neg__(self) -> Expr:
        return apply(Op.NEG, self)

    def __lt__(self, other: Like) -> Expr:
        return apply(Op.LT, self, other)

    def __le__(self, other: Like) -> Expr:
        return apply(Op.LE, self, other)

    def __gt__(self, other: Like) -> Expr:
        return apply(Op.LT, other, self)

    def __ge__(self, other: Like) -> Expr:
        return apply(Op.LE, other, self)

    def __and__(self, other: Like) -> Expr:
        return apply(Op.AND, self, other)

    def __or__(self, other: Like) -> Expr:
        return apply(Op.OR, self, other)

    def __invert__(self) -> Expr:
        return apply(Op.NOT, self)


Like = Expr | bool | int | float


COMPUTE_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
_KINDS: dict[str, Kind] = {"b": "bool", "i": "int", "f": "float"}


def const(number: Like) -> Expr:
    if isinstance(number, Expr):
        return number
    if isinstance(number, bool):
        return Expr(Op.CONST, "bool", value=number)
    if isinstance(number, int):
        if not -(2**63) <= number < 2**63:
            raise ProgramError(f"{number} does not fit 64 bits")
        return Expr(Op.CONST, "int", value=number)
    return Expr(Op.CONST, "float", value=_nearest_float32(number))


def _nearest_float32(number: float) -> float:
    with numpy.errstate(over="ignore"):
        return float(numpy.float32(number))


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1.0)


def where(condition: Like, then: Like, otherwise: Like) -> Expr:
    return apply(Op.WHERE, condition, then, otherwise)


def apply(op: Op, *operands: Like) -> Expr:
    """A primitive of expressions or Python numbers. An int literal among floats is a float."""
    args, kind = _typed(op, operands)
    if all(arg.op == Op.CONST for arg in args) and not (op == Op.CHECKED and _outside(*args)):
        return _fold(op, args)
    simpler = _IDENTITIES[op](*args) if op in _IDENTITIES else None
    if simpler is None and op not in (Op.WHERE, Op.CHECKED):
        simpler = _into_choice(op, args)
    return Expr(op, kind, args) if simpler is None else simpler


def _outside(index: Expr, size: Expr) -> bool:
    return not 0 <= index.value < size.value


def _typed(op: Op, operands: tuple[Like, ...]) -> tuple[tuple[Expr, ...], Kind]:
    letters, result = op.signature.split(">")
    if len(operands) != len(letters):
        raise ProgramError(f"{op} takes {len(letters)} arguments, not {len(operands)}")
    args = [const(operand) for operand in operands]
    shared = [arg.kind for arg, letter in zip(args, letters) if letter in "na"]
    common: Kind = "float" if "float" in shared else shared[0] if shared else "int"
    for position, letter in enumerate(letters):
        wanted = _KINDS.get(letter, common)
        if wanted == "float" and args[position].is_const() and args[position].kind == "int":
            args[position] = const(float(args[position].value))
        if args[position].kind != wanted or (letter == "n" and wanted == "bool"):
            raise ProgramError(f"{op} cannot take ({', '.join(arg.kind for arg in args)})")
    return tuple(args), _KINDS.get(result, common)


@lru_cache(maxsize=4096)
def _fold(op: Op, args: tuple[Expr, ...]) -> Expr:
    with real_tensors():
        tensors = [torch.tensor(a.value, dtype=COMPUTE_DTYPES[a.kind], device="cpu") for a in args]
        return const(op.reference(*tensors).item())


def _into_choice(op: Op, args: tuple[Expr, ...]) -> Expr | None:
    """f(where(c, a, b)) = where(c, f(a), f(b)): arithmetic on a 0/1 mask stays a condition."""
    choices = {arg for arg in args if arg.op != Op.CONST}
    if not all(c.op == Op.WHERE and c.args[1].is_const() and c.args[2].is_const() for c in choices):
        return None
    conditions = {choice.args[0] for choice in choices}
    if len(conditions) != 1:
        return None
    sides = (apply(op, *(a.args[side] if a in choices else a for a in args)) for side in (1, 2))
    return where(conditions.pop(), *sides)


def _add(x: Expr, y: Expr) -> Expr | None:
    if x.is_const(0) or y.is_const(0):
        return y if x.is_const(0) else x
    if x.kind == "int" and y.is_const() and x.op == Op.ADD and x.args[1].is_const():
        return x.args[0] + (x.args[1] + y)
    return None


def _sub(x: Expr, y: Expr) -> Expr | None:
    if x is ZERO and y.op == Op.SUB and y.args[0] is ZERO:
        return y.args[1]
    return x if y.is_const(0) else ZERO if x is y and x.kind == "int" else None


def _mul(x: Expr, y: Expr) -> Expr | None:
    if x.is_const(1) or y.is_const(1):
        return y if x.is_const(1) else x
    return ZERO if x is ZERO or y is ZERO else None


def _and(x: Expr, y: Expr) -> Expr | None:
    return x if y is TRUE or x is FALSE or x is y else y if x is TRUE or y is FALSE else None


def _or(x: Expr, y: Expr) -> Expr | None:
    return x if y is FALSE or x is TRUE or x is y else y if x is FALSE or y is TRUE else None


@lru_cache(maxsize=4096)
def _not(x: Expr) -> Expr | None:
    if x.op in (Op.LT, Op.LE) and x.args[0].kind == "int":
        return apply(Op.LE if x.op == Op.LT else Op.LT, x.args[1], x.args[0])
    if x.op in (Op.AND, Op.OR):
        return apply(Op.OR if x.op == Op.AND else Op.AND, ~x.args[0], ~x.args[1])
    return x.args[0] if x.op == Op.NOT else None


def _eq(x: Expr, y: Expr) -> Expr | None:
    if x.kind == "bool" and y.is_const():
        return x if y.value else ~x
    return TRUE if x is y and x.kind != "float" else None


def _where(condition: Expr, then: Expr, otherwise: Expr) -> Expr | None:
    if condition.is_const() or then is otherwise:
        return otherwise if condition is FALSE else then
    if condition.op == Op.NOT:
        return where(condition.args[0], otherwise, then)
    if then.kind == "bool" and then.is_const():
        return condition | otherwise if then.value else ~condition & otherwise
    if then.kind == "bool" and otherwise.is_const():
        return ~condition | then if otherwise.value else condition & then
    return None


_IDENTITIES: dict[Op, Callable[..., Expr | None]] = {
    Op.ADD: _add,
    Op.SUB: _sub,
    Op.MUL: _mul,
    Op.DIV: lambda x, y: x if y.is_const(1) else None,
    Op.FLOORDIV: lambda x, y: x if y.is_const(1) else None,
    Op.MOD: lambda x, y: ZERO if y.is_const(1) else None,
    Op.NEG: lambda x: x.args[0] if x.op == Op.NEG else None,
    Op.AND: _and,
    Op.OR: _or,
    Op.NOT: _not,
    Op.EQ: _eq,
    Op.WHERE: _where,
    Op.DETACH: lambda x: x if x.op == Op.DETACH else None,
}
