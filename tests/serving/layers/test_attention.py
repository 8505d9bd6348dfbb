"""The `Attention` layer: its types, scales, sharing and forward context."""

import copy
import math
from types import SimpleNamespace

import pytest
import torch

from attnfuse import serving
from attnfuse.serving import Attention, CacheConfig, set_forward_context
from tests.probes import watch_launches
from tests.serving.oracle import BF16, E4M3, E5M2, Batch, bits, fresh_name, quantized, to


def make(batch, device="cpu", **options):
    """A layer whose cache holds the batch's earlier tokens."""
    layer = Attention(4, 16, 0.25, 2, prefix=fresh_name(), head_size_v=batch.value_size, **options)
    k, v = batch.pool(batch.ks, False), batch.pool(batch.vs, False)
    layer.kv_cache = (torch.cat([k, v], 3) if batch.value_size else torch.stack([k, v])).to(device)
    return layer.to(device)


def inputs(batch, device="cpu"):
    return to(device, [x.flatten(1) for x in (batch.q, batch.new(batch.ks), batch.new(batch.vs))])


def run(layer, batch, device="cpu", **more):
    with set_forward_context(batch.metadata(device, **more)):
        return layer(*inputs(batch, device)).unflatten(1, (4, -1))


@pytest.mark.gpu
def test_a_decoder_stores_and_attends(device):
    batch = Batch()
    layer = make(batch, device)
    batch.check(run(layer, batch, device), causal=True)
    assert torch.equal(bits(layer.kv_cache[1]), bits(batch.pool(batch.vs)))


def test_every_option_at_once(device):
    batch, slopes, sinks = Batch(value_size=8), torch.rand(4), torch.randn(4)
    options = {"alibi_slopes": slopes.tolist(), "use_alibi_sqrt": True, "logits_soft_cap": 2.0}
    parameter = torch.nn.Parameter(sinks.to(device))
    layer = make(batch, device, per_layer_sliding_window=9, sinks=parameter, **options)
    same = {"alibi_slopes": slopes, "alibi_sqrt": True, "softcap": 2.0, "s_aux": sinks}
    batch.check(run(layer, batch, device), causal=True, window_size=(8, 0), **same)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_prefix_ranges_attend_both_ways_and_past_the_window(device, as_tensor):
    batch, ranges = Batch(), {0: [(1, 3)], 3: [(10, 25), (30, 38)]}
    padded = torch.tensor([[[1, 3], [0, 0]], *[[[0, 0]] * 2] * 2, ranges[3]])
    given = {"mm_prefix_range_tensor": padded} if as_tensor else {"mm_prefix_range": ranges}
    layer = make(batch, device, cache_config=SimpleNamespace(sliding_window=4))

    def each(n):
        def keep(p, j):
            seen = (j <= p) & (p - j < 4)
            for low, high in ranges.get(n, []):
                seen |= (low <= p) & (p <= high) & (low <= j) & (j <= high)
            return seen

        return {"keep": keep}

    batch.check(run(layer, batch, device, **given), each=each)


@pytest.mark.parametrize("kind", ["encoder", "encoder_only"])
@pytest.mark.parametrize("window", [None, 3])
def test_an_encoder_needs_no_cache(reference, kind, window):
    batch, options = Batch(((5, 5), (12, 12))), {"per_layer_sliding_window": window}
    layer = Attention(4, 16, 0.25, 2, prefix=fresh_name(), attn_type=kind, **options)
    assert layer.get_kv_cache_spec() is None
    batch.check(run(layer, batch), window_size=(2, 2) if window else (-1, -1))


def test_cross_attention_stores_once_and_reads_afterwards(reference):
    batch = Batch(((9, 4), (30, 20)))
    layer = Attention(4, 16, 0.25, 2, prefix=fresh_name(), attn_type="encoder_decoder")
    layer.kv_cache = torch.full(layer.get_kv_cache_spec().shape(batch.pages), math.nan)
    metadata = serving.AttentionMetadata(batch.cu_q, batch.used, batch.table)
    with set_forward_context(metadata, slot_mapping=torch.cat([batch.slots(0), batch.slots(1)])):
        batch.check(layer(*batch.packed()[:3]).view(-1, 4, 16))
    with set_forward_context(metadata):
        batch.check(layer(batch.q, None, None).view(-1, 4, 16))


def test_a_sharing_layer_reads_its_target_and_writes_nothing(reference):
    batch = Batch()
    first = make(batch)
    target = {"kv_sharing_target_layer_name": first.layer_name, "per_layer_sliding_window": 6}
    second = Attention(4, 16, 0.25, 2, prefix=fresh_name(), **target)
    run(first, batch)
    q, k, v = inputs(batch)
    with set_forward_context(batch.metadata()):
        out = second(q, k + 1, v + 1)
    batch.check(out.view(-1, 4, 16), window_size=(5, 0))
    with pytest.raises(ValueError, match=r"kv_sharing_target_layer_name.*head_size"):
        Attention(4, 32, 0.25, 2, prefix=fresh_name(), **target)


def test_metadata_by_layer_name_and_callbacks_in_order(reference):
    batches, events = [Batch(), Batch(((2, 9),))], []
    layers = [make(batch) for batch in batches]
    arriving = {layer.layer_name: layer.kv_cache.clone() for layer in layers}

    def before_read(name, cache):
        events.append(name)
        cache.copy_(arriving[name])

    def after_write(name, cache):
        events.append(int(cache[0].isfinite().sum()) // 32)

    metadata = {
        name: SimpleNamespace(query_start_loc=b.cu_q, seq_lens=b.used, block_table_tensor=b.table)
        for name, b in zip(arriving, batches)
    }
    slots = {name: batch.new_slots() for name, batch in zip(arriving, batches)}
    with set_forward_context(metadata, slots, before_read=before_read, after_write=after_write):
        for layer, batch in zip(layers, batches):
            layer.kv_cache.fill_(math.nan)
            batch.check(layer(*inputs(batch), (len(batch.q), 64)).view(-1, 4, 16), causal=True)
    assert events == [layers[0].layer_name, 119, layers[1].layer_name, 9]


def test_a_run_without_metadata_gives_zeros():
    layer = Attention(4, 16, 0.25, 2, prefix=fresh_name())
    with set_forward_context(None):
        assert torch.equal(layer(*inputs(Batch())), torch.zeros(25, 64))


def fp8_layer(batch, device="cpu", cache_dtype="fp8", calibrate=False, **options):
    config = CacheConfig(16, cache_dtype, calibrate)
    layer = Attention(4, 16, 0.25, 2, cache_config=config, prefix=fresh_name(), **options)
    shape = layer.get_kv_cache_spec().shape(batch.pages)
    layer.kv_cache = torch.full(shape, 255, dtype=torch.uint8, device=device)  # NaN
    return layer.to(device)


@pytest.mark.gpu
def test_scales_are_calibrated_once(device):
    batch = Batch(((5, 5), (40, 40)))
    layer = fp8_layer(batch, device, "fp8_e5m2", calibrate=True)
    out = run(layer, batch, device)
    scales = [x.abs().max() / span for x, span in zip(inputs(batch), (200, 200, 100))]
    run(layer, Batch(((3, 3),)), device)
    found = layer._q_scale, layer._k_scale, layer._v_scale
    torch.testing.assert_close(to("cpu", list(found)), scales)
    batch.store_as(E5M2, *to("cpu", found[1:]))
    batch.check(out, causal=True)


def test_per_head_scales_from_a_checkpoint_and_a_quantised_query(reference):
    batch, scales = Batch(((5, 5), (9, 9))), torch.rand(3, 2) / 8 + 0.01
    config = SimpleNamespace(kv_cache_scheme={"strategy": "attn_head"})
    layer = fp8_layer(batch, cache_dtype="auto", quant_config=config, quantize_query=True)
    layer.load_state_dict(dict(zip(("q_scale", "k_scale", "v_scale"), scales)), strict=False)
    layer.process_weights_after_loading(torch.float32)
    out, q_scale = run(layer, batch), scales[0].repeat_interleave(2)[:, None]
    batch.store_as(E4M3, *scales[1:])
    batch.qs = [quantized(q, q_scale, E4M3).double() * q_scale for q in batch.qs]
    batch.check(out, causal=True)


@pytest.mark.parametrize(
    ("checkpoint", "settled"),
    [({}, [1, 1, 1, 1]), ({"k_scale": 0.5, "prob_scale": 2.0}, [0.5, 0.5, 0.5, 2])],
)
def test_missing_scales(checkpoint, settled):
    layer = fp8_layer(Batch(), quant_config=object())
    layer.load_state_dict({n: torch.tensor(x) for n, x in checkpoint.items()}, strict=False)
    layer.process_weights_after_loading(BF16)
    assert [layer._q_scale, layer._k_scale, layer._v_scale, layer._prob_scale] == settled


def test_the_output_can_be_quantised(reference):
    batch, scale = Batch(), torch.tensor(0.004)
    layer, output = make(batch), torch.empty(25, 4, 16, dtype=E4M3)
    call = batch.q, None, None, output, layer.layer_name
    expected = quantized(run(layer, batch), scale, E4M3)
    with set_forward_context(batch.metadata()):
        serving.unified_attention_with_output(*call, output_scale=scale)
        with pytest.raises(ValueError, match="output_block_scale"):
            serving.unified_attention_with_output(*call, output_block_scale=scale)
    assert torch.equal(bits(output), bits(expected))


def test_cache_specs():
    def spec(**options):
        layer = Attention(8, 64, 1.0, 2, prefix=fresh_name(), **options)
        layer.process_weights_after_loading(BF16)
        return layer.get_kv_cache_spec()

    assert spec() == serving.FullAttentionSpec(16, 2, 64, 64, BF16)
    assert spec().page_size_bytes == 16 * 2 * 128 * 2
    assert spec(cache_config=CacheConfig(16, "fp8")).page_size_bytes == 16 * 2 * 128
    windowed = spec(per_layer_sliding_window=7, head_size_v=32, cache_config=CacheConfig(4))
    assert windowed == serving.SlidingWindowSpec(4, 2, 64, 32, BF16, 7)
    assert windowed.page_size_bytes == 4 * 2 * 96 * 2


def test_attn_backend_forces_a_lowering(monkeypatch):
    monkeypatch.delenv("ATTNFUSE_KERNEL", raising=False)
    batch, used = Batch(), []
    watch_launches(lambda plan, _: used.append(plan.lowering), monkeypatch.setattr)
    layer = make(batch, attn_backend="reference")
    run(layer, batch)
    assert used == [layer.get_attn_backend()] * 2 == ["reference"] * 2
    assert make(batch).get_attn_backend() == "cpu"


def test_a_name_is_taken_while_its_layer_lives():
    name = fresh_name()
    layer = Attention(1, 8, 1.0, prefix=name)
    with pytest.raises(ValueError, match="Duplicate layer name"):
        Attention(1, 8, 1.0, prefix=name)
    with pytest.raises(ValueError, match="Duplicate layer name"):
        copy.deepcopy(layer)
    layer.cycle = [layer]
    del layer
    assert Attention(1, 8, 1.0, prefix=name).layer_name == name
