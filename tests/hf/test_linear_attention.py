"""After `enable`, the gated delta rule runs on attnfuse's kernel, and not on the fallback."""

import copy

import pytest
import torch
import transformers

import attnfuse.hf
from tests.compare import assert_same, assert_same_gradients
from tests.probes import ops_run

pytestmark = pytest.mark.skipif(
    not transformers.__version__.startswith("5.27"), reason="earlier ones call it in another way"
)


@pytest.fixture
def models():
    config = transformers.Qwen3NextConfig(
        vocab_size=99,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        layer_types=["linear_attention", "full_attention"],
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=16,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=8,
        linear_value_head_dim=8,
        mlp_only_layers=[0, 1],
        initializer_range=0.3,
    )
    stock = transformers.Qwen3NextForCausalLM(config).eval()
    return attnfuse.hf.enable(copy.deepcopy(stock), backend="attnfuse_eager"), stock


def test_it_generates_stocks_tokens(models):
    ids = torch.randint(99, (2, 70))
    given = {"attention_mask": torch.arange(70) >= torch.tensor([[0], [9]]), "max_new_tokens": 5}
    given |= {"output_logits": True, "return_dict_in_generate": True, "do_sample": False}
    found, expected = (model.generate(ids, **given) for model in models)
    assert torch.equal(found.sequences, expected.sequences)
    assert_same_gradients(found.logits, expected.logits)


def test_only_an_enabled_model_takes_the_kernel(models):
    ids, results, counts = torch.randint(99, (1, 20)), [], []
    for model in models:
        with torch.no_grad():
            results.append(model(ids).logits)
            with ops_run() as names:
                model(ids)
        counts.append(names["attnfuse::linear_attention"])
    assert_same(*results)
    assert counts == [2, 0]


def test_it_trains(models):
    ids = torch.randint(99, (2, 20))
    losses = [model.train()(ids, labels=ids, use_cache=False).loss for model in models]
    both = (torch.autograd.grad(x, list(m.parameters())) for x, m in zip(losses, models))
    assert_same_gradients(*both)
