"""Decoding reads whole tiles as four streams, so it meets the keys out of their order."""

import math

import pytest
import torch

from tests.kernels import programs
from tests.kernels.cpu.test_head_bundles import token_major
from tests.kernels.cpu.workloads import CPU
from tests.kernels.programs import BF16, F32, Shape

KEYS = 1500  # more than two stretches of tiles, and a part of one
VARIANTS = {
    "causal": programs.causal,
    "window": lambda n: programs.window(n, width=900),
    "ALiBi": programs.alibi,
    "a weight for each key": programs.weighted,
    "a mask with empty rows": lambda n: programs.boolean_mask(
        n, torch.finfo(n.dtype).min, empty_rows=True
    ),
    "fp8": programs.fp8,
}


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_a_long_row_in_either_layout(name, dtype):
    case = VARIANTS[name](Shape(2, KEYS, heads=2, size=64, dtype=dtype))
    case.check(CPU)
    token_major(case).check(CPU)


def test_what_lies_before_a_window_is_not_used():
    case = token_major(VARIANTS["window"](Shape(2, KEYS, heads=2, size=64, dtype=BF16)))
    expected = case.run(CPU)
    for name in "kv":
        case.tensors[name][:, :, : KEYS - 901] = math.nan
    assert torch.equal(case.run(CPU), expected)
