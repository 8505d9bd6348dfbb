"""What a layer derives follows its sources, however they are built, loaded, moved or edited."""

import contextlib
import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.testing import assert_close

from attnfuse import serving
from tests.serving.oracle import BF16, F32, F64, ints
from tests.serving.prompts import (
    CALIBRATED,
    FP8,
    Block,
    attention,
    check,
    expected,
    expected_mla,
    metadata,
    mla,
    mla_tokens,
    prompt,
    scales_of,
    tokens,
    with_cache,
)

pytestmark = pytest.mark.usefixtures("reference")
CHECKPOINT = {"k_scale": torch.tensor(0.0123), "v_scale": torch.tensor(9.1)}
LOADED = torch.tensor([0.0123, 0.0123, 9.1])
SLOPES = [0.3, 0.21, 0.11, 0.07]  # none of them is a bfloat16


def assign(module, state):
    module.load_state_dict(state, strict=False, assign=True)


def empty_then_load(module, state):
    module.to_empty(device="cpu").load_state_dict(state, strict=False)


fillers = pytest.mark.parametrize("fill", [assign, empty_then_load])


def quantised(**options):
    return attention(**{"cache_config": FP8, "quant_config": object()} | options)


@fillers
@pytest.mark.parametrize("make", [attention, mla])
def test_a_layer_built_on_meta_runs(make, fill):
    with torch.device("meta"):
        layer = make()
    fill(layer, make().state_dict())
    check(with_cache(layer))
    assert layer.kv_cache.any()


@fillers
def test_slopes_and_scales_that_no_checkpoint_holds_survive_meta(fill):
    with torch.device("meta"):
        layer, fp8 = attention(alibi_slopes=SLOPES), quantised()
    fill(layer, {})
    check(with_cache(layer), alibi_slopes=torch.tensor(SLOPES))
    fill(fp8, {})
    fp8.process_weights_after_loading(F32)
    assert scales_of(fp8).tolist() == [1, 1, 1]


@fillers
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_sinks_follow_the_models_parameter(device, fill):
    with torch.device(device):
        block = Block()
    fill(block, state := Block().state_dict())
    check(with_cache(block.layer), s_aux=state["sinks"])
    block.sinks = nn.Parameter(torch.randn(4))
    check(block.layer, s_aux=block.sinks.detach())
    assert [name for name in block.state_dict() if "sinks" in name] == ["sinks"]


def test_a_layer_that_is_built_in_a_constructor_finds_its_sinks_with_no_scan(monkeypatch):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sinks", torch.randn(4))
            self.layers = nn.ModuleList(attention(sinks=self.sinks) for _ in range(2))

    with monkeypatch.context() as patch:
        patch.setattr("gc.get_objects", lambda: pytest.fail("scanned"))
        model = Model()
    model.sinks = torch.randn(4)
    check(model.layers[1], s_aux=model.sinks)


def test_slopes_given_on_meta_follow_the_models_buffer():
    model = nn.Module()
    model.register_buffer("slopes", torch.empty(4, device="meta"))
    model.layer = attention(alibi_slopes=model.slopes)
    assign(model, {"slopes": torch.tensor(SLOPES)})
    check(model.layer, alibi_slopes=model.slopes)


@pytest.mark.parametrize("name", ["sinks", "alibi_slopes", "kv_cache", "kv_b_proj"])
def test_a_tensor_left_on_meta_is_named_before_any_write(name):
    if name == "kv_b_proj":
        layer, inputs = mla(), mla_tokens()
        layer.kv_b_proj.to("meta")
    else:
        options = {} if name == "kv_cache" else {name: torch.empty(4, device="meta")}
        layer, inputs = attention(**options), tokens()
    cache = layer.kv_cache
    layer.kv_cache = cache.to("meta") if name == "kv_cache" else cache
    with prompt(), pytest.raises(ValueError, match=f"{name} .* meta"):
        layer(*inputs)
    assert not cache.any()


EDITS = {
    "loaded": lambda layer: layer.load_state_dict(mla().state_dict()),
    "assigned": lambda layer: assign(layer.kv_b_proj, mla().kv_b_proj.state_dict()),
    "edited through data": lambda layer: layer.kv_b_proj.weight.data.mul_(2),
    "replaced": lambda layer: setattr(layer, "kv_b_proj", mla().kv_b_proj),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("settle", [False, True])
def test_mla_follows_its_projection(edit, settle):
    layer = mla()
    if settle:
        layer.process_weights_after_loading(F32)
    check(layer)
    EDITS[edit](layer)
    check(layer)


class Adapted(nn.Linear):
    def __init__(self):
        super().__init__(16, 32, bias=False)
        self.adapter = nn.Linear(16, 32, bias=False)

    def forward(self, x):
        return super().forward(x) + self.adapter(x)


class Int8(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weight", torch.randint(-99, 99, (32, 16), dtype=torch.int8))
        self.register_buffer("step", torch.tensor(0.002))

    def forward(self, x):
        return x @ (self.weight * self.step).T


class LowRank(nn.Linear):
    """The adapter is two parameters, and an attribute switches it."""

    def __init__(self):
        super().__init__(16, 32, bias=False)
        self.down, self.up = (nn.Parameter(torch.randn(s) / 4) for s in ((16, 2), (2, 32)))
        self.is_on = True

    def forward(self, x):
        return super().forward(x) + x @ self.down @ self.up * self.is_on


def pruned():
    return prune.l1_unstructured(nn.Linear(16, 32, bias=False), "weight", 0.3)


def test_mla_follows_an_adapters_switch_and_forgets_autocast():
    layer = mla(projection=LowRank())
    with prompt(), torch.autocast("cpu"):
        layer(*mla_tokens())
    check(layer)
    layer.kv_b_proj.is_on = False
    check(layer)


def test_sinks_that_have_left_their_module_are_named():
    block = Block()
    parametrize.register_parametrization(block, "sinks", nn.Tanh())
    with pytest.raises(ValueError, match="sinks is no longer"):
        check(block.layer)


@pytest.mark.parametrize("kind", [Adapted, Int8, LowRank, pruned])
def test_mla_follows_a_projection_that_is_more_than_its_weight(kind):
    layer = mla(projection=kind())
    check(layer)
    layer.kv_b_proj.load_state_dict(kind().state_dict())
    check(layer)


@pytest.mark.parametrize("saved_settled", [False, True])
@pytest.mark.parametrize("loaded_settled", [False, True])
def test_saved_scales_load_whether_settled_or_not(saved_settled, loaded_settled):
    old, new = quantised(), quantised()
    old.load_state_dict(CHECKPOINT, strict=False)
    for layer, settled in ((old, saved_settled), (new, loaded_settled)):
        if settled:
            layer.process_weights_after_loading(F32)
    new.load_state_dict(old.state_dict())
    assert torch.equal(scales_of(new), LOADED)
    new.process_weights_after_loading(F32)
    assert torch.equal(scales_of(new), LOADED)


def test_a_settled_layer_takes_a_checkpoint_in_shards():
    layer = quantised()
    layer.process_weights_after_loading(F32)
    for name, scale in CHECKPOINT.items():
        layer.load_state_dict({name: scale}, strict=False)
    assert torch.equal(scales_of(layer), LOADED)
    assert not list(layer.parameters())


@pytest.mark.parametrize("settle", [False, True])
def test_a_cast_changes_the_caches_dtype_and_rounds_no_scale(settle):
    layer = quantised()
    layer.load_state_dict(CHECKPOINT, strict=False)
    if settle:
        layer.process_weights_after_loading(F32)
    layer.to(BF16).process_weights_after_loading(BF16)
    assert_close(scales_of(layer), LOADED, rtol=0, atol=0)
    assert attention().to(BF16).get_kv_cache_spec().dtype == BF16


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("assigned", [False, True])
def test_calibrated_scales_are_saved_and_loaded(mode, assigned):
    with mode():
        old, new = attention(cache_config=CALIBRATED), attention(cache_config=CALIBRATED)
        blank = copy.deepcopy(old.state_dict())
        with prompt():
            old(*tokens())
        new.load_state_dict(old.state_dict(), assign=assigned)
    calibrated = scales_of(old)
    with prompt():
        new(*(x * 3 for x in tokens()))
        assert torch.equal(scales_of(new), calibrated)
        new.load_state_dict(blank)
        new(*(x * 3 for x in tokens()))
    assert (scales_of(new) > calibrated).all()
    assert torch.equal(scales_of(old), calibrated)
    old.load_state_dict(blank)


def test_a_pickled_model_follows_its_own_sinks():
    saved = pickle.dumps(Block())
    with torch.inference_mode():
        block = pickle.loads(saved)
    assign(block, Block().state_dict())
    check(with_cache(block.layer), s_aux=block.sinks)


@pytest.mark.parametrize("default", [BF16, F64])
def test_the_default_dtype_rounds_no_slope(default):
    torch.set_default_dtype(default)
    try:
        layer = attention(alibi_slopes=SLOPES)
    finally:
        torch.set_default_dtype(F32)
    assert layer.kv_cache.dtype == (BF16 if default == BF16 else F32)
    check(with_cache(layer.float()), alibi_slopes=torch.tensor(SLOPES))


@pytest.mark.parametrize("through_numpy", [False, True])
def test_prefix_ranges_follow_metadata_that_advances_in_place(through_numpy):
    layer, (q, k, v) = attention(), tokens(9)
    with prompt():
        layer(q[:6], k[:6], v[:6])
    step = serving.AttentionMetadata(ints([0, 1]), ints([7]), ints([[0]]))
    step.slot_mapping, step.mm_prefix_range = torch.tensor([6]), {0: [(1, 3)]}
    with serving.set_forward_context(step):
        for n in (7, 8, 9):
            out = layer(q[n - 1 : n], k[n - 1 : n], v[n - 1 : n])
            assert_close(out, expected(q[n - 1 : n], k[:n], v[:n]))
            for tensor in (step.seq_lens, step.slot_mapping):
                counter = tensor.numpy() if through_numpy else tensor
                counter += 1


def test_metadata_that_goes_bad_in_place_is_refused_before_the_write():
    layer, batch = attention(), metadata()
    with serving.set_forward_context(batch):
        layer(*tokens())
        before = layer.kv_cache.clone()
        batch.block_table[0, 0] = 99
        with pytest.raises(IndexError, match="block_table"):
            layer(*tokens())
    assert torch.equal(layer.kv_cache, before)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("count", "starts"), [(0, [0]), (20, [0]), (20, [0, 20])])
def test_mla_gives_zeros_for_a_batch_with_no_key(sparse, count, starts):
    indexer = SimpleNamespace(topk_indices_buffer=torch.zeros(20, 2, dtype=torch.int32))
    layer, sequences = mla(use_sparse=sparse, indexer=indexer), len(starts) - 1
    fields = ints(starts), ints([0] * sequences), torch.full((sequences, 1), -1), 32
    with serving.set_forward_context(serving.AttentionMetadata(*fields), torch.full((count,), -1)):
        assert torch.equal(layer(*mla_tokens(count)), torch.zeros(count, 16))


@pytest.mark.parametrize("count", [16, 17])
def test_mla_decodes_beside_an_idle_slot(count):
    layer, (q, latent, k_pe), rows = mla(), mla_tokens(count), torch.arange(count)
    live, latent[-1] = rows < count - 1, torch.nan
    batch = serving.AttentionMetadata(torch.arange(count + 1), live.int(), rows[:, None])
    with serving.set_forward_context(batch, torch.where(live, rows * 16, -1)):
        out = layer(q, latent, k_pe)
    assert_close(out[:1], expected_mla(layer, q[:1], latent[:1], k_pe[:1]))
    assert not out[-1].any()
