"""ATen's pointwise operators, spelled in the IR's primitives. A new one is a row of FORMULAS."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from attnfuse.ir.build import convert
from attnfuse.ir.expr import Expr, apply, const, where
from attnfuse.ir.integers import intervals
from attnfuse.ir.primitives import PRIMITIVES, Op
from attnfuse.ir.transforms.checks import nonzero
from attnfuse.passes.reasons import Decline, Reason

# These keep their kind; every other argument is first promoted like the result.
CONDITIONS = ("condition", "mask")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isnan", "isinf", "isneginf", "isposinf")
# These take booleans as 0 and 1.
ORDERINGS = ("lt", "le", "gt", "ge", "sign", "clamp", "clamp_min", "clamp_max")


def _logical(name: str) -> Callable[..., Expr]:
    def rule(*args: Expr) -> Expr:
        if any(arg.kind != "bool" for arg in args):
            raise Decline(Reason.BITS)
        return ~apply(Op.EQ, *args) if name == "xor" else apply(PRIMITIVES[name], *args)

    return rule


def _as_bools(name: str) -> Callable[..., Expr]:
    return lambda *args: _logical(name)(*(convert(arg, "bool") for arg in args))


def _or_on_bools(op: Op, logical: Op) -> Callable[..., Expr]:
    return lambda x, y: apply(logical if x.kind == "bool" else op, x, y)


def _add(x: Expr, y: Expr, alpha: Expr | int = 1) -> Expr:
    return x | y if x.kind == "bool" else x + y * alpha


def _floor(x: Expr) -> Expr:
    return x if x.kind == "int" else apply(Op.FLOOR, x)


def _sign(x: Expr) -> Expr:
    """The floor gives x a gradient of zero, as eager does. Comparisons alone would give it none."""
    return where(apply(Op.EQ, x, 0), _floor(x), convert(x > 0, x.kind) - convert(x < 0, x.kind))


def _trunc(x: Expr) -> Expr:
    return where(x < 0, -_floor(-x), _floor(x))


def _divide(x: Expr, y: Expr, rounding_mode: str | None = None) -> Expr:
    if rounding_mode is None:
        return x / y
    if x.kind == "float":
        # ATen rounds the exact quotient, which x / y can miss by one.
        raise Decline(Reason.FLOAT_QUOTIENT)
    y = _nonzero(y)
    if rounding_mode == "floor":
        return x // y
    magnitude = apply(Op.ABS, x) // apply(Op.ABS, y)
    return where(apply(Op.EQ, x < 0, y < 0), magnitude, -magnitude)


def _remainder(x: Expr, y: Expr) -> Expr:
    if x.kind == "float":
        raise Decline(Reason.FLOAT_REMAINDER)
    return x % _nonzero(y)


def _nonzero(divisor: Expr) -> Expr:
    if divisor.is_const(0):
        raise Decline(Reason.ZERO_DIVISOR)
    return nonzero(divisor) if Op.LOAD in divisor.ops or divisor.axes else divisor


def _fmod(x: Expr, y: Expr) -> Expr:
    if x.kind == "float":
        raise Decline(Reason.FLOAT_REMAINDER)
    return x - _divide(x, y, "trunc") * y


def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    """With a tie the gradient goes to x, unlike that of `max`."""
    x = x if low is None else _bounded(x, x < low, low, Op.MAX)
    return x if high is None else _bounded(x, x > high, high, Op.MIN)


def _bounded(x: Expr, beyond: Expr, bound: Expr, op: Op) -> Expr:
    if x.kind == "int":
        return apply(op, x, bound)
    return where(beyond | ~apply(Op.EQ, bound, bound), bound, x)


def _power(x: Expr, y: Expr) -> Expr:
    if y.is_const() and y.value in range(1, 9):
        return math.prod([x] * (int(y.value) - 1), start=x)  # type: ignore[type-var]
    if x.kind == "float" and y.is_const() and y.value in (0.5, -0.5, -1, -2):
        positive = apply(Op.SQRT, x) if abs(y.value) == 0.5 else _power(x, -y)
        return positive if y.value > 0 else 1.0 / positive
    if x.kind == "float" and x.is_const() and 0 < x.value < math.inf:
        return apply(Op.EXP, y * math.log(x.value))
    if x.kind != "float":
        raise Decline(Reason.POWER)
    is_zero = apply(Op.EQ, x, 0.0)
    size = apply(Op.EXP, y * apply(Op.LOG, where(is_zero, 1.0, _magnitude(x))))
    size = where(is_zero & (y > 0), 0.0, where(is_zero & (y < 0), math.inf, size))
    signed = where(_floor(y) < y, math.nan, where(_is_odd(y), -1.0, 1.0))
    found = where(x < 0, signed, 1.0) * size
    return where(apply(Op.EQ, y, 1.0) & is_zero, x, found)


def _sigmoid(x: Expr) -> Expr:
    small = apply(Op.EXP, -_magnitude(x))  # never overflows, so neither does its gradient
    return where(x < 0, small, 1.0) / (1.0 + small)


def _magnitude(x: Expr) -> Expr:
    """|x| with a slope of one at zero."""
    return where(x < 0, -x, x)


def _log1p(x: Expr) -> Expr:
    whole = 1.0 + x
    # The correction is what rounding took from x.
    lost = where(
        whole < 2.0, apply(Op.DETACH, (x - (whole - 1.0)) / apply(Op.MAX, whole, 0.5)), 0.0
    )
    return apply(Op.LOG, whole) + lost


def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    linear = x * beta > threshold
    return where(linear, x, _log1p(apply(Op.EXP, where(linear, 0.0, x * beta))) / beta)


def _erf(x: Expr) -> Expr:
    """Abramowitz and Stegun's 7.1.26, which is within 1.5e-7."""
    t, series = 1.0 / (1.0 + 0.3275911 * _magnitude(x)), const(0.0)
    for coefficient in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = (series + coefficient) * t
    tail = series * apply(Op.EXP, -(x * x))
    return where(x < 0, tail - 1.0, 1.0 - tail)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "none":
        return x * 0.5 * (1.0 + _erf(x * math.sqrt(0.5)))
    return x * 0.5 * (1.0 + apply(Op.TANH, (x + x * x * x * 0.044715) * math.sqrt(2 / math.pi)))


def logaddexp(x: Expr, y: Expr) -> Expr:
    larger, smaller = where(x < y, y, x), where(x < y, x, y)
    gap = where(_is_infinite(larger) & apply(Op.EQ, x, y), 0.0, smaller - larger)
    return larger + _log1p(apply(Op.EXP, gap))


def _is_infinite(x: Expr) -> Expr:
    return apply(Op.EQ, apply(Op.ABS, x), math.inf) if x.kind == "float" else const(False)


def _nan_to_num(x: Expr, nan: Any, high: Any, low: Any, *, dtype: torch.dtype) -> Expr:
    if x.kind != "float":
        return x
    limit = torch.finfo(dtype).max
    nan, high, low = (
        const(d) if v is None else v for v, d in ((nan, 0.0), (high, limit), (low, -limit))
    )
    finite = where(apply(Op.EQ, x, math.inf), high, where(apply(Op.EQ, x, -math.inf), low, x))
    found = where(apply(Op.EQ, x, x), finite, nan)
    is_weights = Op.SOFTMAX in x.ops and nan.is_const(0)
    return Expr(Op.NAN_TO_ZERO, "float", (x, found)) if is_weights else found


def _round(x: Expr, decimals: Expr | None = None) -> Expr:
    """Ties go to the even neighbour."""
    if decimals is not None:
        raise Decline(Reason.NO_RULE, "round(decimals=...)")
    if x.kind == "int":
        return x
    low = _floor(x)
    is_up = (x - low > 0.5) | (apply(Op.EQ, x - low, 0.5) & _is_odd(low))
    return where(is_up, low + 1.0, low)


def _is_odd(whole: Expr) -> Expr:
    return _floor(whole * 0.5) * 2.0 < whole


def _expm1(x: Expr) -> Expr:
    near = where(_magnitude(x) < 0.1, x, 0.0)
    series = near * (1.0 + near * (0.5 + near * (1 / 6 + near * (1 / 24 + near / 120))))
    return where(_magnitude(x) < 0.1, series, apply(Op.EXP, x) - 1.0)


def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return where(x > 0, x, _expm1(where(x > 0, 0.0, x) * input_scale) * alpha) * scale


def _xlogy(x: Expr, y: Expr) -> Expr:
    is_zero = apply(Op.EQ, x, 0.0) & apply(Op.EQ, y, y)
    return x * apply(Op.LOG, where(is_zero & (y <= 0), 1.0, y))


def _bits_and(x: Expr, y: Expr) -> Expr:
    """With one run of ones, such as 0x0F or 0xF0."""
    x, y = (y, x) if x.is_const() else (x, y)
    lowest = y.value & -y.value if y.is_const() and y.kind == "int" and y.value > 0 else 0
    count = y.value // lowest + 1 if lowest else 3
    if count & (count - 1) or count > 2**62:
        return _logical("and")(x, y)
    return x // lowest % count * lowest


def _power_of_two(shift: Expr) -> Expr:
    """For a shift of 0 to 31, which is all that unpacking needs."""
    if shift.is_const() and 0 <= shift.value < 32:
        return const(2**shift.value)
    low, high = intervals([shift])[shift]
    if low < 0 or high >= 32:
        raise Decline(Reason.BITS)
    return math.prod(
        (
            where(apply(Op.EQ, shift // 2**n % 2, 1), 2**2**n, 1)
            for n in range(int(high).bit_length())
        ),
        start=const(1),
    )


# Each takes the operator's arguments in the order of its schema, numbers and tensors as Exprs.
FORMULAS: dict[str, Callable[..., Expr]] = {
    **{str(op): partial(apply, op) for op in (Op.NEG, Op.ABS, Op.EXP, Op.LOG, Op.TANH, Op.SQRT)},
    **{str(op): partial(apply, op) for op in (Op.EQ, Op.LT, Op.LE, Op.WHERE)},
    **{f"logical_{name}": _as_bools(name) for name in ("and", "or", "xor", "not")},
    **{f"bitwise_{name}": _logical(name) for name in ("and", "or", "xor", "not")},
    **{f"__{name}__": _logical(name) for name in ("and", "or", "xor")},
    **dict.fromkeys(("bitwise_and", "__and__"), _bits_and),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), lambda x, n: x // _power_of_two(n)),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), lambda x, n: x * _power_of_two(n)),
    "add": _add,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": _or_on_bools(Op.MUL, Op.AND),
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "remainder": _remainder,
    "fmod": _fmod,
    "addcmul": lambda x, y, z, factor: x + factor * y * z,
    "addcdiv": lambda x, y, z, factor: x + factor * y / z,
    "lerp": lambda x, y, share: x + share * (y - x),
    "reciprocal": lambda x: 1.0 / x,
    "rsqrt": lambda x: 1.0 / apply(Op.SQRT, x),
    "pow": _power,
    "exp2": lambda x: apply(Op.EXP, x * math.log(2)),
    "log2": lambda x: apply(Op.LOG, x) / math.log(2),
    "log10": lambda x: apply(Op.LOG, x) / math.log(10),
    "log1p": _log1p,
    "logaddexp": logaddexp,
    "sigmoid": _sigmoid,
    "log_sigmoid_forward": lambda x: where(x < 0, x, 0.0) - _log1p(apply(Op.EXP, -_magnitude(x))),
    "silu": lambda x: x * _sigmoid(x),
    "softplus": _softplus,
    "erf": _erf,
    "expm1": _expm1,
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, const(1.0), 1.0 / alpha),
    "mish": lambda x: x * apply(Op.TANH, _softplus(x, const(1.0), const(20.0))),
    "hardsigmoid": lambda x: where(x <= -3, 0.0, where(x >= 3, 1.0, x / 6.0 + 0.5)),
    "hardswish": lambda x: x * where(x <= -3, 0.0, where(x >= 3, 1.0, x / 6.0 + 0.5)),
    "threshold": lambda x, limit, fill: where(x <= limit, fill, x),
    "xlogy": _xlogy,
    "special_entr": lambda x: where(x < 0, -math.inf, -_xlogy(x, x)),
    "round": _round,
    "gelu": _gelu,
    "relu": lambda x: where(x <= 0, 0, x),
    "leaky_relu": lambda x, slope: where(x > 0, x, x * slope),
    "hardtanh": lambda x, low, high: where(x <= low, low, where(x >= high, high, x)),
    "sign": _sign,
    "floor": _floor,
    "ceil": lambda x: -_floor(-x),
    "trunc": _trunc,
    "maximum": _or_on_bools(Op.MAX, Op.OR),
    "minimum": _or_on_bools(Op.MIN, Op.AND),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "ne": lambda x, y: ~apply(Op.EQ, x, y),
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": lambda x: ~apply(Op.EQ, x, x),
    "isinf": _is_infinite,
    "isneginf": lambda x: _is_infinite(x) & (x < 0),
    "isposinf": lambda x: _is_infinite(x) & (x > 0),
    "masked_fill": lambda x, mask, fill: where(mask, fill, x),
    "nan_to_num": _nan_to_num,
}
