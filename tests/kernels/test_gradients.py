"""Every lowering's gradients against autograd on the dense float64 oracle."""

import math

import pytest
import torch

from attnfuse.ir.build import rounded
from attnfuse.runtime import ops
from tests.kernels import programs
from tests.kernels.programs import BF16, F16, F32, MINIMUM, Shape, assert_accurate

slow = pytest.mark.slow


def fused_gradients(case, device, names, d_out, summarised=True):
    program, tensors, ints, summary = case.arguments(device, summarised)
    leaves = [dict(zip(case.tensors, tensors))[name].requires_grad_() for name in names]
    out, _ = ops.attention_with_stats(program, tensors, ints, summary)
    return [x.cpu() for x in torch.autograd.grad(out, leaves, d_out.to(device))]


def dense_gradients(case, tensors, names, d_out):
    leaves = {name: tensors[name].detach().requires_grad_() for name in names}
    out = case.dense(**tensors | leaves)
    return torch.autograd.grad(out, list(leaves.values()), d_out.to(out.dtype))


def check(case, device, names=None, summarised=True):
    names = names or [name for name, t in case.tensors.items() if t.is_floating_point()]
    d_out = Shape(dtype=case.site.dtype).randn(*case.site.out.sizes(case.ints))
    fused = fused_gradients(case, device, names, d_out, summarised)
    exact, eager = (dense_gradients(case, t, names, d_out) for t in (case.doubled(), case.tensors))
    # A fused backward subtracts d_out . out from d_out . value, where eager cancels exactly.
    terms = max([1.0, *d_out.float().norm(dim=-1).flatten().tolist()])
    for name, *results in zip(names, fused, exact, eager):
        assert_accurate(*results, what=f"the gradient of {name}", terms=terms)


@pytest.mark.parametrize(
    "queries, keys",
    [(1, 1), (1, 65), (63, 63), (64, 64), (65, 200), pytest.param(1000, 1000, marks=slow)],
)
def test_lengths(device, queries, keys):
    check(programs.causal(Shape(queries, keys)), device)


@pytest.mark.parametrize("dtype", [BF16, pytest.param(F16, marks=slow)], ids=str)
def test_half_precision(device, dtype):
    check(programs.causal(Shape(dtype=dtype, size=64)), device)


@pytest.mark.parametrize("size, value_size", [(80, 11), pytest.param(576, 512, marks=slow)])
def test_head_sizes(device, size, value_size):
    check(programs.causal(Shape(20, 70, size=size, value_size=value_size)), device)


def test_groups_and_strides(device):
    case = programs.causal(Shape(20, 70, batch=2, heads=2, group=3))
    case.tensors = {name: t.mT.contiguous().mT for name, t in case.tensors.items()}
    check(case, device)


@pytest.mark.parametrize("dtype", [F32, pytest.param(BF16, marks=slow)], ids=str)
@pytest.mark.parametrize(
    "variant",
    [
        programs.alibi,
        programs.soft_cap,
        programs.bias,
        programs.relative_table,
        programs.sinks,
        programs.weighted,
        programs.dropout,
        programs.two_products,
        programs.segments,
        pytest.param(programs.window, marks=slow),
        pytest.param(programs.documents, marks=slow),
        pytest.param(programs.paged, marks=slow),
        pytest.param(programs.split_head, marks=slow),
    ],
)
def test_variants(device, variant, dtype):
    check(variant(Shape(batch=2, dtype=dtype)), device)


@pytest.mark.parametrize("names", [["q"], ["v"], ["bias"]], ids=str)
def test_frozen_operands(device, names):
    check(programs.bias(Shape(20, 70)), device, names)


@pytest.mark.parametrize("summarised", [True, False])
@pytest.mark.parametrize("empty_rows", [False, True])
@pytest.mark.parametrize("mask", [programs.boolean_mask, programs.added_mask])
def test_masks_filled_with_the_minimum(device, mask, empty_rows, summarised):
    check(mask(Shape(keys=200), MINIMUM, empty_rows), device, summarised=summarised)


def test_an_empty_row_that_is_zero_adds_nothing(device):
    check(programs.boolean_mask(Shape(), -math.inf, empty_rows=True, empty_is_zero=True), device)


@pytest.mark.parametrize("variant", [programs.causal, programs.weighted])
def test_saturated_rows_give_their_scores_no_gradient(device, variant):
    """Rounding noise in a score's gradient would be multiplied by the huge q and k."""
    n = Shape(20, 70)
    case = variant(n)
    case.tensors["q"] *= 1e3
    case.tensors["k"] *= 1e3
    d_out = n.randn(*case.site.out.sizes(case.ints))
    eager = dense_gradients(case, case.tensors, ["q", "k"], d_out)
    assert not any(gradient.any() for gradient in eager)
    assert not any(gradient.any() for gradient in fused_gradients(case, device, ["q", "k"], d_out))
    check(case, device, [name for name in ("v", "gate") if name in case.tensors])


def test_a_page_that_is_read_twice_gets_both_gradients(device):
    case = programs.paged(Shape(20, 70, batch=2))
    case.tensors["table"][1, :2] = case.tensors["table"][0, 0]
    check(case, device)


def test_ragged_batches(device):
    check(programs.ragged([(1, 70), (0, 5), (66, 66), (5, 130)]), device)


@pytest.mark.parametrize("batched, with_rows", [(False, True), (True, False)])
def test_missing_axes(device, batched, with_rows):
    check(programs.bare(batched, with_rows), device)


@pytest.mark.parametrize("empty", ["batch", "queries", "keys"])
def test_zero_sizes(device, empty):
    check(programs.causal(Shape(**{empty: 0})), device)


def test_the_log_sum_exp_is_differentiable(device):
    case = programs.attention(Shape(20, 70))
    program, tensors, ints, summary = case.arguments(device)
    tensors[0].requires_grad_()
    top, total = ops.attention_with_stats(program, tensors, ints, summary)[1]
    (fused,) = torch.autograd.grad((top + total.log()).sum(), tensors[0])

    def dense(q, k, v):
        return torch.func.grad(lambda q: (q @ k.mT / 4).logsumexp(-1).sum())(q)

    assert_accurate(fused.cpu(), dense(**case.doubled()), dense(**case.tensors))


def test_opcheck(device):
    arguments = programs.causal(Shape(5, 70)).arguments(device)
    out, stats = ops.attention_with_stats(*arguments)
    seeds = out, stats, out + 1, stats[1:] + 1
    torch.library.opcheck(ops.site_gradients, (*arguments, *seeds, [0, 1, 2]))


@pytest.mark.parametrize("kernel", ["triton"], indirect=True)
def test_a_huge_score_is_found_again_under_a_rounded_mask(kernel, device):
    n = Shape(3, 130, dtype=torch.float16)
    case = programs.attention(
        n,
        lambda s, at: rounded(s + at("mask", programs.j), n.dtype) * 2.0**40,
        extra={"mask": torch.zeros(n.keys, dtype=n.dtype)},
    )
    for name in "qk":  # whole numbers, whose products are exact in any order
        case.tensors[name] = (case.tensors[name] * 30).round()
    program, tensors, *rest = case.arguments(device)
    v = tensors[2].requires_grad_()
    out = ops.attention_with_stats(program, tensors, *rest)[0]
    (d_v,) = torch.autograd.grad(out.sum(), v)
    assert d_v.sum() == out.numel()  # each row's weights add up to one
