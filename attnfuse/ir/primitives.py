"""What a node of an expression can do. A *primitive* is pointwise, and every lowering has it.

Richer operators (sigmoid, clamp, softplus, ...) are spelled in primitives when they are recognised,
so they cost the kernels nothing.
"""

import enum
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _nonzero(divisor: Tensor) -> Tensor:
    return torch.where(divisor == 0, 1, divisor)


def _checked(index: Tensor, size: Tensor) -> Tensor:
    return torch.minimum(index, size - 1).clamp(min=0)


def _mix(x: Tensor) -> Tensor:
    """A bijection of 32-bit words in which every bit affects every other."""
    for shift, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x = ((x ^ (x >> shift)) * multiplier) & 0xFFFFFFFF
    return x ^ (x >> 15)


def _random(seed: Tensor, row: Tensor, column: Tensor) -> Tensor:
    low = 0xFFFFFFFF
    first = _mix(_mix((seed ^ row) & low) ^ (((seed ^ row) >> 32) & low))
    second = _mix(first ^ ((seed >> 16) & low))
    return (_mix(_mix((first + column) & low) ^ second) >> 8).float() * 2.0**-24


class Op(enum.Enum):
    """A primitive has a signature, and the PyTorch function that defines it.

    A signature has a letter for each argument and then for the result: b bool, i int, f float,
    n int or float, a any. Every n or a in one signature is the same kind.
    """

    ADD = "nn>n", torch.add
    SUB = "nn>n", torch.sub
    MUL = "nn>n", torch.mul
    DIV = "ff>f", torch.div
    # Both round towards minus infinity, as Python's do. A divisor of zero counts as one.
    FLOORDIV = "ii>i", lambda x, y: torch.div(x, _nonzero(y), rounding_mode="floor")
    MOD = "ii>i", lambda x, y: torch.remainder(x, _nonzero(y))
    NEG = "n>n", torch.neg
    ABS = "n>n", torch.abs
    # Both pass a NaN on.
    MIN = "nn>n", torch.minimum
    MAX = "nn>n", torch.maximum
    EXP = "f>f", torch.exp
    LOG = "f>f", torch.log
    TANH = "f>f", torch.tanh
    SQRT = "f>f", torch.sqrt
    FLOOR = "f>f", torch.floor
    LT = "nn>b", torch.lt
    LE = "nn>b", torch.le
    EQ = "aa>b", torch.eq
    AND = "bb>b", torch.logical_and
    OR = "bb>b", torch.logical_or
    NOT = "b>b", torch.logical_not
    WHERE = "baa>a", torch.where
    TO_FLOAT = "i>f", Tensor.float
    TO_INT = "f>i", Tensor.long
    ROUND_BF16 = "f>f", lambda x: x.bfloat16().float()
    ROUND_F16 = "f>f", lambda x: x.half().float()
    DETACH = "f>f", Tensor.detach
    # checked(index, size) clamps into [0, size), so no access can stray. A launch first
    # verifies that the clamp changes nothing: see `transforms/checks.py`.
    CHECKED = "ii>i", _checked
    # random(seed, row, column) is uniform on [0, 1), and the same in every lowering.
    RANDOM = "iii>f", _random

    CONST = ()  # the node's `value` is a Python number
    PARAM = ()  # `value` is a position in the call's list of ints
    AXIS = ()  # `value` is a name; it runs over [0, args[0])
    LOAD = ()  # `value` is an Operand, and `args` holds an index for each dimension
    DOT = ()  # the sum over the axis args[0] of args[1] * args[2]
    GIVEN = ()  # `value` names a float that the kernel supplies, such as a cotangent

    # Only while a site is recognised: see `passes/recognise/weights.py`.
    SOFTMAX = ()  # of a score and perhaps a sink; `value` is True if an empty row gives zero
    REDUCE = ()  # over the axis args[0]; `value` is a RowOp
    NAN_TO_ZERO = ()  # of weights, and then the same spelled in primitives
    SEGMENT_SUM = ()  # of a gate, a query and a key: the gates after the key, up to the query
    LISTED = ()  # whether args[1] equals args[2] anywhere along the axis args[0]
    OUTPUT = ()  # of a kernel; `value` says which

    EXP2 = ()  # only on the way to Triton

    # Only on the way to C++: see `kernels/cpu/addresses.py`.
    FETCH = ()  # `value` is an Operand, and args[0] an offset in elements
    UNPACK = ()  # of the first byte's fetch and the feature; `value` is (Nibbles, the head size)
    STRIDE = ()  # `value` is (operand, dimension)
    LITERAL = ()  # an integer that is written into the source
    LOCAL = ()  # a vector that the template supplies; `value` is its C++ name

    def __new__(cls, *definition: Any) -> "Op":
        member = object.__new__(cls)
        member._value_ = len(cls.__members__)  # or equal definitions would be one member
        return member

    def __init__(self, signature: str = "", reference: Callable[..., Tensor] | None = None) -> None:
        self.signature = signature
        self.reference: Any = reference

    def __str__(self) -> str:
        return self.name.lower()

    __hash__ = object.__hash__  # Enum's own runs in Python, and expressions hash ops all the time


PRIMITIVES = {str(op): op for op in Op if op.signature}
ROUNDING_TO = {torch.bfloat16: Op.ROUND_BF16, torch.float16: Op.ROUND_F16}
ROUNDINGS = tuple(ROUNDING_TO.values())
