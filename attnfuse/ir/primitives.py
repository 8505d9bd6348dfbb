"""The pointwise primitives that every lowering implements, each defined by its PyTorch meaning.

Richer operators (sigmoid, clamp, softplus, ...) are spelled with these when they are recognised,
so they cost the kernels nothing.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Primitive:
    # One letter an argument, then the result: b bool, i int, f float, n int or float, a any.
    # Every n or a in one signature is the same kind.
    signature: str
    reference: Callable[..., Tensor]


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


ROUNDINGS = ("round_bf16", "round_f16")

PRIMITIVES = {
    "add": Primitive("nn>n", torch.add),
    "sub": Primitive("nn>n", torch.sub),
    "mul": Primitive("nn>n", torch.mul),
    "div": Primitive("ff>f", torch.div),
    # Both round towards minus infinity, as Python's do. A divisor of zero counts as one.
    "floordiv": Primitive("ii>i", lambda x, y: torch.div(x, _nonzero(y), rounding_mode="floor")),
    "mod": Primitive("ii>i", lambda x, y: torch.remainder(x, _nonzero(y))),
    "neg": Primitive("n>n", torch.neg),
    "abs": Primitive("n>n", torch.abs),
    # Both pass a NaN on.
    "min": Primitive("nn>n", torch.minimum),
    "max": Primitive("nn>n", torch.maximum),
    "exp": Primitive("f>f", torch.exp),
    "log": Primitive("f>f", torch.log),
    "tanh": Primitive("f>f", torch.tanh),
    "sqrt": Primitive("f>f", torch.sqrt),
    "floor": Primitive("f>f", torch.floor),
    "lt": Primitive("nn>b", torch.lt),
    "le": Primitive("nn>b", torch.le),
    "eq": Primitive("aa>b", torch.eq),
    "and": Primitive("bb>b", torch.logical_and),
    "or": Primitive("bb>b", torch.logical_or),
    "not": Primitive("b>b", torch.logical_not),
    "where": Primitive("baa>a", torch.where),
    "to_float": Primitive("i>f", Tensor.float),
    "to_int": Primitive("f>i", Tensor.long),
    "round_bf16": Primitive("f>f", lambda x: x.bfloat16().float()),
    "round_f16": Primitive("f>f", lambda x: x.half().float()),
    "detach": Primitive("f>f", Tensor.detach),
    # checked(index, size) clamps into [0, size), so no access can stray. A launch first
    # verifies that the clamp changes nothing: see `Program.checks`.
    "checked": Primitive("ii>i", _checked),
    # random(seed, row, column) is uniform on [0, 1), and the same in every lowering.
    "random": Primitive("iii>f", _random),
}
