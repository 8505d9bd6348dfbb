"""Each way in which the Triton kernels save work: that it is taken, and where it must not be."""

import math

import pytest
import torch
import triton
import triton.language as tl

from attnfuse import serving
from attnfuse.errors import IndexOutOfRange
from attnfuse.ir.expr import where
from attnfuse.kernels.triton import runtime
from attnfuse.kernels.triton.device import primitives
from attnfuse.kernels.triton.printer import Module
from attnfuse.kernels.triton.runtime import Launch
from attnfuse.runtime import ops
from attnfuse.serving.ops import flash
from tests.kernels import programs, test_gradients
from tests.kernels.programs import BF16, Shape, assert_accurate, j, softmax
from tests.probes import largest_allocation

pytestmark = pytest.mark.gpu


def names(launches):
    return [launch.kernel.fn.__name__ for launch in launches]


@pytest.mark.parametrize("offset", [0, 1])
def test_tma_fetches_aligned_tensors_only(device, launched, offset):
    if device.type == "cuda" and torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("this GPU's table has no tiles for TMA")
    case = programs.causal(Shape(200, 333, batch=2, heads=2, group=1, size=40, dtype=BF16))
    for name, x in case.tensors.items():  # heads inside, and NaN after the last key and feature
        wider = torch.full((x.shape[0], x.shape[2] + 1, x.shape[1], 48), math.nan, dtype=BF16)
        case.tensors[name] = wider[:, :-1, :, offset : 40 + offset].transpose(1, 2).copy_(x)
    case.check(device)
    test_gradients.check(case, device)
    assert {launch.arguments[1] != 0 for launch in launched} == {offset == 0}


def test_merging_goes_back_for_hidden_keys_by_tma(device, launched):
    n = Shape(40, 600, group=1, dtype=BF16)
    programs.boolean_mask(n, torch.finfo(BF16).min, empty_rows=True).check(device)
    assert names(launched)[-1] == "merge"


@pytest.mark.parametrize("factor", [-0.5, 0.0, 3.0, 1e-9])
@pytest.mark.parametrize("fill", [-math.inf, -1e4])
def test_a_factor_on_a_masked_score(device, factor, fill):
    n = Shape(70, 150)
    case = programs.attention(
        n,
        lambda s, at: where(j <= programs.position, s * factor, fill),
        lambda s, **_: softmax((s * factor).masked_fill(n.distance < 0, fill)),
    )
    case.check(device)
    test_gradients.check(case, device)


def test_saturated_rows_in_full_tiles_give_their_scores_no_gradient(device):
    n = Shape(128, 128, group=1, size=128)
    case = programs.attention(n)
    case.tensors["k"] = torch.eye(128)[None, None] * 40
    case.tensors["q"] = case.tensors["k"] + n.randn(128, 128) / 100  # scores of 141 and about 0
    d_out = n.randn(*case.site.out.sizes(case.ints))
    for gradient in test_gradients.fused_gradients(case, device, ["q", "k"], d_out):
        assert not gradient.any()


def test_tied_huge_scores_in_full_tiles_share_the_weight(device):
    case = programs.attention(Shape(64, 128, group=1))
    q, k = ((case.tensors[name] * 8).round() * 2**14 for name in "qk")  # their products are exact
    case.tensors |= {"q": q, "k": k[:, :, :64].repeat(1, 1, 2, 1)}
    case.check(device)
    test_gradients.check(case, device, ["v"])


@triton.jit
def _tanh(x, NVIDIA: tl.constexpr):
    place = x + tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(place, primitives.tanh(tl.load(place), NVIDIA))


def test_tanh_is_within_a_few_ulps(device):
    x = torch.cat([torch.linspace(0.3, 2, 6144), torch.logspace(-30, 30, 2046)])
    x = torch.cat([x, torch.tensor([math.inf, math.nan])])
    x = torch.cat([x, -x])
    found, is_nvidia = x.to(device, copy=True), device.type == "cuda" and not torch.version.hip
    runtime.run([Launch(_tanh, (4,), (found, is_nvidia))], found.device)
    exact = x.double().tanh()
    torch.testing.assert_close(found.cpu().double(), exact, rtol=2**-21, atol=0, equal_nan=True)


def test_backward_makes_no_float32_copy(device, launched):
    if device.type != "cpu":
        pytest.skip("the probe sees the CPU's allocator")
    arguments = programs.causal(Shape(64, 64, group=1, size=64, dtype=BF16)).arguments(device)
    out, stats = ops.attention_with_stats(*arguments)
    call = (*arguments, out, stats, out.clone(), torch.zeros_like(stats[1:]), [0, 1, 2])
    ops.site_gradients(*call)
    launched.clear()
    with pytest.MonkeyPatch.context() as patch:  # the interpreter allocates too
        patch.setattr(runtime, "run", lambda some, _: launched.extend(some))
        assert largest_allocation(lambda: ops.site_gradients(*call)) == out.nbytes
    assert names(launched) == ["row_gradients", "key_gradients"]


def test_elements_that_no_program_reads_have_no_gradient(device, monkeypatch):
    monkeypatch.setattr(torch, "empty", lambda *a, **k: torch.ones(*a, **k))
    case = programs.causal(Shape(20, 70))
    case.ints[4] = 60  # of the 70 keys
    d_out = torch.randn(case.site.out.sizes(case.ints))
    (d_key,) = test_gradients.fused_gradients(case, device, ["k"], d_out)
    assert d_key[:, :, :60].any() and not d_key[:, :, 60:].any()


@pytest.mark.parametrize("first", [0, 7])
def test_packed_sequences_share_their_tiles(device, launched, first):
    lengths = [1, 0, 300, 1, 64, 0, 65, *[1] * 9]
    starts = torch.tensor([first, *lengths]).cumsum(0).int()
    tensors = [torch.randn(first + sum(lengths) + 3, heads, 16) for heads in (4, 2, 2, 4)]

    def dense(q, k, v):
        sequence = torch.bucketize(torch.arange(len(q)), starts, right=True)
        k, v = (x.repeat_interleave(2, 1).transpose(0, 1) for x in (k, v))
        hidden = (sequence[:, None] != sequence).logical_or(torch.ones(len(q), len(q)).triu(1))
        weights = (q.transpose(0, 1) @ k.mT / 4).masked_fill(hidden, -math.inf).softmax(-1)
        owned = (sequence > 0) & (sequence <= len(lengths))
        return (weights @ v).transpose(0, 1) * owned[:, None, None]

    def fused(q, k, v):
        at = starts.to(device)
        return serving.flash_attn_varlen_func(q, k, v, at, at, 300, 300, causal=True)

    def results(function, to):
        *leaves, d_out = (x.to(to, copy=True).requires_grad_() for x in tensors)
        out = function(*leaves)
        return [x.cpu() for x in (out.detach(), *torch.autograd.grad(out, leaves, d_out))]

    found = results(fused, device), results(dense, torch.float64), results(dense, torch.float32)
    for three in zip(*found):
        assert_accurate(*three, terms=8.0)
    for launch in (x for x in launched if "verify" not in names([x])):
        tile = launch.arguments[-1]
        by_key = "key_gradients" in names([launch])
        lanes, height = (len(tensors[0]), tile.KEYS) if by_key else (2 * len(tensors[0]), tile.ROWS)
        assert launch.grid[0] == 2 * (lanes // height.value + len(lengths))


def test_a_new_length_prints_nothing_unless_it_needs_other_text(device, monkeypatch):
    printed, source = [], Module.source
    monkeypatch.setattr(Module, "source", lambda self: (printed.append(1), source(self))[1])
    programs.window(Shape(5, 70, group=2), 41).check(device)
    printed.clear()
    programs.window(Shape(6, 75, group=2), 41).check(device)
    assert not printed
    programs.window(Shape(6, 75, group=4), 41).check(device)  # the group's size is a literal
    assert printed


def test_a_check_that_one_length_does_not_need_returns_for_another(device):
    if device.type != "cpu":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    programs.documents(Shape(5, 70)).check(device)
    case = programs.documents(Shape(71, 70))  # the first query now has position -1
    with pytest.raises(IndexOutOfRange):
        case.run(device)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("layout", ["pages", "rows", "picked pages", "picked rows"])
def test_appending_and_attending_takes_three_launches(device, launched, monkeypatch, layout, count):
    q, k, v = (torch.randn(3, count, heads, 16, device=device) for heads in (4, 2, 2))
    where = {"cache_seqlens": torch.tensor([15, 0, 32 - count])}
    if "pages" in layout:
        where["block_table"] = torch.tensor([[5, 1], [-1, -1], [0, 3]])
        where["cache_seqlens"][1] = -1
    if "picked" in layout:
        where["cache_batch_idx"] = torch.tensor([2, 1, 0])
    where = {name: x.to(device, torch.int32) for name, x in where.items()}
    caches = torch.randn(2, 6, 16 if "pages" in layout else 32, 2, 16, device=device)
    expected_caches = caches.clone()
    found = serving.flash_attn_with_kvcache(q, *caches, k, v, causal=True, **where)
    assert names(launched) == ["verify", "write", "attend"]
    monkeypatch.setattr(flash, "append_and_attend", lambda *_: None)
    expected = serving.flash_attn_with_kvcache(q, *expected_caches, k, v, causal=True, **where)
    assert torch.equal(found, expected) and torch.equal(caches, expected_caches)
