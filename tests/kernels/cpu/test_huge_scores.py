"""Backward must round each score as forward did, whichever way forward multiplied."""

import pytest
import torch

from tests.kernels import programs
from tests.kernels.cpu.workloads import CPU
from tests.kernels.programs import BF16, F32, Shape
from tests.kernels.test_gradients import check, fused_gradients


@pytest.mark.parametrize("score", [1e6, 1e8])
@pytest.mark.parametrize("queries", [1, 6, 7, 70, 217])
@pytest.mark.parametrize("dtype, invariant", [(F32, False), (F32, True), (BF16, False)], ids=str)
def test_the_values_get_every_rows_whole_gradient(dtype, invariant, queries, score, set_threads):
    set_threads(4)  # cuts 217 queries into blocks of which the last has two rows
    n = Shape(queries, 300, size=64, dtype=dtype)
    case = programs.causal(n).changed(invariant=invariant)
    for name in "qk":
        case.tensors[name] *= score**0.5
    d_out = torch.ones(case.site.out.sizes(case.ints), dtype=dtype)
    (d_v,) = fused_gradients(case, CPU, ["v"], d_out)
    assert d_v[..., 0].float().sum() == queries * n.group
    check(case, CPU, ["v"])


@pytest.mark.parametrize("queries", [1, 70])
def test_the_scales_of_an_fp8_cache(queries):
    case = programs.fp8(Shape(queries, size=32))
    names = ["q", "k_scale", "v_scale"]
    check(case, CPU, names)
    case.tensors["q"] *= 1e7
    check(case, CPU, names)
