import pytest
import torch
import torch.nn.functional as F

from attnfuse.compat import onednn
from attnfuse.hf import linears
from tests.hf.models import causal_lm, enabled, generate, prompts
from tests.probes import ops_run

WIDE = {"hidden_size": 256, "intermediate_size": 258, "head_dim": 64, "vocab_size": 300}
WIDE |= {"num_hidden_layers": 1, "tie_word_embeddings": True, "initializer_range": 0.05}


@pytest.mark.parametrize("shape", [(0, 300), (1, 1, 300), (2, 7, 300), (200, 300)])
@pytest.mark.parametrize("winner", [F.linear, onednn.onednn_linear])
def test_either_winner_gives_the_product(shape, winner, monkeypatch):
    monkeypatch.setattr(linears, "_winners", {})
    monkeypatch.setattr(linears, "_race", lambda rows, weight: winner)
    x, weight, bias = (
        torch.randn(shape[::-1]).permute(*range(len(shape))[::-1]),
        torch.randn(250, 300),
        torch.randn(250),
    )
    exact = F.linear(x.double(), weight.double(), bias.double())
    found = linears.linear(x, weight, bias)
    torch.testing.assert_close(found.double(), exact, rtol=1e-4, atol=1e-4)
    assert found.is_contiguous()


@pytest.mark.parametrize(
    "backend", ["attnfuse_eager", pytest.param("attnfuse", marks=pytest.mark.slow)]
)
def test_weights_are_never_copied_so_any_change_is_seen(backend):
    model, rows = causal_lm("llama", "sdpa", **WIDE, mlp_bias=True), prompts(6)
    ours, results = enabled(model, backend), []
    for _ in range(2):
        found, expected = (
            generate(each, rows, 4, output_logits=True, return_dict_in_generate=True).logits
            for each in (ours, model)
        )
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
        results.append(found[0])
        for weight in (*ours.parameters(), *model.parameters()):
            weight.data += 0.01  # as PEFT merges, unseen by the version counter
    assert not torch.allclose(*results)
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    with ops_run() as names:
        generate(ours, rows, 2)
    assert names["attnfuse::linear"] == (5 if backend == "attnfuse" else 10)


def test_training_and_autocast_keep_pytorchs_own():
    ours, ids = enabled(causal_lm("llama", "sdpa", **WIDE)), torch.tensor(prompts(6))
    ours(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in ours.parameters())
    with torch.no_grad(), torch.autocast("cpu"):
        assert ours.lm_head(torch.ones(1, 256)).dtype == torch.bfloat16
