"""How a quantised cache holds a number that has been divided by its scale."""

from collections.abc import Callable

import torch

from attnfuse.ir.build import convert
from attnfuse.ir.expr import Expr, apply
from attnfuse.ir.primitives import Op


def _saturated(x: Expr, largest: float) -> Expr:
    return apply(Op.MIN, apply(Op.MAX, x, -largest), largest)


# The store itself then casts, as `Tensor.to` does.
_ENCODINGS: dict[torch.dtype, Callable[[Expr], Expr]] = {
    torch.float8_e4m3fn: lambda x: _saturated(x, 448.0),
    torch.float8_e5m2: lambda x: _saturated(x, 57344.0),
}


def encoded(x: Expr, dtype: torch.dtype) -> Expr:
    return _ENCODINGS[dtype](x)


def decoded(stored: Expr) -> Expr:
    return convert(stored, "float")
