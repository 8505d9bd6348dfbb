import copy

import pytest
import torch
from transformers import ContinuousBatchingConfig, GenerationConfig

import attnfuse
from attnfuse import launch
from tests.hf.models import causal_lm, prompts
from tests.probes import graphs_compiled

STEPS = 14
slow = pytest.mark.slow


def settings(**changes):
    """Small steps, so that prompts come in chunks beside other requests' decoding."""
    sizes = {"page_size": 4, "num_blocks": 128, "max_batch_tokens": 16} | changes
    return {
        "generation_config": GenerationConfig(max_new_tokens=STEPS, eos_token_id=-1),
        "continuous_batching_config": ContinuousBatchingConfig(**sizes),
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
        ("gemma2", "attnfuse"),
        ("gpt_oss", "attnfuse_eager"),
        ("deepseek_v3", "attnfuse_eager"),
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
    model = causal_lm("llama", "sdpa")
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


def test_a_plain_call_is_refused_while_a_manager_holds_the_model():
    model = attnfuse.hf.enable(causal_lm("llama"))
    model.init_continuous_batching(**settings())
    with pytest.raises(RuntimeError, match="stop the model's continuous batching manager"):
        model(torch.tensor([[3, 4]]))
