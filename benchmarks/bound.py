"""Biases under which a bound proves many weights to be zero."""

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from benchmarks import variants
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Row, compiled, race

_SHAPE = (1, 8, 8192, 64)
_CAUSAL = f"{OURS}, plain causal"


def biases(machine: Machine) -> Iterator[Job]:
    """8 heads of 64 at 8,192 tokens. Brackets give the time over that of plain causal attention.
    ALiBi has the usual slopes, and the forget gates are the log-sigmoid of a normal number plus 3.
    Under the gentle slopes, a hundredth of ALiBi's, nothing can be skipped."""
    for name in ("-10,000 added", "ALiBi", "forget gates", "gentle slopes"):
        yield functools.partial(_row, name, machine.dtype)


def _row(name: str, dtype: torch.dtype) -> Row:
    variant, causal = (variants.make(each, *_SHAPE[:3]) for each in (name, "causal"))
    functions = {
        OURS: compiled(variant.plain, OURS),
        _CAUSAL: compiled(causal.plain, OURS),
        "Flex": compiled(variant.flex),
    }
    args: list[Tensor] = [torch.randn(_SHAPE, dtype=dtype) for _ in "qkv"]
    contenders = {who: functools.partial(function, *args) for who, function in functions.items()}
    return race(name, dict(contenders), budget=8, unlike=[_CAUSAL])
