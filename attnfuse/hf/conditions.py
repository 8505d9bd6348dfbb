"""Reading one of transformers' mask functions as an expression, by calling it on symbols.

    lambda b, h, q, kv: (kv <= q) & padding[b, kv]    becomes    j <= i + offset & mask0[b, j]

A function that does anything else raises an error here, and its mask is built as a tensor instead.
"""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir.build import checked, load, param
from attnfuse.ir.expr import DTYPE_NAMES, FALSE, TRUE, ZERO, Expr, Operand, apply, const
from attnfuse.ir.primitives import Op
from attnfuse.programs.attention import KEY, QUERY, SEQUENCE


@dataclass
class Condition:
    """Where a key is visible. `visible` reads `tensors` and `ints`."""

    visible: Expr = TRUE
    tensors: dict[str, Tensor] = field(default_factory=dict)
    ints: list[int] = field(default_factory=list)

    def number(self, value: int | Tensor) -> Expr:
        """One that changes from call to call, and so is not written into the kernel."""
        if isinstance(value, Tensor):
            return self.element(value, ())
        self.ints.append(operator.index(value))
        return param(2 + len(self.ints))  # after the sizes of the three axes

    def element(self, tensor: Tensor, index: tuple[Expr, ...]) -> Expr:
        is_exact = tensor.dtype in DTYPE_NAMES and not tensor.is_floating_point()
        if type(tensor) is not Tensor or not is_exact or tensor.ndim != len(index):
            raise TypeError("only single elements of integer tensors can be read")
        name = f"mask{len(self.tensors)}"
        self.tensors[name] = tensor.clone()  # a static cache moves its position in place
        inside = (checked(i, self.number(size)) for i, size in zip(index, tensor.shape))
        return load(Operand(name, tensor.dtype), *inside)


def read(function: Callable[..., Any], queries: int | Tensor, first_key: int) -> Condition:
    """`queries` is the position of the first query, or a vector of the positions of all."""
    found = Condition()
    if isinstance(queries, Tensor) and queries.ndim == 1:
        query = found.element(queries, (QUERY,))
    else:
        query = QUERY + found.number(queries)
    point = (SEQUENCE, ZERO, query, KEY + found.number(first_key))
    found.visible = function(*(_Symbol(found, index) for index in point)).expr
    if found.visible.kind != "bool":
        raise TypeError("a mask function must give a truth value")
    return found


def _binary(combine: Callable[[Expr, Expr], Expr]) -> Any:
    return lambda self, other: _Symbol(self.condition, combine(self.expr, self.lift(other)))


class _Symbol:
    """What a mask function takes for a tensor of one element."""

    device = None

    def __init__(self, condition: Condition, expr: Expr) -> None:
        self.condition, self.expr = condition, expr

    def lift(self, other: Any) -> Expr:
        if isinstance(other, _Symbol):
            return other.expr
        if isinstance(other, Tensor):
            return self.condition.element(other, ())
        if not isinstance(other, int):
            raise TypeError("only integers are exact in a kernel")
        return const(other)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not Tensor.__getitem__:
            return NotImplemented
        tensor, index = args[0], args[1] if isinstance(args[1], tuple) else args[1:]
        if not all(isinstance(entry, _Symbol) for entry in index):
            return NotImplemented
        condition = index[0].condition
        return _Symbol(condition, condition.element(tensor, tuple(entry.expr for entry in index)))

    def new_ones(self, shape: tuple[()], dtype: torch.dtype) -> "_Symbol":
        return _Symbol(self.condition, {((), torch.bool): TRUE}[shape, dtype])

    def new_zeros(self, shape: tuple[()], dtype: torch.dtype) -> "_Symbol":
        return _Symbol(self.condition, {((), torch.bool): FALSE}[shape, dtype])

    def to(self, device: None) -> "_Symbol":
        if device is not None:
            raise TypeError("a symbol cannot be cast")
        return self

    def __bool__(self) -> bool:
        raise TypeError("a mask function may not branch on a position")

    def __abs__(self) -> "_Symbol":
        return _Symbol(self.condition, apply(Op.ABS, self.expr))

    def __invert__(self) -> "_Symbol":
        return _Symbol(self.condition, ~self.expr)

    __add__ = __radd__ = _binary(operator.add)
    __mul__ = __rmul__ = _binary(operator.mul)
    __and__ = __rand__ = _binary(operator.and_)
    __or__ = __ror__ = _binary(operator.or_)
    __sub__, __rsub__ = _binary(operator.sub), _binary(lambda x, y: y - x)
    __floordiv__, __mod__ = _binary(operator.floordiv), _binary(operator.mod)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__ = _binary(lambda x, y: apply(Op.EQ, x, y))
    __ne__ = _binary(lambda x, y: ~apply(Op.EQ, x, y))
