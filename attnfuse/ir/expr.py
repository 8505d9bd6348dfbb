"""Scalar expressions over axes and tensors: the one language of scores, masks and addresses.

An expression is a bool, an int64 or a float32. Nodes are interned, so equal means identical.
Build them with `attnfuse.ir.build`, which checks kinds and folds constants.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch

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
_BINDERS = ("dot", "reduce")


def kind_of(dtype: torch.dtype) -> Kind:
    return "bool" if dtype == torch.bool else "float" if dtype.is_floating_point else "int"


@dataclass(frozen=True)
class Operand:
    """A tensor argument of a program. The name is for people: errors and dumps show it."""

    name: str
    dtype: torch.dtype


class Expr:
    """One node. Besides the primitives of `attnfuse.ir.primitives`, `op` is one of:

    const   `value` is a Python number
    param   `value` is a position in the call's list of ints
    axis    `value` is a name; it runs over [0, args[0])
    load    `value` is an Operand; `args` holds one index for each dimension
    dot     the sum over the axis args[0] of args[1] * args[2]
    given   `value` names a float that the kernel supplies, such as a cotangent
    """

    __slots__ = ("__weakref__", "args", "axes", "kind", "op", "ops", "tree_size", "value")
    _interned: ClassVar[weakref.WeakValueDictionary[Any, Expr]] = weakref.WeakValueDictionary()
    _lock = threading.RLock()

    op: str
    kind: Kind
    args: tuple[Expr, ...]
    value: Any
    axes: frozenset[Expr]  # the free axes
    ops: frozenset[str]  # every op in the tree
    tree_size: int  # its nodes, with a shared one counted at each use

    def __new__(cls, op: str, kind: Kind, args: tuple[Expr, ...] = (), value: Any = None) -> Expr:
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
                if op == "axis":
                    node.axes = frozenset([node])
                elif op in _BINDERS:
                    node.axes -= {args[0]}
                cls._interned[key] = node
            return node

    @property
    def size(self) -> Expr:
        """An axis's length."""
        assert self.op == "axis"
        return self.args[0]

    def is_const(self, number: float | None = None) -> bool:
        return self.op == "const" and (number is None or self.value == number)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value; combine conditions with &, | and ~")

    def __repr__(self) -> str:
        from attnfuse.ir.text import show

        return show(self)

    def __add__(self, other: Like) -> Expr:
        return _apply("add", self, other)

    def __radd__(self, other: Like) -> Expr:
        return _apply("add", other, self)

    def __sub__(self, other: Like) -> Expr:
        return _apply("sub", self, other)

    def __rsub__(self, other: Like) -> Expr:
        return _apply("sub", other, self)

    def __mul__(self, other: Like) -> Expr:
        return _apply("mul", self, other)

    def __rmul__(self, other: Like) -> Expr:
        return _apply("mul", other, self)

    def __truediv__(self, other: Like) -> Expr:
        return _apply("div", self, other)

    def __rtruediv__(self, other: Like) -> Expr:
        return _apply("div", other, self)

    def __floordiv__(self, other: Like) -> Expr:
        return _apply("floordiv", self, other)

    def __mod__(self, other: Like) -> Expr:
        return _apply("mod", self, other)

    def __neg__(self) -> Expr:
        return _apply("neg", self)

    def __lt__(self, other: Like) -> Expr:
        return _apply("lt", self, other)

    def __le__(self, other: Like) -> Expr:
        return _apply("le", self, other)

    def __gt__(self, other: Like) -> Expr:
        return _apply("lt", other, self)

    def __ge__(self, other: Like) -> Expr:
        return _apply("le", other, self)

    def __and__(self, other: Like) -> Expr:
        return _apply("and", self, other)

    def __or__(self, other: Like) -> Expr:
        return _apply("or", self, other)

    def __invert__(self) -> Expr:
        return _apply("not", self)


Like = Expr | bool | int | float


def _apply(op: str, *args: Like) -> Expr:
    from attnfuse.ir.build import apply

    return apply(op, *args)


def walk(*roots: Expr, stop: Callable[[Expr], bool] | None = None) -> Iterator[Expr]:
    """Each node once, arguments first. The arguments of a node that `stop` picks are left out."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            yield node
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if stop is None or not stop(node):
                stack.extend((arg, False) for arg in reversed(node.args))


def find(op: str, *roots: Expr) -> list[Expr]:
    """The distinct nodes with this op, inner ones first."""
    return [node for node in walk(*roots, stop=lambda n: op not in n.ops) if node.op == op]


def rewrite(root: Expr, rule: Callable[[Expr], Expr | None]) -> Expr:
    """Rebuild bottom-up, offering every node to a rule, which declines by returning None."""
    from attnfuse.ir.build import rebuild

    done: dict[Expr, Expr] = {}
    for node in walk(root):
        fresh = rebuild(node, tuple(done[arg] for arg in node.args))
        replacement = rule(fresh)
        done[node] = fresh if replacement is None else replacement
    return done[root]


def substitute(root: Expr, mapping: Mapping[Expr, Expr]) -> Expr:
    """Replace nodes, all at once."""
    from attnfuse.ir.build import rebuild

    done = dict(mapping)
    for node in walk(root, stop=mapping.__contains__):
        if node not in done:
            done[node] = rebuild(node, tuple(done[arg] for arg in node.args))
    return done[root]
