"""The arguments that vLLM 0.32 passes are followed, or refused by name."""

from types import SimpleNamespace

import pytest
import torch

from attnfuse import serving
from attnfuse.serving import flash_attn_varlen_func as varlen
from tests.serving.layers import test_attention as layers
from tests.serving.layers.test_mla import Latent
from tests.serving.ops.test_decode import paged_v1, split_caches
from tests.serving.oracle import BF16, E4M3, E5M2, Batch, bits, ints, quantized, rotated, to

UNSUPPORTED = {
    "q_v": (None, torch.ones(1)),
    "mask_mod": (None, print),
    "block_sparse_tensors": (None, object()),
    "aux_tensors": (None, [torch.ones(2)]),
    "aux_tensor_leading_dims": (None, [0]),
    "cp_world_size": (1, 2),
    "cp_rank": (0, 1),
    "cp_tot_seqused_k": (None, ints([1])),
}


def test_the_varlen_op_takes_every_default_and_refuses_the_rest(reference):
    batch = Batch()
    call = batch.paged() | {name: values[0] for name, values in UNSUPPORTED.items()}
    batch.check(varlen(**call, dynamic_causal=None, output_scale=None, window_size=[None, None]))
    for name, (_, value) in UNSUPPORTED.items():
        with pytest.raises(ValueError, match=f"{name} asks for"):
            varlen(**call | {name: value})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.int32, pytest.param(torch.bool, marks=pytest.mark.slow)])
def test_causal_by_sequence(device, dtype):
    batch, flags = Batch(((5, 5), (6, 9), (7, 2), (19, 41))), ints([1, 0, 0, 1]).to(dtype)
    found = varlen(**to(device, batch.paged() | {"dynamic_causal": flags}), causal=True)
    batch.check(found, each=lambda n: {"causal": bool(flags[n])})


def test_an_output_in_fp8(device):
    call, scale = to(device, Batch().paged()), torch.tensor([0.004], device=device)
    plain, out = varlen(**call), torch.empty(25, 4, 16, dtype=E5M2, device=device)
    assert varlen(**call, output_scale=scale, out=out) is out
    assert torch.equal(bits(out), bits(quantized(plain, scale, E5M2)))
    assert torch.equal(
        bits(varlen(**call, output_scale=scale)), bits(quantized(plain, scale, E4M3))
    )
    with pytest.raises(ValueError, match="out must have dtype"):
        varlen(**call, output_scale=scale, out=plain)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("size", [24, 12, 48])
def test_swapping_blocks_of_a_stated_size(size, compiled):
    src, dst = torch.randn(4, 2, 3), torch.zeros(6, 2, 3)
    expected = dst.clone()
    expected.view(-1, size // 4)[[2, 0]] = src.view(-1, size // 4)[:2]
    swap = serving.swap_blocks
    swap = torch.compile(swap, backend="aot_eager", fullgraph=True) if compiled else swap
    swap(src, dst, size, torch.tensor([[0, 2], [1, 0]]))
    assert torch.equal(dst, expected)
    with pytest.raises(ValueError, match="block_size_in_bytes"):
        serving.swap_blocks(src, dst, 20, torch.tensor([[0, 2]]))


def test_merging_where_later_tokens_have_no_prefix():
    (prefix, suffix), (first, second) = torch.randn(2, 5, 2, 8), torch.randn(2, 2, 5)
    whole, out, lse = torch.empty(5, 2, 8), torch.empty(5, 2, 8), torch.empty(2, 5)
    serving.merge_attn_states(whole, prefix, first, suffix, second)
    prefix[3:] = first[:, 3:] = torch.nan
    serving.merge_attn_states(out, prefix, first, suffix, second, lse, 3)
    assert torch.equal(out, torch.cat([whole[:3], suffix[3:]]))
    assert torch.equal(lse[:, 3:], second[:, 3:])
    small, scale = torch.empty(5, 2, 8, dtype=E4M3), torch.tensor(0.003)
    serving.merge_attn_states(small, prefix, first, suffix, second, None, 3, scale)
    assert torch.equal(bits(small), bits(quantized(out, scale, E4M3)))


@pytest.mark.parametrize(
    ("shape", "group", "counts"),
    [
        ((6,), (-1, 1), (1, 6)),
        ((4,), (1, -1), (4, 1)),
        ((3,), (-1, 2), (1, 3)),
        ((2, 3), (2, 2), (2, 3)),
        ((4, 2), None, (4, 2)),
        ((1,), (-1, -1), (1, 1)),
    ],
)
def test_quantising_by_groups(shape, group, counts):
    x, scale = torch.randn(4, 6), torch.rand(shape) / 100
    each = torch.kron(scale.view(counts), torch.ones(4 // counts[0], 6 // counts[1]))
    found, same = serving.scaled_fp8_quant(x, scale, num_token_padding=7, group_shape=group)
    assert same is scale and found.shape == (7, 6) and not bits(found[4:]).any()
    assert torch.equal(bits(found[:4]), bits(quantized(x, each, E4M3)))


@pytest.mark.parametrize(
    ("shape", "group"),
    [((6,), None), ((4,), (-1, 1)), ((3, 3), None), ((2,), (3, -1)), (None, (1, 2))],
)
def test_groups_that_do_not_fit(shape, group):
    with pytest.raises(ValueError, match=r"scale|group_shape"):
        serving.scaled_fp8_quant(torch.ones(4, 6), shape and torch.ones(shape), group_shape=group)


@pytest.mark.parametrize("neox", [False, True])
def test_rotating_from_an_offset_and_back(neox):
    angles, positions, q = torch.randn(9, 2), torch.tensor([7, 0, 3]), torch.randn(3, 2, 12)
    cache, turned = torch.cat([angles.cos(), angles.sin()], 1), q.flatten(1).clone()
    serving.rotary_embedding(positions, turned, None, 12, cache, neox, rope_dim_offset=6)
    expected = rotated(q[..., 6:], angles[positions].cos(), angles[positions].sin(), neox)
    torch.testing.assert_close(turned.view(q.shape), torch.cat([q[..., :6], expected.float()], 2))
    serving.rotary_embedding(positions, turned, None, 12, cache, neox, 6, True)
    torch.testing.assert_close(turned.view(q.shape), q)
    with pytest.raises(ValueError, match="rope_dim_offset"):
        serving.rotary_embedding(positions, turned, None, 12, cache, neox, 9)


@pytest.mark.parametrize("weight", [None, torch.linspace(1, 2, 8)])
def test_both_forms_of_rms_norm(weight):
    x, outs = torch.randn(3, 8), torch.zeros(4, 3, 8)
    serving.rms_norm(outs[0], x, weight, 1e-3)
    serving.rms_norm(outs[1], x, weight=weight, epsilon=1e-3)
    serving.rms_norm(out=outs[2], input=x, weight=weight, epsilon=1e-3)
    torch.compile(serving.rms_norm, backend="eager", fullgraph=True)(outs[3], x, weight, 1e-3)
    added = x / 2
    serving.fused_add_rms_norm(added, x / 2, weight, 1e-3)
    for found in (*outs, added, serving.rms_norm(input=x, weight=weight, epsilon=1e-3)):
        torch.testing.assert_close(found, torch.nn.functional.rms_norm(x, (8,), weight, 1e-3))


def test_a_cache_dtype_by_its_name(reference):
    new, caches = torch.randn(2, 1, 2, 8).to(BF16), torch.zeros(2, 1, 4, 2, 8, dtype=BF16)
    with pytest.raises(ValueError, match="kv_cache_dtype 'float16'"):
        serving.reshape_and_cache_flash(*new, *caches, ints([2]), "float16")
    serving.reshape_and_cache_flash(*new, *caches, ints([2]), "bfloat16", 2.0, 2.0)
    assert torch.equal(caches[:, 0, 2], new[:, 0])
    layer = layers.make(Batch(dtype=BF16), cache_config=serving.CacheConfig(cache_dtype="bfloat16"))
    assert layer.get_kv_cache_spec().dtype == BF16


def test_decoding_scales_no_cache_that_was_stored_unscaled(reference):
    batch, scale = Batch(((1, 5), (1, 20)), dtype=BF16), torch.tensor(2.0)
    caches = split_caches(batch, batch.ks, batch.vs)
    batch.check(paged_v1(batch, "cpu", caches, None, "bfloat16", scale, scale))


def test_one_scale_of_any_rank_keeps_the_shape():
    assert serving.scaled_fp8_quant(torch.ones(4, 6), torch.ones(1, 1, 1))[0].shape == (4, 6)


@pytest.mark.parametrize(("name", "number"), [("output_scale", 0.5), ("window_size", 3)])
def test_a_bare_number_is_refused_by_name(reference, name, number):
    with pytest.raises(ValueError, match=name):
        varlen(**Batch().paged(), **{name: number})


@pytest.mark.parametrize(
    "name",
    ["mm_prefix_query_range_tensor", "rswa_prefix_lens", "rswa_window", "causal", "tree_attn_bias"],
)
def test_layers_refuse_metadata_that_they_do_not_follow(reference, name):
    batch, latent = Batch(), Latent(((2, 5),))
    inputs = batch.q, batch.new(batch.ks), batch.new(batch.vs)
    mla = latent.layer
    query = mla.num_heads * (mla.qk_nope_head_dim + mla.qk_rope_head_dim)
    mla_inputs = [torch.ones(2, n) for n in (query, mla.kv_lora_rank, mla.qk_rope_head_dim)]
    for layer, source, given in (
        (layers.make(batch), batch, inputs),
        (mla, latent.cached, mla_inputs),
    ):
        metadata, before = source.metadata(), bits(layer.kv_cache).clone()
        setattr(metadata, name, 4 if name == "rswa_window" else ints([1, 0]))
        with serving.set_forward_context(metadata), pytest.raises(ValueError, match=name):
            layer(*given)
        assert torch.equal(bits(layer.kv_cache), before)


def test_a_config_is_not_taken_for_the_slots():
    with pytest.raises(ValueError, match="takes no config"):
        serving.set_forward_context(None, SimpleNamespace(cache_config=None)).__enter__()
