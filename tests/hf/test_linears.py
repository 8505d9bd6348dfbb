import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F

from attnfuse.compat import onednn
from attnfuse.hf import linears
from tests.hf.models import causal_lm, enabled, generate, prompts
from tests.probes import ops_run

WIDE = {"hidden_size": 256, "intermediate_size": 258, "head_dim": 64, "vocab_size": 300}
WIDE |= {"num_hidden_layers": 1, "tie_word_embeddings": True, "initializer_range": 0.05}
ALWAYS = ((1, 1),)


@pytest.mark.parametrize("shape", [(0, 300), (1, 1, 300), (2, 7, 300), (200, 300)])
@pytest.mark.parametrize("thresholds", [(), ALWAYS])
def test_either_choice_gives_the_product(shape, thresholds, monkeypatch):
    monkeypatch.setattr(linears, "thresholds", lambda: thresholds)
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
        assert ours(ids).logits.dtype == torch.bfloat16


def test_the_choice_follows_the_table_alone(monkeypatch):
    monkeypatch.setattr(linears, "thresholds", lambda: ((3, 2**21), (1, 2**23)))
    monkeypatch.setattr(onednn, "onednn_linear", lambda *operands: None)
    for rows, outputs, is_onednn in ((2, 2048, 0), (3, 512, 0), (4, 512, 1), (1, 8192, 1)):
        found = linears.fastest(torch.ones(rows, 1024), torch.ones(outputs, 1024), None)
        assert (found is None) == is_onednn


@torch.no_grad()
def test_the_output_layer_is_served_and_is_plain_between_calls(monkeypatch):
    monkeypatch.setattr(linears, "thresholds", lambda: ALWAYS)
    ours, ids = enabled(causal_lm("llama", "sdpa", **WIDE)), torch.tensor(prompts(6))
    ours(ids)
    with ops_run() as names:
        ours(ids)
    assert names["mkldnn::_linear_pointwise"] == 1
    assert type(ours.lm_head) is torch.nn.Linear and "forward" not in vars(ours.lm_head)


@torch.no_grad()
def test_tangents_are_kept(monkeypatch):
    def tangent(model):
        x = model.model.embed_tokens(torch.tensor(prompts(6)))
        model(inputs_embeds=x)  # a graph with no tangents must not be used again
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x).cumsum(1).sin())
            return forward_ad.unpack_dual(model(inputs_embeds=dual).logits).tangent

    monkeypatch.setattr(linears, "thresholds", lambda: ALWAYS)
    model = causal_lm("llama", **WIDE)
    with pytest.warns(RuntimeWarning, match="uncompiled, as it is under forward-mode AD"):
        torch.testing.assert_close(tangent(enabled(model)), tangent(model))
