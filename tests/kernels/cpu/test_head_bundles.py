"""Decoding takes heads that lie together in each token through the keys as a bundle."""

import math

import pytest
import torch

from attnfuse.ir.expr import where
from tests.kernels import programs
from tests.kernels.cpu.workloads import CPU
from tests.kernels.programs import BF16, F32, MINIMUM, Shape, b, head, j


def token_major(case):
    for name in "kv":
        case.tensors[name] = case.tensors[name].transpose(1, 2).contiguous().transpose(1, 2)
    return case


@pytest.mark.parametrize("threads", [1, 3, 7])
@pytest.mark.parametrize("heads, group", [(2, 1), (3, 3), (8, 4), (17, 2), (20, 7), (32, 12)])
@pytest.mark.parametrize("keys", [1, 67, 700])
def test_bundles_of_any_size(set_threads, threads, heads, group, keys):
    set_threads(threads)
    programs.paged(Shape(1, keys, batch=2, heads=heads, group=group)).check(CPU)


@pytest.mark.parametrize("variant", [programs.window, programs.fp8])
def test_narrow_caches(variant):
    token_major(variant(Shape(2, 195, heads=3, group=3, size=96, dtype=BF16))).check(CPU)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("fill", [-math.inf, MINIMUM])
def test_heads_that_are_masked_differently(set_threads, threads, fill):
    set_threads(threads)
    n = Shape(1, 700, batch=2, heads=4)
    mask = n.chance(0.7, n.batch, 8, n.keys)
    mask[:, 2:4, :200] = mask[:, 5, 300:] = mask[0, 0:2] = False
    case = programs.attention(
        n,
        lambda s, at: where(at("mask", b, head, j), s, fill),
        lambda s, mask, **_: programs.softmax(s.masked_fill(~mask[:, :, None], fill)),
        {"mask": mask},
    )
    token_major(case).check(CPU)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=str)
def test_stale_nans_outside_the_window(dtype):
    case = token_major(programs.window(Shape(1, 195, heads=3, size=96, dtype=dtype), width=100))
    expected = case.run(CPU)
    for name in "kv":
        case.tensors[name][:, :, :95] = math.nan
    assert torch.equal(case.run(CPU), expected)


@pytest.mark.parametrize("queries", [1, 20])
def test_a_cache_in_two_parts(queries):
    programs.segments(Shape(queries, 131, heads=2, size=32, dtype=BF16)).check(CPU)
