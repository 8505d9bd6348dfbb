import copy
import importlib.metadata
import io
import logging
import pickle

import pytest
import torch
import transformers

import attnfuse
from attnfuse.compat import blocks as private
from attnfuse.hf import progress
from attnfuse.kernels.cpu import compiler
from tests.hf.models import (
    CACHE,
    causal_lm,
    enabled,
    gemma3_with_vision,
    generate,
    left_padded,
    prompts,
    t5,
    with_graphs,
    with_image,
)
from tests.probes import fused, graphs_compiled, ops_run

slow = pytest.mark.slow


def slowly(*cases):
    return [pytest.param(*case, marks=slow) for case in cases]


@pytest.mark.parametrize(
    "family, attention, cache, backend",
    [
        ("llama", "sdpa", "dynamic", "attnfuse"),
        *slowly(
            ("gemma2", "eager", "static", "attnfuse_eager"),
            ("gpt_oss", "eager", "dynamic", "attnfuse_eager"),
            ("lfm2", "sdpa", "dynamic", "attnfuse_eager"),
            ("llama", "sdpa", "static", "attnfuse"),
            ("gemma2", "eager", "dynamic", "attnfuse"),
            ("mistral", "sdpa", "static", "attnfuse"),
            ("mistral", "sdpa", "dynamic", "attnfuse"),
            ("gpt2", "eager", "static", "attnfuse"),
            ("deepseek_v3", "eager", "dynamic", "attnfuse_eager"),
            ("qwen3", "attnfuse", "dynamic", "attnfuse"),
            ("mixtral", "sdpa", "dynamic", "attnfuse_eager"),
            ("opt", "sdpa", "dynamic", "attnfuse_eager"),
            ("bloom", "eager", "dynamic", "attnfuse_eager"),
            ("jamba", "sdpa", "dynamic", "attnfuse_eager"),
            ("llama4_text", "sdpa", "dynamic", "attnfuse_eager"),
        ),
    ],
)
def test_compiled_blocks_give_stocks_tokens(family, attention, cache, backend):
    model, rows = causal_lm(family, attention), prompts(5, 3, 6)
    ours, options = with_graphs(model, backend), {"cache_implementation": cache}
    expected = generate(causal_lm(family), rows, **options)
    for _ in range(2):  # transformers 4.57 keeps a static cache for the next call, in another state
        assert torch.equal(generate(ours, rows, **options), expected)
    with ops_run() as names:
        generate(ours, rows, **options)
    assert fused(names) == 12 * (1 if family in ("lfm2", "jamba") else 2)


@pytest.mark.parametrize(
    "family, attention, cache",
    [
        ("llama", "sdpa", "dynamic"),
        *slowly(
            ("llama", "eager", "static"),
            ("gemma2", "attnfuse", "dynamic"),
            ("gpt_oss", "eager", "dynamic"),
            ("mistral", "attnfuse", "static"),
            ("deepseek_v3", "attnfuse", "dynamic"),
            ("bloom", "attnfuse", "dynamic"),
            ("mpt", "attnfuse", "dynamic"),
        ),
    ],
)
@pytest.mark.parametrize("lengths", [(5, 5), pytest.param((5, 3), marks=slow)])
def test_either_preference_gives_stocks_tokens(family, attention, cache, lengths, preference):
    rows, options = prompts(*lengths), {"cache_implementation": cache, "use_cache": True}
    found = generate(enabled(causal_lm(family, attention)), rows, **options)
    assert torch.equal(found, generate(causal_lm(family), rows, **options))


@pytest.mark.parametrize("options", [{"do_sample": True, "top_k": 20}, {"num_beams": 3}])
def test_sampling_and_beams(options):
    model, rows = causal_lm("llama"), prompts(5, 3)
    assert torch.equal(generate(enabled(model), rows, **options), generate(model, rows, **options))


@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=slow)])
def test_depth_lengths_and_batches_compile_nothing(cache):
    model = causal_lm("llama", num_hidden_layers=10)
    ours = with_graphs(model)
    generate(ours, prompts(5, 3), cache_implementation=cache)
    assert graphs_compiled() == 2  # one for prompts and one for steps
    rows = prompts(9, 70, 4)
    found = generate(ours, rows, steps=50, cache_implementation=cache)
    assert graphs_compiled() == 2
    assert torch.equal(found, generate(model, rows, steps=50, cache_implementation=cache))


@slow
def test_each_new_kind_of_call_compiles_one_block_at_most():
    model = causal_lm("llama", "sdpa", num_hidden_layers=5)
    ours = with_graphs(model)
    for rows, options, in_inference_mode in [
        (prompts(5), {}, False),
        (prompts(1), {}, False),
        (prompts(5, 3), {}, False),
        (prompts(5), {"num_beams": 3}, False),
        (prompts(5), {"cache_implementation": "static"}, False),
        (prompts(5), {}, True),
    ]:
        before = graphs_compiled()
        with torch.inference_mode(in_inference_mode):
            assert torch.equal(generate(ours, rows, **options), generate(model, rows, **options))
        assert graphs_compiled() - before <= 2


@pytest.mark.parametrize("prepare", [enabled, pytest.param(with_graphs, marks=slow)])
def test_layers_that_compute_on_their_index_stay_right(prepare):
    model = causal_lm("gpt2", scale_attn_by_inverse_layer_idx=True, num_hidden_layers=3)
    rows = prompts(5, 3)
    assert torch.equal(generate(prepare(model), rows), generate(model, rows))


@torch.no_grad()
def test_a_block_that_uses_another_layer_of_the_cache_gets_that_layer():
    model, rows = causal_lm("llama"), prompts(5, 3)
    ours = with_graphs(model)
    for each in (model, ours):  # `enable` has by now guessed otherwise
        for layer, index in zip(each.model.layers, (1, 0)):
            layer.self_attn.layer_idx = index
    found, expected = (getattr(each(**left_padded(rows)), CACHE) for each in (ours, model))
    torch.testing.assert_close(found.layers[1].keys, expected.layers[1].keys)


@torch.no_grad()
def test_a_hook_on_one_layer_is_not_lost_in_shared_code():
    model, inputs = causal_lm("llama"), left_padded(prompts(5))
    ours = with_graphs(model)
    ours(**inputs)
    for each in (model, ours):
        each.model.layers[1].mlp.register_forward_hook(lambda module, args, result: result * 3)
    torch.testing.assert_close(ours(**inputs).logits, model(**inputs).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:attnfuse.*its weights are asked for")
@pytest.mark.parametrize("mode", [None, pytest.param("default", marks=slow)])
@torch.no_grad()
def test_hidden_states_and_weights_are_recorded(mode):
    model, inputs = causal_lm("llama", num_hidden_layers=3), left_padded(prompts(5))
    ours = attnfuse.hf.enable(copy.deepcopy(model), backend="attnfuse_eager", mode=mode)
    for name in ("hidden_states", "attentions"):
        found, expected = (each(**inputs, **{f"output_{name}": True}) for each in (ours, model))
        torch.testing.assert_close(found[name], expected[name], rtol=1e-4, atol=1e-4)
    ours(**inputs)  # the hooks that record are still on the model
    with ops_run() as names:
        ours(**inputs)
    assert fused(names) == 3


@pytest.mark.parametrize("prepare", [enabled, pytest.param(with_graphs, marks=slow)])
@pytest.mark.parametrize("cache", ["dynamic", pytest.param("static", marks=slow)])
def test_an_encoder_decoder(cache, prepare):
    model, rows, options = t5(layers=5), prompts(7, 4), {"cache_implementation": cache}
    ours = prepare(model)
    assert torch.equal(generate(ours, rows, 4, **options), generate(model, rows, 4, **options))
    assert graphs_compiled() <= 6  # only the first block of each stack makes the bias
    with ops_run() as names:
        generate(ours, rows, 4, **options)
    assert fused(names) == 5 * (1 + 4 * 2)


@slow
def test_a_vision_language_model(preference):
    model, inputs = gemma3_with_vision("sdpa"), with_image(prompts(5, 7))
    assert torch.equal(generate(enabled(model), inputs), generate(model, inputs))


class Unrolled(transformers.PreTrainedModel):
    """Its layers are in no list."""

    config_class = transformers.LlamaConfig

    def __init__(self, config):
        super().__init__(config)
        self.project = torch.nn.Linear(8, 8)

    def forward(self, x):
        return (self.project(x) @ x.mT).softmax(-1) @ x


@torch.no_grad()
def test_a_model_without_blocks_is_compiled_whole():
    model, x = Unrolled(transformers.LlamaConfig()), torch.randn(2, 9, 8)
    ours = enabled(model)
    torch.testing.assert_close(ours(x), model(x))
    with ops_run() as names:
        ours(x)
    assert fused(names) == 1


@torch.no_grad()
def test_a_wait_is_announced_once_before_it_starts(capsys, monkeypatch):
    monkeypatch.setattr(progress.logger, "handlers", [logging.StreamHandler()])
    heard, transform = [], attnfuse.backend.transform
    monkeypatch.setattr(
        attnfuse.backend,
        "transform",
        lambda *a: heard.append(capsys.readouterr().err) or transform(*a),
    )
    ours = with_graphs(causal_lm("llama"))
    for _ in range(2):
        generate(ours, prompts(5, 3), steps=3)
    assert heard[0].startswith("attnfuse: compiling the model") and heard[1:] == [""]
    assert not capsys.readouterr().err


@torch.no_grad()
def test_so_is_the_building_of_kernels(capsys, monkeypatch, tmp_path):
    def run(*args, **kwargs):
        heard.append(capsys.readouterr().err)
        raise OSError("no build is needed for this test")

    heard = []
    monkeypatch.setattr(progress.logger, "handlers", [logging.StreamHandler()])
    monkeypatch.setenv("ATTNFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compiler, "_libraries", {})
    monkeypatch.setattr(compiler.subprocess, "run", run)
    with pytest.warns(RuntimeWarning, match="no build is needed"):
        enabled(causal_lm("llama", head_dim=6))(torch.tensor([[5, 6]]))  # no other test's kernel
    assert heard[0].startswith("attnfuse: building kernels")


@torch.no_grad()
def test_the_recompile_limit_is_never_met_in_silence(monkeypatch):
    monkeypatch.setattr(private, "GRAPH_LIMIT", 2)
    ours = attnfuse.hf.enable(causal_lm("llama"), backend="attnfuse_eager", mode="default")
    with torch._dynamo.config.patch(recompile_limit=1):
        generate(ours, prompts(5, 3), steps=2)
        assert graphs_compiled() == 2 and torch._dynamo.config.recompile_limit == 1
        with pytest.warns(RuntimeWarning, match="has been compiled 2 times"):
            generate(ours, prompts(5), steps=1)


def test_only_the_steps_of_a_static_cache_are_compiled():
    model, rows, options = (
        causal_lm("llama", "sdpa"),
        prompts(5, 3),
        {"cache_implementation": "static"},
    )
    assert torch.equal(
        generate(enabled(model), rows, 4, **options), generate(model, rows, 4, **options)
    )
    assert graphs_compiled() == 1


def test_a_step_that_stock_would_replay_as_a_cuda_graph_is_compiled_whole_in_that_mode(monkeypatch):
    seen, transform = [], attnfuse.backend.transform
    monkeypatch.setattr(
        attnfuse.backend, "transform", lambda *a: seen.append(a[1]) or transform(*a)
    )
    how = transformers.CompileConfig()
    how._compile_all_devices = True  # as if on a GPU
    model, rows, options = causal_lm("llama"), prompts(5, 3), {"cache_implementation": "static"}
    found = generate(enabled(model), rows, 4, compile_config=how, **options)
    assert torch.equal(found, generate(model, rows, 4, **options))
    assert [s.inductor.get("triton.cudagraphs", False) for s in seen] == [True]


def test_an_enabled_model_can_be_exported():
    model, ids = causal_lm("llama", "sdpa", num_hidden_layers=1), torch.tensor(prompts(5))
    exported = torch.export.export(enabled(model), (ids,), {"use_cache": False}).module()
    torch.testing.assert_close(exported(ids, use_cache=False).logits, model(ids).logits)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@torch.no_grad()
def test_a_copy_runs_on_its_own_weights(duplicate):
    model, inputs = enabled(causal_lm("llama", num_hidden_layers=1)), left_padded(prompts(5, 3))
    assert model(**inputs).logits.any()
    other = duplicate(model)
    other.lm_head.weight.zero_()
    assert not other(**inputs).logits.any()


def test_a_pickle_names_only_public_parts_of_attnfuse():
    class Naming(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    model, named = with_graphs(causal_lm("llama", num_hidden_layers=1)), set()
    kinds = type(model), type(model.model.layers[0])
    other, *loaded = Naming(io.BytesIO(pickle.dumps((model, *kinds)))).load()
    assert tuple(loaded) == kinds and type(other) is type(model)
    assert {pair for pair in named if "attnfuse" in pair[0]} == {("attnfuse.hf", "restore")}
    assert other.attnfuse_role.compiler.wants_graphs


def test_a_warning_of_transformers_points_at_the_callers_line():
    def places(model):
        with pytest.warns(FutureWarning, match="past_key_values") as caught, torch.no_grad():
            model.forward(torch.tensor([[5]]), past_key_values=transformers.DynamicCache())
        return [(each.filename, each.lineno) for each in caught]

    if CACHE != "cache":
        pytest.skip("this release has not renamed the keyword")
    model = causal_lm("llama", num_hidden_layers=1)
    assert places(enabled(model)) == places(model) and places(model)[0][0] == __file__


def test_disable_restores_the_model():
    model = causal_lm("llama")
    before = [(type(module), set(vars(module))) for module in model.modules()]
    attnfuse.hf.disable(attnfuse.hf.enable(attnfuse.hf.enable(model)))
    assert [(type(module), set(vars(module))) for module in model.modules()] == before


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
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "4.56.2")
    with pytest.raises(ImportError, match=r"transformers 4\.57 or 5\.x, not 4\.56\.2"):
        attnfuse.hf.enable(model)
    assert "forward" not in vars(model)
