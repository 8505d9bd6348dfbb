"""`flash_attn_varlen_func`, its IPEX spelling and `merge_attn_states`, against dense attention."""

import math

import pytest
import torch

from attnfuse import serving
from attnfuse.serving import flash_attn_varlen_func as varlen
from tests.kernels.programs import assert_accurate
from tests.serving.oracle import BF16, E4M3, E5M2, F16, F64, Batch, dense, ints, quantized, to

slow = pytest.mark.slow
SLOPES, SINKS = torch.tensor([0.5, 0.25, 0.1, 0.02]), torch.tensor([2.0, -1.0, 0.5, 4.0])


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"page": 1, "size": 80, "heads": 3, "kv_heads": 1, "dtype": BF16},
        pytest.param({"page": 5, "size": 64, "heads": 2, "dtype": F16}, marks=slow),
        pytest.param({"page": 256, "size": 128, "heads": 16, "dtype": BF16}, marks=slow),
        pytest.param({"page": 64, "size": 576, "value_size": 512, "kv_heads": 1}, marks=slow),
    ],
    ids=str,
)
def test_a_mixed_batch_over_shuffled_pages(device, shape):
    batch = Batch(**shape)
    found = varlen(**to(device, batch.paged()), causal=True, return_softmax_lse=True)
    batch.check(*found, causal=True)


@pytest.mark.gpu
def test_every_score_feature_at_once(device):
    batch = Batch()
    options = {"window_size": (20, 3), "softcap": 1.5, "softmax_scale": 0.4}
    options |= {"alibi_slopes": SLOPES, "s_aux": SINKS}
    batch.check(*varlen(**to(device, batch.paged() | options), return_softmax_lse=True), **options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"window_size": (0, 0)},
        {"window_size": (-1, 2)},
        {"window_size": (7, 9), "causal": True},
        {"softcap": 1.0, "softmax_scale": 1e6},
        {"alibi_slopes": SLOPES},
        {"s_aux": SINKS, "causal": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_feature_alone(reference, options):
    batch = Batch(((5, 5), (6, 2), (2, 0), (3, 30)))
    batch.check(*varlen(*batch.packed(), **options, return_softmax_lse=True), **options)


def test_packed_keys_and_rows_that_see_none(device):
    batch = Batch(((5, 5), (6, 2), (2, 0), (3, 70)))
    out, lse = varlen(*to(device, batch.packed()), causal=True, return_softmax_lse=True)
    batch.check(out, lse, causal=True)
    assert not out[5:9].any()


def test_slopes_for_each_sequence(reference):
    batch, slopes = Batch(), torch.rand(4, 4)
    found = varlen(**batch.paged(), alibi_slopes=slopes)
    batch.check(found, each=lambda n: {"alibi_slopes": slopes[n]})


def test_paged_lengths_from_cu_seqlens_k(reference):
    batch = Batch()
    batch.check(varlen(**batch.paged() | {"seqused_k": None, "cu_seqlens_k": batch.cu_k}))


def test_seqused_k_shortens_packed_keys(reference):
    batch = Batch(((2, 9), (3, 8)))
    found = varlen(*batch.packed(), causal=True, seqused_k=ints([4, 8]))
    batch.ks[0], batch.vs[0] = batch.ks[0][:4], batch.vs[0][:4]
    batch.check(found, causal=True)


def test_out_is_filled_and_padding_is_zero(reference):
    batch = Batch()
    q = torch.cat([batch.q, torch.full((3, 4, 16), math.nan)])
    out = torch.ones(len(q), 4, 32)[..., ::2]
    metadata = serving.get_scheduler_metadata(4, 19, 70, 4, 2, 16, batch.used, causal=False)
    assert varlen(**batch.paged() | {"q": q}, out=out, scheduler_metadata=metadata) is out
    batch.check(out[:-3])
    assert not out[-3:].any()


def test_an_empty_batch(device):
    q, k = torch.empty(0, 4, 16, device=device), torch.empty(0, 2, 16, device=device)
    assert varlen(q, k, k, *to(device, [ints([0])] * 2), 0, 0, causal=True).shape == q.shape


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [E4M3, pytest.param(E5M2, marks=slow)], ids=str)
def test_an_fp8_cache_with_scales_for_each_head(device, stored):
    batch, k_scale, v_scale = Batch(dtype=BF16), torch.tensor([0.02, 0.3]), torch.tensor(0.05)
    k, v = map(batch.pool, batch.store_as(stored, k_scale, v_scale))
    call = batch.paged() | {"k": k, "v": v, "k_descale": k_scale.expand(4, 2), "v_descale": v_scale}
    batch.check(varlen(**to(device, call), causal=True), causal=True)


@pytest.mark.gpu
def test_an_fp8_query(device):
    batch, scale = Batch(dtype=BF16), torch.tensor(0.25)
    k, v = map(batch.pool, batch.store_as(E4M3, scale, scale))
    batch.qs = [quantized(q, scale, E4M3).double() * scale for q in batch.qs]
    call = batch.paged() | {"q": quantized(batch.q, scale, E4M3), "k": k, "v": v}
    call |= dict.fromkeys(("q_descale", "k_descale", "v_descale"), scale)
    batch.check(varlen(**to(device, call)))


@pytest.mark.gpu
def test_gradients_through_the_output_and_the_lse(device):
    batch = Batch(((5, 5), (6, 2), (9, 70)))
    options = {"causal": True, "softcap": 3.0}
    weights = torch.randn(20, 4, 16), torch.randn(4, 20)

    def gradients(run, dtype, device):
        inputs = (*batch.packed()[:3], SINKS, SLOPES)
        leaves = [x.to(device, dtype, copy=True).requires_grad_() for x in inputs]
        found = run(*leaves)
        return torch.autograd.grad(found, leaves, [w.to(x) for w, x in zip(weights, found)])

    def fused(q, k, v, sinks, slopes):
        rest, more = to(device, batch.packed()[3:]), {"s_aux": sinks, "alibi_slopes": slopes}
        return varlen(q, k, v, *rest, **options, **more, return_softmax_lse=True)

    def plain(q, k, v, sinks, slopes):
        parts = zip(q.split([5, 6, 9]), k.split([5, 2, 70]), v.split([5, 2, 70]))
        outs, lses = zip(*(dense(*x, **options, s_aux=sinks, alibi_slopes=slopes) for x in parts))
        return torch.cat(outs), torch.cat(lses, 1)

    exact, eager = (gradients(plain, dtype, "cpu") for dtype in (F64, torch.float32))
    for found, *others in zip(gradients(fused, torch.float32, device), exact, eager):
        assert_accurate(found.cpu(), *others, terms=others[0].abs().sum().item() ** 0.5)


def test_a_row_with_no_key_has_a_zero_gradient(reference):
    q, *rest = Batch(((6, 2),)).packed()
    out, lse, _ = varlen(q.requires_grad_(), *rest, causal=True, return_attn_probs=True)
    (out.sum() + lse[:, 4:].sum()).backward()
    assert not q.grad[:4].any() and q.grad[4:].all() and q.grad.isfinite().all()


def test_dropout_has_its_rate_and_one_mask_in_both_directions(device):
    batch = Batch(((40, 16), (40, 16)), heads=2, kv_heads=1)
    q, k, v, *rest = to(device, batch.packed())

    def run(q, v, seed=1):
        torch.manual_seed(seed)
        return varlen(q, k, v, *rest, dropout_p=0.25)

    identity = torch.eye(16, device=device).repeat(2, 1)[:, None]
    kept = run(q, identity).cpu() != 0  # [tokens, heads, keys]
    assert abs(kept.float().mean() - 0.75) < 0.03
    assert not torch.equal(kept[:40], kept[40:]) and not torch.equal(kept[:, 0], kept[:, 1])
    assert not torch.equal(kept, run(q, identity, seed=2).cpu() != 0)

    def each(n):
        return {"factor": kept[40 * n : 40 * n + 40].transpose(0, 1).double() / 0.75}

    out = run(q.clone().requires_grad_(), v)
    batch.check(out.detach(), each=each)
    leaf = q.clone().requires_grad_()
    run(leaf, v).sum().backward()
    batch.qs = [x.double().requires_grad_() for x in batch.qs]
    exact = torch.autograd.grad(batch.expected(each=each)[0].sum(), batch.qs)
    torch.testing.assert_close(leaf.grad.cpu(), torch.cat(exact).float())


def test_a_cache_has_no_gradient(reference):
    call = Batch().paged()
    out = varlen(**call | {"q": call["q"].requires_grad_()})
    with pytest.raises(ValueError, match="no gradient"):
        out.sum().backward()


def test_the_ipex_spelling(device):
    batch = Batch()
    q, k, v, cu_q, cu_k, *longest = to(device, batch.packed())
    out, slopes = torch.empty_like(q), SLOPES.to(device)
    rest = 0.0, 0.3, False, True, False, None, 11, -1, 2.0
    serving.varlen_attention(q, k, v, out, cu_q, cu_k, slopes, *longest, *rest)
    options = {"softmax_scale": 0.3, "window_size": (11, -1), "softcap": 2.0}
    batch.check(out, causal=True, alibi_slopes=SLOPES, **options)


def test_ipex_dropout_follows_its_generator(reference):
    q, k, v, *rest = Batch().packed()
    outs = torch.empty(3, *q.shape)
    for out, seed in zip(outs, (1, 1, 2)):
        random = torch.Generator().manual_seed(seed)
        serving.varlen_attention(q, k, v, out, *rest[:2], None, *rest[2:], 0.5, gen_=random)
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[0], outs[2])


def test_merging_in_place_gives_attention_over_all_the_keys():
    batch = Batch(((7, 30),))
    q, k, v = batch.packed()[:3]
    (out, lse), second = dense(q, k[:11], v[:11]), dense(q, k[11:], v[11:])
    serving.merge_attn_states(out, out, lse, *second, output_lse=lse)
    batch.check(out, lse)


@pytest.mark.parametrize("empty", [-math.inf, math.inf])
def test_merging_ignores_what_an_empty_part_holds(empty):
    part, lse = torch.randn(2, 1, 8), torch.tensor([[300.0, empty]])
    out, out_lse = torch.empty(2, 1, 8), torch.empty(1, 2)
    nothing = torch.full_like(part, math.nan), torch.full_like(lse, empty)
    serving.merge_attn_states(out, *nothing, part, lse, out_lse)
    assert torch.equal(out[0], part[0]) and not out[1].any()
    assert out_lse.tolist() == [[300.0, -math.inf]]
