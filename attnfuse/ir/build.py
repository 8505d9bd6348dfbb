"""Constructors of expressions. They check kinds, and fold only what is exact."""

from collections.abc import Callable, Iterable
from functools import lru_cache, reduce

import numpy
import torch

from attnfuse.errors import ProgramError
from attnfuse.ir.expr import Expr, Kind, Like, Operand, kind_of
from attnfuse.ir.primitives import PRIMITIVES
from attnfuse.torch_internals import real_tensors

COMPUTE_DTYPES = {"bool": torch.bool, "int": torch.int64, "float": torch.float32}
_KINDS: dict[str, Kind] = {"b": "bool", "i": "int", "f": "float"}


def const(number: Like) -> Expr:
    if isinstance(number, Expr):
        return number
    if isinstance(number, bool):
        return Expr("const", "bool", value=number)
    if isinstance(number, int):
        if not -(2**63) <= number < 2**63:
            raise ProgramError(f"{number} does not fit 64 bits")
        return Expr("const", "int", value=number)
    return Expr("const", "float", value=_nearest_float32(number))


def _nearest_float32(number: float) -> float:
    with numpy.errstate(over="ignore"):
        return float(numpy.float32(number))


TRUE, FALSE, ZERO, ONE = const(True), const(False), const(0), const(1.0)


def param(position: int) -> Expr:
    return Expr("param", "int", value=position)


def axis(name: str, size: Like) -> Expr:
    size = const(size)
    if size.kind != "int" or size.ops & {"axis", "load", "given"}:
        raise ProgramError(f"the size of axis {name} must be made of integers and parameters")
    return Expr("axis", "int", (size,), name)


def load(operand: Operand, *index: Like) -> Expr:
    args = tuple(map(const, index))
    if any(arg.kind != "int" for arg in args):
        raise ProgramError(f"{operand.name} is indexed by something that is not an integer")
    return Expr("load", kind_of(operand.dtype), args, operand)


def dot(feature: Expr, query: Expr, key: Expr) -> Expr:
    if feature.op != "axis" or query.kind != "float" or key.kind != "float":
        raise ProgramError("dot takes an axis and two floats")
    return Expr("dot", "float", (feature, query, key))


def given(name: str) -> Expr:
    return Expr("given", "float", value=name)


def where(condition: Like, then: Like, otherwise: Like) -> Expr:
    return apply("where", condition, then, otherwise)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(Expr.__and__, conditions, TRUE)


def convert(x: Like, kind: Kind) -> Expr:
    """What a cast between kinds does in PyTorch."""
    x = const(x)
    if x.kind == kind:
        return x
    if kind == "bool":
        return ~apply("eq", x, 0)
    if x.kind == "bool":
        return where(x, 1, 0) if kind == "int" else where(x, 1.0, 0.0)
    return apply(f"to_{kind}", x)


def rounded(x: Expr, dtype: torch.dtype) -> Expr:
    """`x` as a tensor of a half-precision `dtype` would hold it."""
    op = {torch.bfloat16: "round_bf16", torch.float16: "round_f16"}.get(dtype)
    return x if op is None or exact_in(x, dtype) else apply(op, x)


@lru_cache(maxsize=4096)
def exact_in(x: Expr, dtype: torch.dtype) -> bool:
    """Whether a half-precision `dtype` is known to hold every value of `x`."""
    if x.op == "load":
        return x.value.dtype == dtype or x.value.dtype.itemsize == 1
    if x.op in ("where", "neg", "abs", "min", "max", "detach"):
        return all(exact_in(arg, dtype) for arg in x.args if arg.kind == "float")
    if x.op == "const":
        return _fold("round_bf16" if dtype == torch.bfloat16 else "round_f16", (x,)) is x
    return x.op == ("round_bf16" if dtype == torch.bfloat16 else "round_f16")


def rebuild(node: Expr, args: tuple[Expr, ...]) -> Expr:
    """The same operation on other arguments."""
    if args == node.args:
        return node
    if node.op in PRIMITIVES:
        return apply(node.op, *args)
    return Expr(node.op, node.kind, args, node.value)


def apply(op: str, *operands: Like) -> Expr:
    """A primitive of expressions or Python numbers. An int literal among floats is a float."""
    args, kind = _typed(op, operands)
    if all(arg.op == "const" for arg in args) and not (op == "checked" and _outside(*args)):
        return _fold(op, args)
    simpler = _IDENTITIES[op](*args) if op in _IDENTITIES else None
    if simpler is None and op not in ("where", "checked"):
        simpler = _into_choice(op, args)
    return Expr(op, kind, args) if simpler is None else simpler


def _outside(index: Expr, size: Expr) -> bool:
    return not 0 <= index.value < size.value


def _typed(op: str, operands: tuple[Like, ...]) -> tuple[tuple[Expr, ...], Kind]:
    letters, result = PRIMITIVES[op].signature.split(">")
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
def _fold(op: str, args: tuple[Expr, ...]) -> Expr:
    with real_tensors():
        tensors = [torch.tensor(a.value, dtype=COMPUTE_DTYPES[a.kind], device="cpu") for a in args]
        return const(PRIMITIVES[op].reference(*tensors).item())


def _into_choice(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """f(where(c, a, b)) = where(c, f(a), f(b)): arithmetic on a 0/1 mask stays a condition."""
    choices = {arg for arg in args if arg.op != "const"}
    if not all(c.op == "where" and c.args[1].is_const() and c.args[2].is_const() for c in choices):
        return None
    conditions = {choice.args[0] for choice in choices}
    if len(conditions) != 1:
        return None
    sides = (apply(op, *(a.args[side] if a in choices else a for a in args)) for side in (1, 2))
    return where(conditions.pop(), *sides)


def _add(x: Expr, y: Expr) -> Expr | None:
    if x.is_const(0) or y.is_const(0):
        return y if x.is_const(0) else x
    if x.kind == "int" and y.is_const() and x.op == "add" and x.args[1].is_const():
        return x.args[0] + (x.args[1] + y)
    return None


def _sub(x: Expr, y: Expr) -> Expr | None:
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
    if x.op in ("lt", "le") and x.args[0].kind == "int":
        return apply("le" if x.op == "lt" else "lt", x.args[1], x.args[0])
    if x.op in ("and", "or"):
        return apply("or" if x.op == "and" else "and", ~x.args[0], ~x.args[1])
    return x.args[0] if x.op == "not" else None


def _eq(x: Expr, y: Expr) -> Expr | None:
    if x.kind == "bool" and y.is_const():
        return x if y.value else ~x
    return TRUE if x is y and x.kind != "float" else None


def _where(condition: Expr, then: Expr, otherwise: Expr) -> Expr | None:
    if condition.is_const() or then is otherwise:
        return otherwise if condition is FALSE else then
    if condition.op == "not":
        return where(condition.args[0], otherwise, then)
    if then.kind == "bool" and then.is_const():
        return condition | otherwise if then.value else ~condition & otherwise
    if then.kind == "bool" and otherwise.is_const():
        return ~condition | then if otherwise.value else condition & then
    return None


_IDENTITIES: dict[str, Callable[..., Expr | None]] = {
    "add": _add,
    "sub": _sub,
    "mul": _mul,
    "div": lambda x, y: x if y.is_const(1) else None,
    "floordiv": lambda x, y: x if y.is_const(1) else None,
    "mod": lambda x, y: ZERO if y.is_const(1) else None,
    "neg": lambda x: x.args[0] if x.op == "neg" else None,
    "and": _and,
    "or": _or,
    "not": _not,
    "eq": _eq,
    "where": _where,
    "detach": lambda x: x if x.op == "detach" else None,
}
