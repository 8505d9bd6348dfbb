"""`torch.func`, forward mode, tracing and compiling, around a model that uses attnfuse."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad

import attnfuse
from tests.hf.models import causal_lm, enabled, left_padded, prompts
from tests.probes import fused, graphs_compiled, ops_run

slow = pytest.mark.slow
KEEP = (torch.arange(7) < torch.tensor([[7], [5]])).long()


def forward_mode(f, x):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "forward mode": forward_mode,
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).square().mean())(x),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, x.flip(1)])),
    "jacrev": lambda f, x: torch.func.jacrev(lambda x: f(x)[:, 3, :2])(x),
}
if hasattr(torch.jit, "trace"):  # until torch 2.16
    TRANSFORMS["trace"] = lambda f, x: torch.jit.trace(f, x, check_trace=False)(x.flip(1))


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("prepare", [lambda model: model, enabled], ids=["by name", "enabled"])
def test_a_transform_gives_eagers_result_and_warns_once(name, family, prepare, preference):
    def result(model):
        model.requires_grad_(False)
        x = model.model.embed_tokens(torch.tensor(prompts(7, 7)))
        return TRANSFORMS[name](
            lambda x: model(inputs_embeds=x, attention_mask=KEEP, use_cache=False).logits, x
        )

    with pytest.warns(RuntimeWarning, match="attnfuse") as caught:
        found = result(prepare(causal_lm(family, "attnfuse")))
    assert sum("own eager attention" in str(warning.message) for warning in caught) == 1
    torch.testing.assert_close(found, result(causal_lm(family)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["eager", pytest.param("inductor", marks=slow)])
@pytest.mark.parametrize("lengths", [(9, 9), (9, 5)])
@torch.no_grad()
def test_each_block_can_be_compiled(backend, lengths, preference):
    ours, inputs = causal_lm("llama", "attnfuse"), left_padded(prompts(*lengths))
    for block in ours.model.layers:
        block.compile(backend=backend, fullgraph=True)
    ours(**inputs, use_cache=False)
    with ops_run() as names:
        found = ours(**inputs, use_cache=False).logits
    real, expected = inputs["attention_mask"].bool(), causal_lm("llama")(**inputs).logits
    torch.testing.assert_close(found[real], expected[real], rtol=1e-4, atol=1e-4)
    assert fused(names) == 2 * (preference == "attnfuse") and graphs_compiled() == 1


@slow
@torch.no_grad()
def test_a_compiled_block_may_compute_on_its_mask(preference):
    ours, ids = causal_lm("bloom", "attnfuse"), torch.tensor(prompts(9, 9))
    for block in ours.transformer.h:
        block.compile(backend="aot_eager")
    torch.testing.assert_close(ours(ids).logits, causal_lm("bloom")(ids).logits)


@torch.no_grad()
def test_an_export_with_automatic_lengths_takes_a_long_prompt(preference):
    model = causal_lm("llama", use_cache=False, num_hidden_layers=1)
    short, long = (torch.tensor(prompts(length)) for length in (9, 300))
    module = attnfuse.export(model, (short,), dynamic_shapes=({1: torch.export.Dim.AUTO},)).module()
    with ops_run() as names:
        found = module(long).logits
    torch.testing.assert_close(found, model(long).logits, rtol=1e-4, atol=1e-4)
    assert fused(names) + names["aten::scaled_dot_product_attention"] == 1
