"""The path for a few rows, which reads narrow caches in forms of its own."""

import math

import pytest
import torch

from attnfuse.ir.build import rounded
from attnfuse.ir.expr import where
from tests.kernels import programs
from tests.kernels.cpu.workloads import CPU
from tests.kernels.programs import BF16, E4M3, E5M2, F32, Shape, b, h, j


@pytest.mark.parametrize("group", [1, 2, 3, 4, 7, 12, 13])
@pytest.mark.parametrize("keys", [1, 17, 64, 195])
def test_bf16_in_pairs(group, keys):
    programs.window(Shape(1, keys, group=group, size=96, dtype=BF16), width=100).check(CPU)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_stale_nan_that_shares_a_pair_with_a_visible_key(queries):
    case = programs.window(Shape(queries, 195, size=96, dtype=BF16), width=100)
    expected = case.run(CPU)
    for name in "kv":
        case.tensors[name][:, :, : 195 - queries - 99] = math.nan
    assert torch.equal(case.run(CPU), expected)


@pytest.mark.parametrize("storage", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_every_fp8_number_is_read_exactly(storage, dtype):
    case = programs.fp8(Shape(1, 1, batch=8, group=1, size=32, dtype=dtype), storage)
    numbers = torch.arange(256, dtype=torch.uint8).view(storage)
    case.tensors |= {"v": numbers.view(8, 1, 1, 32), "v_scale": torch.tensor([0.5])}
    exact = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(case.run(CPU).flatten(), numbers.to(dtype) / 2, **exact)


def test_fp8_with_a_scale_for_each_key_under_a_cast():
    for queries in (1, 70):
        n = Shape(queries, size=64, dtype=BF16)
        stored = {name: (n.randn(1, 1, n.keys, n.size) * 4).to(E4M3) for name in "kv"}
        stored["scale"] = n.randn(n.keys).float().abs() / 8 + 0.1
        programs.attention(
            n,
            lambda s, at: where(j <= programs.position, s, -math.inf),
            lambda s, n=n, **_: programs.softmax(s.masked_fill(n.distance < 0, -math.inf)),
            cache=(
                stored,
                lambda at, name, x: rounded(at(name, b, h, j, x) * at("scale", j), BF16),
                lambda name, scale, **given: given[name].to(scale.dtype) * scale[:, None],
            ),
        ).check(CPU)


@pytest.mark.parametrize("page", [1, 12, 32])
def test_page_sizes(page):
    programs.paged(Shape(1, 203, batch=2, heads=2), page).check(CPU)
