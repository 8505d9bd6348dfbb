"""Bad input gets an error that names the argument, and leaves the cache as it was."""

import dataclasses

import pytest
import torch

from attnfuse import serving
from tests.serving.layers import test_attention as layers
from tests.serving.ops.test_decode import ANGLES, DECODE, append_call, kvcache_call, split_caches
from tests.serving.oracle import E4M3, Batch, bits, fresh_name, ints


def at(index, number):
    def change(tensor):
        tensor = tensor.clone()
        tensor[index] = number
        return tensor

    return change


def refuses(function, call, name, change, caches=(), blamed=None):
    call = call | {name: change(call.get(name)) if callable(change) else change}
    before = [bits(call[cache]).clone() for cache in caches]
    with pytest.raises((ValueError, IndexError), match=rf"\b{blamed or name}\b"):
        function(**call)
    assert all(torch.equal(bits(call[cache]), old) for cache, old in zip(caches, before))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("block_table", at((1, 4), 24)),
        ("block_table", at((0, 0), -1)),
        ("seqused_k", at(1, 97)),
        ("seqused_k", at(2, -1)),
        ("cu_seqlens_q", at(3, 5)),
        ("cu_seqlens_q", lambda x: x + 1),
    ],
)
def test_the_kernels_check_contents(device, name, change):
    if device.type != "cpu":
        pytest.skip("a device-side assertion ends the process's use of the GPU")
    refuses(serving.flash_attn_varlen_func, Batch().paged() | {"causal": True}, name, change)


@pytest.mark.parametrize(
    ("name", "change", "blamed"),
    [
        ("q", lambda x: x[:, :3], None),
        ("q", lambda x: x.double(), None),
        ("k", lambda x: x.half(), None),
        ("k", lambda x: x[..., :8], None),
        ("k", lambda x: x.flatten(0, 1), "v"),
        ("v", lambda x: x[:, :, :1], None),
        ("v", lambda x: x.to("meta"), None),
        ("seqused_k", lambda x: x.float(), None),
        ("seqused_k", lambda x: x[:3], None),
        ("seqused_k", None, None),
        ("block_table", lambda x: x[:3], None),
        ("max_seqlen_q", 5, "cu_seqlens_q"),
        ("max_seqlen_k", 8, "seqused_k"),
        ("out", torch.empty(25, 4, 8), None),
        ("alibi_slopes", torch.ones(3), None),
        ("s_aux", torch.ones(2), None),
        ("k_descale", torch.ones(4, 4), None),
        ("window_size", (-2, 0), None),
        ("dropout_p", 1.0, None),
        ("fa_version", 7, None),
    ],
)
def test_varlen(reference, name, change, blamed):
    refuses(serving.flash_attn_varlen_func, Batch().paged(), name, change, blamed=blamed)


@pytest.mark.parametrize("change", [at(2, 2), at(4, 120)])
def test_packed_keys(reference, change):
    call = dict(zip(("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"), Batch().packed()))
    refuses(serving.flash_attn_varlen_func, call, "cu_seqlens_k", change)


@pytest.mark.parametrize(
    ("name", "change", "blamed"),
    [
        ("block_table", at((1, 0), 99), None),  # a page that is only read
        ("cache_seqlens", at(1, 94), None),
        ("cache_seqlens", at(0, -1), None),
        ("cache_seqlens", None, None),
        ("cache_batch_idx", ints([0, 2]), None),
        ("cache_leftpad", ints([0, 66]), None),
        ("q", lambda x: x[:, :, :3], None),
        ("v", lambda x: x[:, :, :1], None),
        ("v", None, None),
        ("rotary_sin", None, None),
        ("cache_seqlens", at(1, 78), "rotary_cos"),
        ("alibi_slopes", torch.ones(3), None),
    ],
)
def test_with_kvcache(reference, name, change, blamed):
    call = kvcache_call(Batch(((3, 3), (3, 65))))
    call["block_table"].clamp_(min=0)
    call |= {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
    refuses(serving.flash_attn_with_kvcache, call, name, change, ("k_cache", "v_cache"), blamed)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("block_tables", at((1, 0), 99)),
        ("cu_seqlens_q", at(3, 5)),
        ("cache_seqlens", at(1, 96)),
        ("qkv", lambda x: x[:, 1:]),
        ("attn_mask", torch.zeros(19, 60)),
        ("attn_mask", torch.zeros(10, 70)),
        ("mask_offset", ints([0, 1])),
        ("cos_sin_cache", torch.zeros(50, 16)),
        ("k_norm_weight", torch.ones(8)),
    ],
)
def test_append_attention(reference, name, change):
    names = "qkv", "key_cache", "value_cache", "cu_seqlens_q", "cache_seqlens", "block_tables"
    call = dict(zip(names, append_call(Batch())))
    refuses(serving.append_attention, call, name, change, names[1:3])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("num_kv_heads", 4),
        ("block_size", 8),
        ("kv_cache_dtype", "int4"),
        ("kv_cache_dtype", "fp8"),
        ("seq_lens", at(0, 97)),
        ("block_tables", at((1, 2), 18)),
        ("query", lambda x: x.half()),
    ],
)
def test_paged_attention(reference, name, change):
    batch = Batch(DECODE)
    call = dict(zip(("key_cache", "value_cache"), split_caches(batch, batch.ks, batch.vs)))
    call |= {"out": batch.q + 1, "query": batch.q, "num_kv_heads": 2, "scale": 1.0}
    call |= {"block_tables": batch.table, "seq_lens": batch.used, "block_size": 16}
    blamed = "out" if name == "query" else None
    refuses(serving.paged_attention_v1, call | {"max_seq_len": 70}, name, change, ["out"], blamed)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("slot_mapping", at(2, 32)),
        ("slot_mapping", ints(range(4))),
        ("slot_mapping", lambda x: x.float()),
        ("value", lambda x: x[:, :1]),
        ("value_cache", lambda x: x.float()),
        ("value_cache", lambda x: x[:1]),
        ("kv_cache_dtype", "fp4"),
        ("kv_cache_dtype", "auto"),
        ("kv_cache_dtype", "fp8_e5m2"),
        ("v_scale", torch.ones(3)),
    ],
)
def test_cache_writes(reference, name, change):
    caches = dict(zip(("key_cache", "value_cache"), torch.zeros(2, 2, 16, 2, 8).to(E4M3)))
    call = dict(zip(("key", "value"), torch.ones(2, 3, 2, 8))) | caches
    call |= {"slot_mapping": ints([0, 1, 2]), "kv_cache_dtype": "fp8"}
    refuses(serving.reshape_and_cache_flash, call, name, change, list(caches))


def test_page_copies():
    big, small = torch.randn(6, 4), torch.randn(3, 4)
    before = big.clone()
    for mapping in ([[0, 1], [0, 4]], [[0, 1], [-1, 2]]):
        with pytest.raises(IndexError, match="block_mapping"):
            serving.copy_blocks([big], [small], torch.tensor(mapping))
    assert torch.equal(big, before)
    call = {"src": big, "dst": small, "block_mapping": torch.tensor([[5, 0], [5, 2]])}
    refuses(serving.swap_blocks, call, "block_mapping", at((1, 1), 3), ["dst"])
    refuses(serving.swap_blocks, call, "dst", lambda x: x.half(), ["dst"])


def test_a_compiled_write_checks_before_it_writes(reference):
    compiled = torch.compile(serving.flash_attn_with_kvcache, backend="attnfuse", fullgraph=True)
    call = kvcache_call(Batch(((3, 3), (3, 65))))
    refuses(compiled, call, "block_table", at((1, 0), 99), ("k_cache", "v_cache"))


def test_a_position_out_of_range():
    call = {"positions": ints([0, 1]), "query": torch.ones(2, 8), "key": None, "head_size": 8}
    call |= {"cos_sin_cache": torch.rand(4, 8), "is_neox": True}
    refuses(serving.rotary_embedding, call, "positions", at(1, -1), ["query"])


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("block_table", at((1, 0), 99)),
        ("block_table", lambda x: None),
        ("seq_lens", at(1, 97)),
        ("query_start_loc", at(3, 5)),
        ("slot_mapping", at(24, 10**6)),
    ],
)
def test_a_layer_checks_its_metadata_before_it_writes(reference, name, change):
    batch = Batch()
    layer, metadata = layers.make(batch), batch.metadata()
    before = bits(layer.kv_cache).clone()
    metadata = dataclasses.replace(metadata, **{name: change(getattr(metadata, name))})
    with serving.set_forward_context(metadata), pytest.raises((ValueError, IndexError), match=name):
        layer(*layers.inputs(batch))
    assert torch.equal(bits(layer.kv_cache), before)


def test_a_layer_says_what_it_lacks():
    batch, layer = Batch(), serving.Attention(4, 16, 0.25, 2, prefix=fresh_name())
    q, k, v = layers.inputs(batch)
    with pytest.raises(RuntimeError, match="forward context"):
        layer(q, k, v)
    with serving.set_forward_context({}), pytest.raises(ValueError, match=layer.layer_name):
        layer(q, k, v)
    with serving.set_forward_context(batch.metadata()):
        for name, inputs in (
            ("kv_cache", (q, k, v)),
            ("key", (q, q, v)),
            ("value", (q, k, v.half())),
        ):
            with pytest.raises(ValueError, match=f"attnfuse: {name} "):
                layer(*inputs)


@pytest.mark.parametrize(
    ("name", "value", "blamed"),
    [
        ("num_kv_heads", 3, None),
        ("attn_type", "other", None),
        ("attn_backend", "FLASHINFER", None),
        ("alibi_slopes", [1.0], None),
        ("kv_sharing_target_layer_name", "nobody", None),
        ("cache_config", serving.CacheConfig(cache_dtype="int8"), "cache_dtype"),
        ("quantize_query", True, None),
    ],
)
def test_constructing_a_layer(name, value, blamed):
    call = {"num_heads": 4, "head_size": 16, "scale": 1.0, "prefix": fresh_name()}
    refuses(serving.Attention, call, name, value, blamed=blamed)
