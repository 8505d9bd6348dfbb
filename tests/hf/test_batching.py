import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers

import attnfuse
from attnfuse.hf import releases
from attnfuse.runtime import launch
from tests.hf.models import causal_lm, enabled, gemma3_with_vision, prompts
from tests.probes import graphs_compiled

STEPS = 14
slow = pytest.mark.slow
pytestmark = pytest.mark.skipif(not releases.has_batching(), reason="needs a known release")


def settings(**changes):
    """Small steps, so that prompts come in chunks beside other requests' decoding."""
    sizes = {"page_size": 4, "num_blocks": 128, "max_batch_tokens": 16} | changes
    return {
        "generation_config": transformers.GenerationConfig(max_new_tokens=STEPS, eos_token_id=-1),
        "continuous_batching_config": transformers.ContinuousBatchingConfig(**sizes),
    }


def batched(model, rows, **changes):
    results = model.generate_batch(rows, **settings(**changes)).values()
    assert [result.error for result in results] == [None] * len(rows)
    return [result.generated_tokens for result in results]


def one_by_one(model, rows):
    found = (model.generate(torch.tensor([row]), max_new_tokens=STEPS)[0] for row in rows)
    return [tokens[len(row) :].tolist() for tokens, row in zip(found, rows)]


@pytest.mark.parametrize(
    "family, backend",
    [
        ("gemma2", "attnfuse_eager"),
        pytest.param("gemma2", "attnfuse", marks=slow),
        ("deepseek_v3", "attnfuse_eager"),
        pytest.param("gpt_oss", "attnfuse_eager", marks=slow),
        pytest.param("llama", "attnfuse", marks=slow),
        pytest.param("gpt2", "attnfuse", marks=slow),
        pytest.param("mistral", "attnfuse", marks=slow),
        pytest.param("deepseek_v3", "attnfuse", marks=slow),
    ],
)
def test_tokens_equal_those_of_eager_generate(family, backend):
    model, rows = causal_lm(family), prompts(5, 23, 1, 11)
    ours = attnfuse.hf.enable(copy.deepcopy(model), backend=backend)
    assert batched(ours, rows) == one_by_one(model, rows)
    assert ours.config._attn_implementation == "eager"


def test_a_model_that_changes_its_cached_keys_gets_copies_of_them():
    model, rows = causal_lm("mistral"), prompts(5, 23, 11)
    ours = attnfuse.hf.enable(copy.deepcopy(model), backend="attnfuse_eager")

    class Copying:
        def __init__(self, cache):
            self.cache = cache

        def update(self, *args, **kwargs):
            return [part.clone() for part in self.cache.update(*args, **kwargs)]

    for layer in ours.model.layers:
        layer.self_attn.register_forward_pre_hook(
            lambda _, args, kw: (args, {**kw, "cache": Copying(kw["cache"])}), with_kwargs=True
        )
    assert batched(ours, rows) == one_by_one(model, rows)


def test_pages_are_read_in_place_and_new_batches_compile_nothing(monkeypatch):
    model = causal_lm("llama", "sdpa", num_hidden_layers=4)
    ours = attnfuse.hf.enable(copy.deepcopy(model), backend="attnfuse_eager")
    batched(ours, prompts(5, 23, 9))
    before, programs, attention = graphs_compiled(), set(), launch.attention
    monkeypatch.setattr(launch, "attention", lambda *a: programs.add(a[0]) or attention(*a))
    rows = prompts(40, 2, 7, 19, 3)
    assert batched(ours, rows, num_blocks=200) == one_by_one(model, rows)
    assert graphs_compiled() == before <= 2
    (program,) = programs
    assert "pool[" in program and "\nk = tensor" not in program


def test_a_manager_can_be_started_again():
    model, rows = causal_lm("llama", "sdpa", num_hidden_layers=1), prompts(5, 7)
    ours = attnfuse.hf.enable(copy.deepcopy(model), backend="attnfuse_eager")
    manager = ours.init_continuous_batching(**settings())
    for _ in range(2):
        manager.start()
        names = manager.add_requests(rows, max_new_tokens=STEPS)
        results = {r.request_id: r for r in (manager.get_result(timeout=600) for _ in rows)}
        manager.stop(keep_for_next_session=True)
        assert [results[name].generated_tokens for name in names] == one_by_one(model, rows)
        assert ours.config._attn_implementation == "sdpa"


def test_other_models_keep_their_own_attention():
    attnfuse.hf.enable(causal_lm("llama"))
    other, rows = causal_lm("llama", "sdpa"), prompts(5, 9)
    assert batched(other, rows) == one_by_one(other, rows)
    assert graphs_compiled() == 0


@pytest.mark.parametrize("family", ["llama", "gpt_oss", pytest.param("gemma2", marks=slow)])
def test_by_name_compiles_no_graph(family):
    model, rows = causal_lm(family, "attnfuse"), prompts(5, 23, 1, 11)
    assert batched(model, rows) == one_by_one(causal_lm(family), rows)
    assert graphs_compiled() == 0 and model.config._attn_implementation == "attnfuse"


@pytest.fixture
def llama():
    """An enabled model, some prompts, and the tokens that stock `generate` gives for them."""
    model, rows = causal_lm("llama", "sdpa", num_hidden_layers=1), prompts(5, 9, 7)
    return enabled(model), rows, one_by_one(model, rows)


def test_a_manager_outlives_one_that_it_overlapped(llama):
    model, rows, expected = llama
    with model.continuous_batching_context_manager(**settings()):
        second = model.init_continuous_batching(**settings())
        second.start()
    try:
        names = second.add_requests(rows)
        results = {r.request_id: r for r in (second.get_result(timeout=600) for _ in rows)}
    finally:
        second.stop()
    assert [results[name].generated_tokens for name in names] == expected


def test_threads_batch_and_generate_on_one_model(llama):
    model, rows, expected = llama
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(job, model, rows) for job in (batched, one_by_one, batched)]
    assert [job.result() for job in jobs] == [expected] * 3


def test_no_manager_changes_the_model(llama):
    model, rows, expected = llama
    model = attnfuse.hf.disable(model)
    unstarted = attnfuse.hf.enable(model).init_continuous_batching(**settings())
    unstarted.stop()
    unstarted.destroy()
    with model.continuous_batching_context_manager(**settings()) as manager, manager.pause():
        assert model.config._attn_implementation == "sdpa"
        snapshot = copy.deepcopy(model)
    for each in (model, snapshot):
        assert one_by_one(attnfuse.hf.disable(each), rows) == expected


def test_each_tower_keeps_its_attention():
    model = enabled(
        gemma3_with_vision({"": "sdpa", "text_config": "sdpa", "vision_config": "eager"})
    )
    batched(model, prompts(5))
    assert model.config.vision_config._attn_implementation == "eager"
    assert model.config.text_config._attn_implementation == "sdpa"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("starts_enabled", [True, False])
def test_a_kept_manager_survives_a_switch(attention, starts_enabled):
    model, rows = causal_lm("llama", attention, num_hidden_layers=1), prompts(5, 9)
    expected = one_by_one(model, rows)
    for is_enabled in (starts_enabled, not starts_enabled):
        attnfuse.hf.enable(model, backend="attnfuse_eager")
        model = model if is_enabled else attnfuse.hf.disable(model)
        results = model.generate_batch(rows, **settings(), persistent_manager=True).values()
        assert [result.generated_tokens for result in results] == expected
        assert model.config._attn_implementation == attention


def test_batches_are_never_padded(llama):
    model, rows, expected = llama
    how = transformers.CompileConfig(backend="eager", mode=None, dynamic=True)
    assert batched(model, rows, varlen_compile_config=how) == expected
    asked = settings(varlen_compile_config=how, q_padding_interval_size=8)
    with model.continuous_batching_context_manager(**asked) as manager:
        assert not manager.batch_processor.model_runner.pad_inputs
        assert "flash" not in manager.model.config._attn_implementation


def test_attention_that_cannot_be_reached_is_refused(llama):
    model = llama[0]
    site = model.model.layers[0].self_attn
    site.forward = lambda *args, **kwargs: type(site).forward(site, *args, **kwargs)
    with pytest.raises(NotImplementedError, match="another library has replaced their `forward`"):
        model.init_continuous_batching(**settings()).warmup()
