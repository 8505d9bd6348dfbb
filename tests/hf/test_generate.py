import copy
import importlib.metadata
import pickle

import pytest
import torch
import transformers

import attnfuse
from tests.hf.models import causal_lm, left_padded, prompts
from tests.probes import fused, graphs_compiled, ops_run

slow = pytest.mark.slow


def enabled(model, backend="attnfuse_eager"):
    return attnfuse.hf.enable(copy.deepcopy(model), backend=backend, options={"strict": True})


def generate(model, rows, steps=12, **options):
    torch.manual_seed(3)
    return model.generate(**left_padded(rows), max_new_tokens=steps, **options)


@pytest.mark.parametrize(
    "family, attention, cache, backend",
    [
        ("llama", "eager", "dynamic", "attnfuse_eager"),
        ("llama", "sdpa", "static", "attnfuse"),
        ("gemma2", "eager", "static", "attnfuse_eager"),
        pytest.param("gemma2", "eager", "dynamic", "attnfuse", marks=slow),
        pytest.param("mistral", "sdpa", "static", "attnfuse", marks=slow),
        pytest.param("mistral", "sdpa", "dynamic", "attnfuse_eager", marks=slow),
        pytest.param("gpt2", "eager", "static", "attnfuse", marks=slow),
        pytest.param("deepseek_v3", "eager", "dynamic", "attnfuse_eager", marks=slow),
    ],
)
def test_a_padded_batch_gives_eagers_tokens(family, attention, cache, backend):
    model, rows = causal_lm(family, attention), prompts(5, 3, 6)
    ours = enabled(model, backend)
    expected = generate(model, rows, cache_implementation=cache)
    assert torch.equal(generate(ours, rows, cache_implementation=cache), expected)
    assert graphs_compiled() <= 5
    with ops_run() as names:
        generate(ours, rows, cache_implementation=cache)
    assert fused(names) == 12 * 2
    assert names["aten::_softmax"] == 0


@pytest.mark.parametrize("options", [{"do_sample": True, "top_k": 20}, {"num_beams": 3}])
def test_sampling_and_beams(options):
    model, rows = causal_lm("llama"), prompts(5, 3)
    assert torch.equal(generate(enabled(model), rows, **options), generate(model, rows, **options))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_new_lengths_and_batches_compile_nothing(cache):
    model = causal_lm("llama")
    ours = enabled(model)
    generate(ours, prompts(5, 3), cache_implementation=cache)
    before, rows = graphs_compiled(), prompts(9, 70, 4)
    found = generate(ours, rows, steps=30, cache_implementation=cache)
    assert graphs_compiled() == before
    assert torch.equal(found, generate(model, rows, steps=30, cache_implementation=cache))


@slow
def test_the_encoder_is_compiled_too():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 4}
    config = transformers.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)
    model, rows = transformers.T5ForConditionalGeneration(config).eval(), prompts(7, 4)
    ours = enabled(model)
    expected = generate(model, rows, steps=4, min_new_tokens=4)
    assert torch.equal(generate(ours, rows, steps=4, min_new_tokens=4), expected)
    with ops_run() as names:
        generate(ours, rows, steps=4, min_new_tokens=4)
    assert fused(names) == 1 + 4 * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_runs_on_its_own_weights(duplicate):
    model, inputs = enabled(causal_lm("llama", num_hidden_layers=1)), left_padded(prompts(5, 3))
    assert model(**inputs).logits.any()
    other = duplicate(model)
    other.lm_head.weight.zero_()
    assert not other(**inputs).logits.any()


def test_disable_restores_the_model():
    model = causal_lm("llama")
    before = set(vars(model))
    attnfuse.hf.disable(attnfuse.hf.enable(attnfuse.hf.enable(model)))
    assert set(vars(model)) == before


def test_a_mode_and_options_both_apply(monkeypatch):
    seen, transform = [], attnfuse.backend.transform
    monkeypatch.setattr(
        attnfuse.backend, "transform", lambda *a: seen.append(a[1]) or transform(*a)
    )
    settings = {"mode": "max-autotune", "options": {"strict": True, "triton.cudagraphs": False}}
    model = attnfuse.hf.enable(causal_lm("llama"), backend="attnfuse_eager", **settings)
    model(input_ids=torch.tensor([[5, 6, 7]]))
    assert seen[0].strict
    assert seen[0].inductor["max_autotune"] and not seen[0].inductor["triton.cudagraphs"]


def test_bad_arguments_are_named_and_change_nothing(monkeypatch):
    model = causal_lm("llama")
    with pytest.raises(TypeError, match="transformers model, not Linear"):
        attnfuse.hf.enable(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="unknown option 'strikt'"):
        attnfuse.hf.enable(model, options={"strikt": True})
    with pytest.raises(ValueError, match="not 'inductor'"):
        attnfuse.hf.enable(model, backend="inductor")
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "4.57.1")
    with pytest.raises(ImportError, match=r"transformers 5\.27, not 4\.57\.1"):
        attnfuse.hf.enable(model)
    assert "forward" not in vars(model)
