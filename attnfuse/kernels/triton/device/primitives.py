"""The primitives and conversions that take more than one Triton operation."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def floor_divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """Only sizes are divided. Triton takes neighbouring dividends to share a quotient, which is
    wrong for negative ones: https://github.com/triton-lang/triton/issues/7749"""
    divisor = tl.where(y == 0, 1, y)
    size = tl.abs(tl.abs(x) // divisor)  # the least integer is still negative after the inner abs
    is_negative = (x < 0) != (divisor < 0)
    quotient = tl.where(is_negative, -size, size)
    return tl.where(is_negative & (quotient * divisor != x), quotient - 1, quotient)


@triton.jit
def remainder(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - floor_divide(x, y) * tl.where(y == 0, 1, y)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def tanh(x: tl.tensor, NVIDIA: tl.constexpr) -> tl.tensor:
    """Within a few ulps. A soft cap would multiply the error of the hardware's tanh."""
    square = x * x
    # A minimax fit of (tanh(x) / x - 1) / x^2. Near zero, the formula below would cancel.
    series = tl.fma(square, 0.0164374355, -0.052671738)
    series = tl.fma(series, square, 0.133207247)
    series = tl.fma(series, square, -0.333329469)
    grown = 1.0 + tl.exp2(x * 2.8853900817779268)
    if NVIDIA:  # within one ulp, and without the five instructions that guard a quotient's range
        inverse = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [grown], tl.float32, is_pure=True, pack=1
        )
    else:
        inverse = 1.0 / grown
    return tl.where(square < 0.3025, tl.fma(series * square, x, x), tl.fma(inverse, -2.0, 1.0))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def random(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    both = seed ^ row
    first = _mix(_mix(both.to(tl.uint32)) ^ (both >> 32).to(tl.uint32))
    second = _mix(first ^ (seed >> 16).to(tl.uint32))
    return (_mix(_mix(first + column.to(tl.uint32)) ^ second) >> 8).to(tl.float32) * (1 / 16777216)


@triton.jit
def from_e5m2(byte: tl.tensor) -> tl.tensor:
    return (byte.to(tl.uint16) << 8).to(tl.float16, bitcast=True)


@triton.jit
def from_e4m3(byte: tl.tensor) -> tl.tensor:
    """For hardware without the type: the same fields in a float16, whose bias is 8 more."""
    bits = byte.to(tl.uint16)
    magnitude = bits & 0x7F
    fields = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | ((bits & 0x80) << 8)
    return fields.to(tl.float16, bitcast=True) * 256.0


@triton.jit
def to_fp8(
    x: tl.tensor,
    MANTISSA: tl.constexpr,
    LARGEST: tl.constexpr,
    OVERFLOW: tl.constexpr,
    INFINITY: tl.constexpr,
) -> tl.tensor:
    """The byte nearest to a float32, ties to even. The hardware's cast always saturates, and
    PyTorch's does not, so the bytes for a number past LARGEST and for infinity are given."""
    BIAS: tl.constexpr = (1 << (6 - MANTISSA)) - 1
    DROPPED: tl.constexpr = 23 - MANTISSA
    signed = x.to(tl.int32, bitcast=True)
    bits = signed & 0x7FFFFFFF
    finite = tl.minimum(bits, 0x7F000000)
    rounded = finite + ((1 << (DROPPED - 1)) - 1) + ((finite >> DROPPED) & 1)
    normal = (rounded >> DROPPED) - ((127 - BIAS) << MANTISSA)
    # Adding a number whose last place is the smallest subnormal lets the adder do the rounding.
    ANCHOR: tl.constexpr = (128 - BIAS + DROPPED) << 23
    anchor = tl.full(x.shape, ANCHOR, tl.int32).to(tl.float32, bitcast=True)
    subnormal = (tl.abs(x) + anchor).to(tl.int32, bitcast=True) - ANCHOR
    byte = tl.where(bits < ((128 - BIAS) << 23), subnormal, normal)
    byte = tl.where(byte > LARGEST, OVERFLOW, byte)
    byte = tl.where(bits > 0x7F800000, 0x7F, tl.where(bits == 0x7F800000, INFINITY, byte))
    return (byte | ((signed >> 24) & 0x80)).to(tl.uint8)


@triton.jit
def spread(x: tl.tensor, like: tl.tensor) -> tl.tensor:
    return tl.broadcast_to(x, like.shape)
