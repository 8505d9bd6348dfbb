"""Pretrained models from the Hugging Face hub."""

import copy

import pytest
import torch
from transformers import AutoTokenizer

import attnfuse
from attnfuse.hf import loading
from tests.hf.test_batching import STEPS, batched

pytestmark = pytest.mark.slow
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.parametrize(
    "name, sites",
    [
        ("google-t5/t5-small", 18),
        ("google-bert/bert-base-uncased", 12),
        ("openai/whisper-tiny", 12),
        ("google/vit-base-patch16-224", 12),
    ],
)
@torch.no_grad()
def test_every_site_fuses_and_gives_eagers_output(name, sites):
    model = loading.load(name, "eager", "float32", "cpu")
    inputs = loading.example_inputs(model, batch=1, length=150)
    report = attnfuse.explain(model)(**inputs)
    assert report.headline.startswith(f"{sites} of {sites} ")
    torch.testing.assert_close(report.output[0], model(**inputs)[0], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("cache", ["dynamic", "static", "paged"])
@pytest.mark.parametrize("name", [SMOLLM, "openai-community/gpt2"])
def test_greedy_tokens_equal_eagers(name, cache):
    model = loading.load(name, "eager", "float32", "cpu")
    ours = attnfuse.hf.enable(copy.deepcopy(model), backend="attnfuse_eager")
    ids = AutoTokenizer.from_pretrained(name)("The three longest rivers in the world are").input_ids
    options = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": -1}
    expected = model.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()
    if cache == "paged":
        assert batched(ours, [ids]) == [expected]
    else:
        found = ours.generate(torch.tensor([ids]), cache_implementation=cache, **options)
        assert found[0, len(ids) :].tolist() == expected
