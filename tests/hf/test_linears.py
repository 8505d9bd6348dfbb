import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
import transformers

from attnfuse.hf import linears
from tests.compare import assert_same
from tests.hf.models import causal_lm, enabled, generate, prompts, with_graphs
from tests.probes import ops_run

WIDE = {"hidden_size": 256, "intermediate_size": 258, "head_dim": 64, "vocab_size": 300}
WIDE |= {"num_hidden_layers": 1, "tie_word_embeddings": True, "initializer_range": 0.05}


@pytest.mark.parametrize("backend", [None, pytest.param("attnfuse", marks=pytest.mark.slow)])
def test_weights_are_never_copied_so_any_change_is_seen(backend):
    model, rows = causal_lm("llama", "sdpa", **WIDE, mlp_bias=True), prompts(6)
    ours, results = with_graphs(model, backend) if backend else enabled(model), []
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
    # In each of two calls: q, k and v; o; gate and up; down; the output layer.
    counts = names["attnfuse::linears"], names["attnfuse::linear"]
    assert counts == ((2, 2 * 4) if backend else (0, 2 * 6))  # k and v are small


def test_training_and_autocast_keep_pytorchs_own():
    ours, ids = enabled(causal_lm("llama", "sdpa", **WIDE)), torch.tensor(prompts(6))
    ours(ids, labels=ids).loss.backward()
    assert all(weight.grad.any() for weight in ours.parameters())
    with torch.no_grad(), torch.autocast("cpu"):
        assert ours(ids).logits.dtype == torch.bfloat16


@torch.no_grad()
def test_the_output_layer_is_served_and_is_plain_between_calls():
    ours, ids = enabled(causal_lm("llama", "sdpa", **WIDE)), torch.tensor(prompts(6))
    ours(ids)
    with ops_run() as names:
        ours(ids)
    assert (names["attnfuse::linear"], names["aten::linear"]) == (6, 2)  # k and v are small
    assert type(ours.lm_head) is torch.nn.Linear and "forward" not in vars(ours.lm_head)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("prepare", [enabled, pytest.param(with_graphs, marks=pytest.mark.slow)])
def test_weights_with_a_line_for_each_input_are_served(dtype, prepare):
    sizes = {"n_embd": 256, "n_layer": 1, "n_head": 4, "vocab_size": 300}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).to(dtype).eval(), torch.tensor(prompts(6))
    ours = prepare(model)
    assert_same(ours(ids).logits, model(ids).logits)
    with ops_run() as names:
        ours(ids)
    assert names["attnfuse::linear"] == 4 + 1 and not names["aten::addmm"]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_layers_do_not_share_an_input_that_is_written_between_them(mode):
    def function(x, a, b):
        x = x + 1
        before = F.linear(x, a)
        x[0].mul_(2)
        return before, F.linear(x, b), F.linear(before, a), F.linear(before, b)

    def backend(module, inputs):
        linears.rewrite(module)
        return module.forward

    with mode():
        args = torch.randn(2, 256), *torch.randn(2, 256, 256) / 16
        compiled = torch.compile(function, backend=backend)
        assert_same(compiled(*args), function(*args))
        with ops_run() as names:
            compiled(*args)
    # An inference tensor has no version, so nothing shows that it is never written.
    counts = (2, 1) if mode is torch.no_grad else (4, 0)
    assert (names["attnfuse::linear"], names["attnfuse::linears"]) == counts


@torch.no_grad()
def test_tangents_are_kept():
    def tangent(model):
        x = model.model.embed_tokens(torch.tensor(prompts(6)))
        model(inputs_embeds=x)  # a graph with no tangents must not be used again
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(x, torch.ones_like(x).cumsum(1).sin())
            return forward_ad.unpack_dual(model(inputs_embeds=dual).logits).tangent

    model = causal_lm("llama", **WIDE)
    with pytest.warns(RuntimeWarning, match="uncompiled, as it is under forward-mode AD"):
        torch.testing.assert_close(tangent(enabled(model)), tangent(model))
