"""Every lowering's attention against a dense float64 oracle."""

import math

import pytest
import torch

from attnfuse.errors import IndexOutOfRange
from attnfuse.ir.build import convert
from attnfuse.ir.expr import apply, where
from attnfuse.ir.primitives import Op
from attnfuse.runtime import ops
from tests.kernels import programs
from tests.kernels.programs import BF16, E4M3, E5M2, F16, F32, MINIMUM, Shape, b, i, j

# A lowering that cannot run falls back on the reference with a warning, and would pass unseen.
slow = pytest.mark.slow

VARIANTS = [
    programs.attention,
    programs.window,
    programs.alibi,
    programs.soft_cap,
    programs.documents,
    programs.bias,
    programs.relative_table,
    programs.sinks,
    programs.weighted,
    programs.dropout,
    programs.two_products,
    programs.paged,
    programs.segments,
    programs.split_head,
]


@pytest.mark.parametrize(
    "queries, keys",
    [(1, 1), (1, 63), (1, 64), (2, 65), (63, 63), (64, 64), (65, 65), (65, 1000), (1, 1000),
     (70, 20), pytest.param(1000, 1000, marks=slow), pytest.param(1100, 1023, marks=slow)],
)  # fmt: skip
def test_lengths(device, queries, keys):
    programs.causal(Shape(queries, keys)).check(device)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_half_precision(device, dtype, queries):
    programs.causal(Shape(queries, dtype=dtype, size=64)).check(device)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=slow)], ids=str)
@pytest.mark.parametrize(
    "size, value_size",
    [(11, 11), (80, 48), (576, 512), pytest.param(1, 1, marks=slow),
     pytest.param(128, 200, marks=slow), pytest.param(1024, 1024, marks=slow)],
)  # fmt: skip
def test_head_sizes(device, size, value_size, dtype):
    for queries in (1, 20):
        shape = Shape(queries, 70, size=size, value_size=value_size, dtype=dtype)
        programs.causal(shape).check(device)


@pytest.mark.parametrize("batch, heads, group", [(2, 3, 1), (2, 2, 3), (1, 1, 71)])
@pytest.mark.parametrize("queries", [1, 9])
def test_groups(device, batch, heads, group, queries):
    programs.causal(Shape(queries, 70, batch, heads, group)).check(device)


@pytest.mark.parametrize(
    "restride",
    [
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.mT.contiguous().mT,
        lambda t: t.repeat_interleave(3, -1)[..., 1::3],
        lambda t: t[:1].expand(t.shape),
    ],
    ids=["heads inside", "features outside", "gaps", "broadcast"],
)
def test_strides(device, restride):
    case = programs.causal(Shape(20, 70, batch=2, heads=2))
    case.tensors = {name: restride(tensor) for name, tensor in case.tensors.items()}
    case.check(device)


@pytest.mark.parametrize("batched, with_rows", [(False, True), (True, False), (False, False)])
def test_missing_axes(device, batched, with_rows):
    programs.bare(batched, with_rows).check(device)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_zero_sizes(device, empty):
    programs.causal(Shape(**{empty: 0})).check(device)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=slow)], ids=str)
@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(device, variant, queries, dtype):
    variant(Shape(queries, batch=2, dtype=dtype)).check(device)


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize("storage, dtype", [(E4M3, BF16), (E5M2, F32)], ids=str)
def test_fp8_with_scales(device, storage, dtype, queries):
    programs.fp8(Shape(queries, heads=2, dtype=dtype), storage).check(device)


@pytest.mark.parametrize("summarised", [True, False])
@pytest.mark.parametrize("fill", [-math.inf, MINIMUM])
@pytest.mark.parametrize("mask", [programs.boolean_mask, programs.added_mask])
@pytest.mark.parametrize("empty_rows", [False, True])
def test_dense_masks(device, mask, fill, summarised, empty_rows):
    """An empty row is NaN under -inf, and the mean of all the values under finfo.min."""
    mask(Shape(keys=200, batch=2), fill, empty_rows).check(device, summarised)


@slow
def test_rows_that_share_a_summary_entry(device):
    programs.documents(Shape(1100, 1100, group=1)).check(device)


@pytest.mark.parametrize("queries, keys", [(140, 130), (3, 1500)])
def test_a_fill_is_no_mask_for_scores_below_it(device, queries, keys):
    n = Shape(queries, keys)
    sunk = torch.where(torch.arange(queries) % 2 == 0, -3e4, 0.0)
    visible = n.distance >= keys // 2
    programs.attention(
        n,
        lambda s, at: where(j + keys // 2 <= programs.position, s + at("sunk", i), -1e4),
        lambda s, sunk, **_: (s + sunk[:, None]).masked_fill(~visible, -1e4).softmax(-1),
        {"sunk": sunk},
    ).check(device)


def test_an_empty_row_can_be_zero(device):
    programs.boolean_mask(Shape(), empty_rows=True, empty_is_zero=True).check(device)


@pytest.mark.parametrize("keep_one", [False, True])
def test_a_mask_after_the_softmax_wipes_nans(device, keep_one):
    case = programs.cleared_after_softmax(Shape(), keep_one)
    assert case.dense(**case.tensors).isnan().any() == keep_one
    case.check(device)


def test_a_row_with_only_a_sink_is_zero(device):
    programs.sinks(Shape(70, 20)).check(device)


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("queries, keys", [(70, 150), (1, 1500)])
def test_a_visible_nan_reaches_its_row_alone(device, poison, queries, keys):
    case = programs.bias(Shape(queries, keys))
    case.tensors["bias"][1, 0, 100] = poison
    case.check(device)


@pytest.mark.parametrize("variant", [programs.causal, programs.window, programs.sinks])
def test_one_query_over_many_keys(device, variant):
    """Few rows and many keys, which is when the keys are split between workers."""
    variant(Shape(1, 3000)).check(device)


@pytest.mark.parametrize("fill", [-math.inf, MINIMUM])
def test_empty_rows_over_many_keys(device, fill):
    programs.boolean_mask(Shape(2, 2100), fill, empty_rows=True).check(device)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=slow)], ids=str)
@pytest.mark.parametrize(
    "lengths", [[(1, 70), (0, 5), (66, 66), (5, 130), (0, 0)], [(1, 1500), (1, 1), (1, 0)]]
)
def test_ragged_batches_ignore_stale_nans(device, lengths, dtype):
    programs.ragged(lengths, dtype).check(device)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=slow)], ids=str)
@pytest.mark.parametrize("request_", [(1, 1200), (3, 70)])
def test_invariance(device, request_, dtype):
    alone = programs.ragged([request_], dtype, invariant=True)
    among = programs.ragged([(70, 90), request_, (1, 1500)], dtype, invariant=True)
    among.check(device)
    assert torch.equal(alone.run(device)[: request_[0]], among.run(device)[70:][: request_[0]])


@pytest.mark.parametrize("queries, keys", [(70, 20), (1, 1500)])
def test_stats(device, queries, keys):
    n = Shape(queries, keys)
    case = programs.causal(n)
    top, total = ops.attention_with_stats(*case.arguments(device))[1].cpu()
    q, k, _ = case.doubled().values()
    scores = (q @ k.mT / 4).masked_fill(n.distance < 0, -math.inf).transpose(1, 2)
    torch.testing.assert_close(top, scores.amax(-1).float())
    torch.testing.assert_close(top + total.log(), scores.logsumexp(-1).float())


def test_every_primitive_in_a_score(device):
    n = Shape(20, 70)

    def score(s, at):
        x, gap = at("x", j), i - j
        steps = gap // 3 + gap % -5 + apply(Op.ABS, gap) // at("divisor", i) - convert(x * 3, "int")
        smooth = apply(Op.LOG, apply(Op.EXP, -x) + 1) + apply(Op.SQRT, apply(Op.ABS, x)) / 3
        rough = apply(Op.FLOOR, x) + apply(Op.ROUND_BF16, x) - apply(Op.ROUND_F16, x * 2)
        clipped = apply(Op.MAX, apply(Op.MIN, apply(Op.DETACH, s), 1.5), -1.0)
        extra = where((x < 0) | ~(gap <= -9), smooth, rough)
        return clipped + extra + convert(steps, "float") / 16

    def weights(s, x, divisor, **_):
        gap, single = torch.arange(20)[:, None] - torch.arange(70), x.float()
        quotient = gap.abs() // torch.where(divisor == 0, 1, divisor)[:, None]
        steps = gap // 3 + gap % -5 + quotient - (single * 3).long()
        smooth = (-x).exp().log1p() + x.abs().sqrt() / 3
        rough = x.floor() + single.bfloat16() - (single * 2).half()
        extra = torch.where((x < 0) | (gap > -9), smooth, rough)
        return (s.clamp(-1.0, 1.5) + extra + steps / 16).softmax(-1)

    extra = {"x": n.randn(70), "divisor": torch.arange(20) - 7}
    programs.attention(n, score, weights, extra).check(device)


def test_integers_keep_64_bits(device):
    n = Shape(20, 70)
    programs.attention(
        n,
        lambda s, at: where(j * 2**33 + 5 < at("limit", b) + i * 2**33, s, -math.inf),
        lambda s, **_: s.masked_fill(n.distance < 47, -math.inf).softmax(-1),
        {"limit": torch.tensor([3 * 2**33 + 6])},
    ).check(device)


@pytest.mark.parametrize("page", [-1, 13, 2**31 - 1])
def test_a_page_out_of_range_raises(device, page):
    if device.type != "cpu":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    case = programs.paged(Shape())
    case.tensors["table"][0, 9] = page
    with pytest.raises(IndexOutOfRange, match=f"index {page} in table .* size 13"):
        case.run(device)


def test_a_ragged_batch_checks_the_pages_that_it_uses(device):
    if device.type != "cpu":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    case = programs.ragged([(1, 32), (1, 70)])
    case.tensors["filled"][0] = 33
    with pytest.raises(IndexOutOfRange, match="in table"):
        case.run(device)


def test_opcheck(device):
    case = programs.boolean_mask(Shape(5, 70))
    torch.library.opcheck(ops.attention, case.changed(stats=None).arguments(device))
    program, tensors, ints, summary = case.arguments(device)
    tensors[0].requires_grad_()
    torch.library.opcheck(ops.attention_with_stats, (program, tensors, ints, summary))


@pytest.mark.parametrize("keys", [20, 600])
def test_one_nan_score_is_its_rows_largest(device, keys):
    case = programs.causal(Shape(2, keys))
    case.tensors["k"][:, :, -1] = math.nan
    top = ops.attention_with_stats(*case.arguments(device))[1][0]
    assert top[:, 0].isfinite().all() and top[:, 1].isnan().all()
