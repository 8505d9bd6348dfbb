"""`attn_implementation="attnfuse"`."""

import importlib.metadata
import pickle

import pytest
import torch
import transformers
from transformers import masking_utils

from attnfuse.hf import attention, masks, routes
from tests.hf.models import (
    FAMILIES,
    causal_lm,
    enabled,
    gemma3_with_vision,
    generate,
    left_padded,
    prompts,
    t5,
    with_image,
)
from tests.probes import fused, graphs_compiled, largest_allocation, ops_run

slow = pytest.mark.slow
QUICK = ("llama", "gpt_oss")
OWN_LAYERS = ("bloom", "mpt")  # they do not use the attention interface
BEYOND_SDPA = ("gemma2", "gpt_oss", "deepseek_v3")  # a soft cap, sinks, and narrow values
pytestmark = pytest.mark.filterwarnings("error:attnfuse")


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=slow)])
@pytest.mark.parametrize(
    "family",
    [f if f in QUICK else pytest.param(f, marks=slow) for f in FAMILIES if f not in OWN_LAYERS],
)
def test_a_padded_batch_gives_eagers_tokens(family, cache, preference):
    if family == "diffllama" and transformers.__version__.startswith("4."):
        pytest.skip("it does not use the attention interface in this release")
    rows, options = prompts(11, 3, 6), {"cache_implementation": cache}
    expected = generate(causal_lm(family), rows, **options)
    with ops_run() as names:
        found = generate(causal_lm(family, "attnfuse"), rows, **options)
    assert torch.equal(found, expected)
    is_ours = preference == "attnfuse" or family in BEYOND_SDPA
    assert (fused(names) >= 12 if is_ours else fused(names) == 0) and graphs_compiled() == 0


@pytest.mark.parametrize("family", OWN_LAYERS)
@pytest.mark.parametrize("lengths", [(11, 3), (9, 9), (1,)])
def test_a_model_with_no_interface_gets_the_mask_that_it_expects(family, lengths, preference):
    options = {"output_logits": True, "return_dict_in_generate": True, "use_cache": True}
    found, expected = (
        generate(causal_lm(family, name), prompts(*lengths), 3, **options).logits
        for name in ("attnfuse", "eager")
    )
    torch.testing.assert_close(found, expected)


class OwnAttention(torch.nn.Module):
    """A layer of the user's own, among layers that use the interface."""

    def forward(self, hidden_states, attention_mask, **kwargs):
        x = hidden_states[:, None]
        return ((x @ x.mT / 64 + attention_mask).softmax(-1) @ x)[:, 0], None


@pytest.mark.parametrize("prepare", [lambda model: model, pytest.param(enabled, marks=slow)])
@pytest.mark.parametrize("length", [1, 9])
@torch.no_grad()
def test_a_model_that_mixes_in_a_layer_of_its_own(prepare, length, preference):
    ours, stock = (causal_lm("llama", name, num_hidden_layers=3) for name in ("attnfuse", "eager"))
    for model in (ours, stock):
        model.model.layers[1].self_attn = OwnAttention()
    ids = torch.tensor(prompts(length, length))
    found, expected = (model(ids, use_cache=False).logits for model in (prepare(ours), stock))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prepare", [lambda model: model, pytest.param(enabled, marks=slow)])
def test_checkpointed_layers_are_recomputed_as_they_ran_before_the_mask_was_built(
    prepare, preference
):
    def gradient(attention, prepare=lambda model: model):
        model, ids = causal_lm("llama", attention).train(), torch.tensor(prompts(9, 9))
        model.model.layers[1].self_attn = OwnAttention()
        model = prepare(model)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model(ids, labels=ids).loss.backward()
        return model.model.embed_tokens.weight.grad

    torch.testing.assert_close(gradient("attnfuse", prepare), gradient("eager"))


def test_reentrant_checkpointing_builds_no_mask(monkeypatch):
    monkeypatch.delattr(masks.Recipe, "build")
    model, ids = causal_lm("gpt2", "attnfuse").train(), torch.tensor(prompts(9, 9))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model(ids, labels=ids).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())


def test_the_meta_device():
    model, ids = causal_lm("llama", "attnfuse").to("meta"), torch.tensor(prompts(9), device="meta")
    assert model(ids).logits.shape == (1, 9, 128)


@slow
def test_an_encoder_decoder_and_a_vision_language_model(preference):
    for make, inputs in ((t5, prompts(7, 4)), (gemma3_with_vision, with_image(prompts(5, 7)))):
        assert torch.equal(generate(make("attnfuse"), inputs), generate(make(), inputs))


@pytest.mark.skipif(transformers.__version__.startswith("4."), reason="BERT makes its own mask")
@pytest.mark.parametrize("length", [9, 6])
@torch.no_grad()
def test_an_encoder_follows_the_choice_of_kernel(length, preference):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.BertModel._from_config(config, attn_implementation="eager").eval()
    ids, padding = torch.randint(50, (2, 9)), torch.arange(9) < torch.tensor([[9], [length]])
    expected = model(ids, padding).last_hidden_state
    model.set_attn_implementation("attnfuse")
    with ops_run() as names:
        torch.testing.assert_close(model(ids, padding).last_hidden_state, expected)
    assert fused(names) == (preference == "attnfuse")


@pytest.mark.parametrize("is_causal, ours", [(False, 0), (True, 1)])
def test_a_wide_head_follows_its_own_column(is_causal, ours, monkeypatch):
    monkeypatch.setattr(
        routes, "_is_pytorchs", lambda device, dtype, work, _: work == "wide prefill"
    )
    q, k, v = torch.randn(3, 1, 1, 260, 272)
    with ops_run() as names:
        found, _ = attention.attend(torch.nn.Module(), q, k, v, is_causal=is_causal)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=is_causal)
    torch.testing.assert_close(found, expected.transpose(1, 2))
    assert fused(names) == ours


def test_loading_and_switching(tmp_path):
    model, rows = causal_lm("llama", "sdpa"), prompts(5, 3)
    expected = generate(model, rows)
    model.set_attn_implementation("attnfuse")
    model.save_pretrained(tmp_path)
    assert "attnfuse" not in (tmp_path / "config.json").read_text()
    loaded = type(model).from_pretrained(tmp_path, attn_implementation="attnfuse")
    for each in (model, loaded):
        with ops_run() as names:
            assert torch.equal(generate(each, rows), expected)
        assert fused(names) == 12 * 2


@pytest.mark.parametrize("prepare", [lambda model: model, pytest.param(enabled, marks=slow)])
@torch.no_grad()
def test_no_mask_is_built(prepare):
    model = prepare(causal_lm("mistral", "attnfuse", num_hidden_layers=1))
    inputs = left_padded(prompts(2048, 2000))
    model(**inputs, logits_to_keep=1)
    assert largest_allocation(lambda: model(**inputs, logits_to_keep=1)) < 2048 * 2048


@torch.no_grad()
def test_packed_sequences_do_not_see_one_another(preference):
    ids, positions = torch.tensor(prompts(9)), torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])
    found, expected = (
        causal_lm("llama", name)(ids, position_ids=positions, use_cache=False).logits
        for name in ("attnfuse", "eager")
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["gpt_oss", "mistral", pytest.param("gemma2", marks=slow)])
def test_gradients_equal_eagers(family, preference):
    inputs = {name: tensor.flip(1) for name, tensor in left_padded(prompts(11, 6)).items()}
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    ours, stock = (causal_lm(family, name).train() for name in ("attnfuse", "eager"))
    for model in (ours, stock):
        model(**inputs, labels=labels).loss.backward()
    for found, expected in zip(ours.parameters(), stock.parameters()):
        torch.testing.assert_close(found.grad, expected.grad, rtol=1e-4, atol=1e-4)


def test_dropout_keeps_the_mean_and_drops_at_its_rate():
    query, value = torch.zeros(1, 2, 64, 64), torch.eye(64).expand(1, 2, 64, 64)
    weights = attention.attend(torch.nn.Identity(), query, query, value, None, dropout=0.25)[0]
    assert abs((weights == 0).float().mean() - 0.25) < 0.02
    torch.testing.assert_close(weights.max(), torch.tensor(1 / 64 / 0.75))


def mask_of(function):
    queries = {"q_length": 6, "cache_position": torch.arange(6)}  # later releases, and earlier
    return masks.make(batch_size=1, kv_length=6, mask_function=function, **queries)


def test_a_mask_function_that_cannot_be_read_is_run_on_tensors():
    mask = mask_of(lambda batch, head, query, key: (query - key).float().cos() > 0)
    assert type(mask) is torch.Tensor
    assert (mask[0, 0, 0] == 0).tolist() == [True, True, False, False, False, True]


def doubled(x):
    return x * 2


READERS = {
    "tensor": torch.tensor,
    "as_subclass": lambda mask: mask.as_subclass(torch.Tensor),
    "vmap": torch.func.vmap(doubled),
    "numpy": lambda mask: mask.numpy(),
    "pickle": lambda mask: pickle.loads(pickle.dumps(mask)),
}
if hasattr(torch.jit, "script"):  # until torch 2.16
    READERS["script"] = lambda mask: torch.jit.script(doubled)(mask)


@pytest.mark.filterwarnings("ignore:To copy construct", "ignore::DeprecationWarning")
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("reader", READERS)
def test_any_reader_of_a_mask_gets_eagers(reader, mode):
    padding = torch.arange(9) >= torch.tensor([[0], [4]])
    sizes = {"batch_size": 2, "q_length": 9, "kv_length": 9, "cache_position": torch.arange(9)}
    with mode():
        lazy = masks.make(**sizes, attention_mask=padding)
        built = masking_utils.eager_mask(**sizes, attention_mask=padding)
        assert type(lazy) is masks.LazyMask
        torch.testing.assert_close(READERS[reader](lazy), READERS[reader](built))


def test_a_models_own_writes_to_the_mask_count(preference):
    mask = mask_of(masking_utils.causal_mask_function)
    assert type(mask) is masks.LazyMask
    mask[..., 1:] = -torch.inf
    x = torch.randn(1, 2, 6, 16)
    found = attention.attend(torch.nn.Identity(), x, x, x, mask)[0]
    torch.testing.assert_close(found, x[:, :, :1].transpose(1, 2).expand(1, 6, 2, 16))


def eager_attention_forward(module, query, key, value, attention_mask, **kwargs):
    return ((query @ key.mT * module.warmth).softmax(-1) @ value).transpose(1, 2), None


class Unusual(torch.nn.Module):
    warmth = 3.0

    def forward(self, x):
        return eager_attention_forward(self, x, x, x, None)


def test_a_term_that_the_interface_does_not_show_is_not_dropped():
    x = torch.randn(1, 2, 6, 16)
    with pytest.warns(RuntimeWarning, match="own eager attention, as it reads its module's warmth"):
        assert torch.equal(attention.attend(Unusual(), x, x, x, None)[0], Unusual()(x)[0])


@torch.no_grad()
def test_another_backend_traces_it_without_a_break(preference):
    model, inputs = causal_lm("llama", "attnfuse"), left_padded(prompts(5, 3))
    found = torch.compile(model, backend="aot_eager", fullgraph=True)(**inputs).logits
    real = inputs["attention_mask"].bool()
    torch.testing.assert_close(found[real], model(**inputs).logits[real], rtol=1e-4, atol=1e-4)


def test_batching_on_an_unknown_release_says_what_it_needs(monkeypatch):
    model = causal_lm("llama", "attnfuse")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "5.99.0")
    with pytest.raises(RuntimeError, match=r"batching needs transformers 5\.27, not 5\.99\.0"):
        model.generate_batch([[5, 6]], transformers.GenerationConfig(max_new_tokens=2))


@torch.no_grad()
def test_a_boolean_mask_is_not_added_after_enable(preference):
    ids, mask = torch.tensor(prompts(7)), torch.ones(1, 1, 7, 7, dtype=torch.bool).tril()
    found = enabled(causal_lm("llama", "attnfuse"))(ids, attention_mask=mask).logits
    torch.testing.assert_close(found, causal_lm("llama")(ids).logits, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_weights_are_returned_by_a_model_that_does_not_pass_the_request_down():
    ids = torch.tensor(prompts(7))
    with pytest.warns(RuntimeWarning, match="runs its own eager attention"):
        found = causal_lm("gpt2", "attnfuse")(ids, output_attentions=True).attentions
    torch.testing.assert_close(found, causal_lm("gpt2")(ids, output_attentions=True).attentions)


@torch.no_grad()
def test_no_mask_means_causal_after_enable_too():
    ids, model = torch.tensor(prompts(7)), causal_lm("llama", "attnfuse")
    hidden = model.model.embed_tokens(ids)
    given = {"position_embeddings": model.model.rotary_emb(hidden, torch.arange(7)[None])}
    found, expected = (m.model.layers[0](hidden, **given) for m in (enabled(model), model))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
