"""Code written for FlexAttention keeps what FlexAttention promises."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import (
    AuxRequest,
    BlockMask,
    create_block_mask,
    flex_attention,
)

import attnfuse
from attnfuse.backend import transform
from attnfuse.options import Options
from attnfuse.passes.capture.flex import is_call
from tests.compare import assert_same, assert_same_gradients
from tests.passes.recognise.spellings import attend, repeated
from tests.passes.recognise.test_beyond import trains_alike
from tests.probes import fused, largest_allocation, ops_run


def strictly(function):
    return torch.compile(function, backend="attnfuse_eager", options={"strict": True})


def causal(b, h, i, j):
    return i >= j


def dense(q, k, v, modify=lambda score, *point: score, keep=None):
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    point = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
    seen = torch.ones_like(scores).bool() if keep is None else keep(*point)
    # Hidden pairs are modified as if they were on the diagonal, so that no slope is infinite.
    scores = modify(scores, *point[:3], torch.where(seen, point[3], point[2]))
    return attend(scores.masked_fill(~seen, -math.inf), v)


def qkv(queries=80, keys=80):
    return [torch.randn(2, 2, n, 16) for n in (queries, keys, keys)]


def flex_inputs():
    return [torch.randn(2, heads, 300, 16) for heads in (4, 2, 2)]


def test_flex_attention_trains_with_its_mask_groups_and_log_sum_exp(kernel, device):
    def visible(b, h, i, j):
        return (j <= i) & (documents[b, i] == documents[b, j])

    def flex(q, k, v, slopes, blocks):
        def bias(score, b, h, i, j):
            return score + slopes[h] * (j - i)

        return flex_attention(q, k, v, bias, blocks, enable_gqa=True, return_lse=True)

    def plain(q, k, v, slopes, blocks):
        b, i, j = (torch.arange(n, device=device) for n in (2, 300, 300))
        b, i = b.view(2, 1, 1, 1), i[:, None]
        scores = q @ repeated(k).mT / 4 + slopes[:, None, None] * (j - i)
        scores = scores.masked_fill(~visible(b, 0, i, j), -math.inf)
        return attend(scores, repeated(v)), scores.logsumexp(-1)

    with device:
        documents = torch.randint(3, (2, 300)).sort().values
        blocks = create_block_mask(visible, 2, None, 300, 300, device=device)
        args = [*flex_inputs(), torch.rand(4) / 8, blocks]
    assert trains_alike(flex, args, plain) == 1


def test_flex_attention_heeds_blocks_that_its_mask_function_does_not_show():
    counts, indices = (
        torch.ones(1, 1, 3).int(),
        torch.tensor([[[[0, 0, 0], [1, 0, 0], [0, 0, 0]]]]).int(),
    )
    blocks = BlockMask.from_kv_blocks(counts, indices, seq_lengths=(300, 300))
    q, k, v = flex_inputs()
    flex = torch.compile(flex_attention, backend="attnfuse", options={"strict": True})
    block = torch.arange(300) // 128
    mask = (block == 1)[:, None].long() == block
    expected = F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    assert_same(flex(q, k, v, block_mask=blocks, enable_gqa=True), expected)


def test_other_backends_still_refuse_to_train_flex_attention_on_a_cpu():
    q = torch.randn(1, 1, 16, 16, requires_grad=True)
    with pytest.raises(Exception, match="does not support backward on CPU"):
        torch.compile(flex_attention, backend="eager")(q, q, q)


@pytest.mark.parametrize("modify, prefer", [(torch.sin, "attnfuse"), (torch.neg, "pytorch")])
@pytest.mark.filterwarnings("ignore:attnfuse. running unfused")
def test_flex_attention_that_inductor_cannot_train_never_reaches_it(modify, prefer):
    def flex(q, k, v):
        return flex_attention(q, k, v, lambda score, *point: modify(score))

    args = [torch.randn(1, 2, 20, 16, requires_grad=True) for _ in "qkv"]
    graphs = []

    def attnfuse_passes(module, inputs):
        transform(module, Options(prefer=prefer))
        graphs.append(module.graph)
        return module.forward

    found = torch.compile(flex, backend=attnfuse_passes, fullgraph=True)(*args)
    expected = attend(modify(args[0] @ args[1].mT / 4), args[2])
    assert_same(found, expected)
    assert_same_gradients(*(torch.autograd.grad(x.sin().sum(), args) for x in (found, expected)))
    assert not any(map(is_call, graphs[0].nodes))


def test_flex_attention_stays_with_inductor_when_pytorch_is_preferred():
    report = attnfuse.explain(lambda q: flex_attention(q, q, q), prefer="pytorch")(flex_inputs()[0])
    assert [site.kernel for site in report.sites] == ["pytorch"] and not report.left_alone


def test_a_masked_keys_infinite_slope_reaches_no_gradient(kernel, device):
    def decay(score, b, h, i, j):
        return score / (1 + i - j)

    def flex(q, k, v):
        return flex_attention(q, k, v, decay, blocks)

    with device:
        blocks = create_block_mask(causal, None, None, 80, 80, device)
        assert trains_alike(flex, qkv(), lambda *x: dense(*x, decay, causal)) == 1


@pytest.mark.parametrize("junk", [math.nan, math.inf])
@pytest.mark.parametrize("queries", [1, 40])
def test_blocks_that_no_row_lists_may_hold_anything(kernel, device, junk, queries):
    def keep(b, h, i, j):
        return j // 16 % 2 == 0

    with device:
        clean = [x.requires_grad_() for x in qkv(queries, 128)]
        unused = ~keep(0, 0, 0, torch.arange(128))[:, None]
        spoilt = [clean[0], *(x.detach().masked_fill(unused, junk) for x in clean[1:])]
        blocks = create_block_mask(keep, None, None, queries, 128, device, BLOCK_SIZE=16)
        found = strictly(flex_attention)(*(x.requires_grad_() for x in spoilt), block_mask=blocks)
        expected = dense(*clean, keep=keep)
    assert_same(found, expected)
    pairs = (found, spoilt), (expected, clean)
    assert_same_gradients(*(torch.autograd.grad(out.sin().sum(), x) for out, x in pairs))


def test_nan_shows_in_just_the_rows_that_list_its_block():
    def keep(b, h, i, j):
        return i // 16 == j // 16

    q, k, v = qkv()
    expected = dense(q, k, v, keep=keep)
    v[:, :, 20, 3] = expected[:, :, 16:32, 3] = math.nan
    blocks = create_block_mask(keep, None, None, 80, 80, "cpu", BLOCK_SIZE=16)
    assert_same(strictly(flex_attention)(q, k, v, block_mask=blocks), expected)


def test_a_mask_made_for_a_larger_batch_serves_a_smaller_one():
    def keep(b, h, i, j):
        return j <= i + 40 * b

    blocks, args = create_block_mask(keep, 4, None, 80, 80, "cpu", BLOCK_SIZE=32), qkv()
    assert_same(strictly(flex_attention)(*args, block_mask=blocks), dense(*args, keep=keep))


@pytest.mark.skipif(torch.__version__ >= "2.16", reason="Dynamo refuses it, with any backend")
@pytest.mark.parametrize(
    "limit", [lambda s, c: c * torch.tanh(s / c), lambda s, c: s.clamp(-1.0, c)]
)
def test_a_float_in_a_score_mod_may_change(limit):
    def capped_at(cap):
        return lambda score, *point: limit(score, cap)

    flex, args = torch.compile(flex_attention, backend="attnfuse"), qkv()
    for modify in map(capped_at, (5.0, 2.0, 1.0)):
        assert_same(flex(*args, modify), dense(*args, modify))
    with ops_run() as names:
        flex(*args, modify)
    assert fused(names) == 1


def test_the_log_sum_exp_is_natural_under_the_flash_option():
    q, k, v = qkv()
    options = {"kernel_options": {"BACKEND": "FLASH"}, "return_aux": AuxRequest(lse=True)}
    _, aux = strictly(flex_attention)(q, k, v, **options)
    assert_same(aux.lse, (q @ k.mT / 4).logsumexp(-1))


def test_each_rows_largest_score_comes_with_the_result():
    q, k, v = qkv()
    run = functools.partial(strictly(flex_attention), return_aux=AuxRequest(max_scores=True))
    run(q, k, v)
    with ops_run() as names:
        out, aux = run(q, k, v)
    assert_same((out, aux.max_scores), (dense(q, k, v), (q @ k.mT / 4).amax(-1)))
    assert fused(names) == 1


def test_a_stride_for_each_head_is_not_built_for_every_pair():
    def keep(b, h, i, j):
        return (i >= j) & ((i - j) % strides[h] == 0)

    strides, args = torch.tensor([1, 3]), qkv(512, 512)
    blocks = create_block_mask(keep, None, 2, 512, 512, "cpu")
    flex = strictly(flex_attention)
    assert_same(flex(*args, block_mask=blocks), dense(*args, keep=keep))
    assert largest_allocation(lambda: flex(*args, block_mask=blocks)) < 512 * 512


def test_a_step_with_no_rule_is_left_to_inductor():
    def flex(q, k, v):
        return flex_attention(q, k, v, lambda score, b, h, i, j: score + torch.sin(i - j))

    report = attnfuse.explain(flex)(*qkv())
    assert not report.sites and ["sin" in site.reason for site in report.left_alone] == [True]


@pytest.mark.parametrize("attention", [flex_attention, F.scaled_dot_product_attention])
@pytest.mark.parametrize("residual", [0, 1])
def test_layers_that_share_a_region_train(attention, residual):
    def model(layer):
        return lambda q, k, v: q + layer(layer(q, k, v), k, v)

    def layer_of(attend):
        return lambda q, k, v: q + attend(q, k, v) if residual else attend(q, k, v)

    shared = model(torch.compiler.nested_compile_region(layer_of(attention)))
    assert trains_alike(shared, qkv(), model(layer_of(dense)), backend="attnfuse") == 2
