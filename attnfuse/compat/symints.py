"""Symbolic sizes, and the shape environment that guards on them."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import statically_known_true

is_known = statically_known_true  # it adds no guard, and Dynamo can trace it


def symbolic(number: Any) -> Any:
    """A SymInt, SymFloat or SymBool as sympy, or as a Python number if it is constant."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    expr = number.node.expr
    if expr.free_symbols:
        return expr
    kind = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(number)]
    return kind(expr)


def example_or_symbol(size: Any) -> Any:
    """Its value in the call being compiled, or its symbol if a tensor's contents decide it."""
    return size if isinstance(size, int) else size.node.hint or symbolic(size)


def environment(fake_mode: Any) -> Any:
    return fake_mode.shape_env


def symbols_of(number: Any) -> list[sympy.Expr]:
    """Its expression before and after the shape environment's replacements."""
    return [number.node._expr, number.node.expr]


def example_of(shape_env: Any, expr: sympy.Expr) -> int | None:
    """The value in the call being compiled; None if it depends on a tensor's contents."""
    values = getattr(shape_env, "backed_var_to_val", None) or shape_env.var_to_val
    value = expr.xreplace(values)
    return int(value) if not getattr(value, "free_symbols", None) else None


def guess_of(number: Any) -> int:
    """`guess`, for an int or a SymInt."""
    return number if isinstance(number, int) else guess(number.node.shape_env, number.node.expr)


def guess(shape_env: Any, expr: sympy.Expr) -> int:
    """The example, with each symbol that has none at a small value within its range."""
    unknown = [symbol for symbol in expr.free_symbols if example_of(shape_env, symbol) is None]
    ranges = {symbol: shape_env.var_to_range[symbol] for symbol in unknown}
    chosen = {s: sympy.Integer(min(max(r.lower, 2), r.upper)) for s, r in ranges.items()}
    return example_of(shape_env, expr.xreplace(chosen)) or 0


def floor_divide(size: Any, divisor: Any) -> Any:
    """sympy's own `//` makes a fraction, which the shape environment cannot reason about."""
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(sympy.sympify(size), sympy.sympify(divisor))


def with_exact_quotients(size: sympy.Expr) -> sympy.Expr:
    """The shape environment leaves `n**2 // n` as it is."""
    from torch.utils._sympy.functions import FloorDiv

    def divided(dividend: Any, divisor: Any) -> Any:
        ratio = dividend / divisor
        is_whole = ratio.is_polynomial() and all(n.is_Integer for n in ratio.atoms(sympy.Number))
        return ratio if is_whole else FloorDiv(dividend, divisor)

    return size.replace(FloorDiv, divided) if size.has(FloorDiv) else size


def bounds(size: Any, lengths: Iterable[Any], longest: int) -> tuple[float, float]:
    """Of a size, if each symbol of `lengths` is at most `longest`, and the others are unknown."""
    from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

    modest = {symbol for length in lengths for symbol in sympy.sympify(length).free_symbols}
    if not size.free_symbols <= modest:
        return -math.inf, math.inf
    found = bound_sympy(size, dict.fromkeys(modest, ValueRanges(1, longest)))
    return float(found.lower), float(found.upper)


def fixed_by_guards(shape_env: Any) -> dict[sympy.Expr, sympy.Expr]:
    """Symbols and quotients that can take only one value, though they are still spelled out."""
    fixed = {}
    for condition in (guard.expr for guard in (shape_env.guards if shape_env else ())):
        if isinstance(condition, sympy.Eq):
            rest, term = shape_env.replace(condition.lhs - condition.rhs).as_coeff_Add()
            factor, unknown = term.as_coeff_Mul()
            if unknown.free_symbols and not (unknown.is_Add or unknown.is_Mul):
                fixed[unknown] = -rest / factor
    return fixed


def may_guard(shape_env: Any) -> bool:
    """Not if the user has stated a size's range, since a guard that narrows it is an error."""
    from torch.fx.experimental.symbolic_shapes import StrictMinMaxConstraint

    contexts = (fake.symbolic_context for fake in getattr(shape_env, "tracked_fakes", None) or ())
    stated = (each for context in contexts for each in getattr(context, "constraint_sizes", ()))
    return not any(isinstance(each, StrictMinMaxConstraint) for each in stated)


def always(shape_env: Any, condition: Any) -> bool:
    return bool(shape_env._maybe_evaluate_static(condition))


def guard(shape_env: Any, condition: Any) -> bool:
    """Decide by the example, and make the compiled graph depend on the answer."""
    return bool(shape_env.evaluate_expr(condition))


def to_symint(shape_env: Any, expr: sympy.Expr) -> torch.SymInt:
    return shape_env.create_symintnode(expr, hint=example_of(shape_env, expr))


def emit_symbolic(graph: fx.Graph, expr: sympy.Expr, known: Mapping[sympy.Expr, fx.Node]) -> Any:
    """Append the nodes that compute an expression from those of its symbols."""
    from torch.utils._sympy.interp import sympy_interp
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    tracer = fx.proxy.GraphAppendingTracer(graph)

    def rounding(function: Callable[..., int]) -> Any:
        """Python's built-in function would need a concrete number."""
        return staticmethod(
            lambda x, dtype: tracer.create_proxy("call_function", function, (x,), {})
        )

    class Emitter(PythonReferenceAnalysis):
        ceil_to_int, floor_to_int = rounding(math.ceil), rounding(math.floor)
        trunc_to_int, round_to_int = rounding(math.trunc), rounding(round)
        int_truediv = staticmethod(operator.truediv)

    proxies = {symbol: fx.Proxy(known[symbol], tracer) for symbol in expr.free_symbols}
    result = sympy_interp(Emitter, proxies, expr)
    return result.node if isinstance(result, fx.Proxy) else result
