"""By name, a call that stock runs fused stays on SDPA unless our kernel is known to be faster."""

import copy
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import attnfuse.hf
from attnfuse.hf import attention, direct, linears
from attnfuse.hf.substitute import Substitution
from attnfuse.runtime import lowerings
from tests.hf.models import CACHE, causal_lm, enabled, generate, left_padded, prompts, t5
from tests.probes import fused, ops_run

slow = pytest.mark.slow
MATH = "aten::_scaled_dot_product_attention_math"
CALLS = {
    "unpadded": ("llama", {}, (9, 9), "dynamic"),
    "padded": ("llama", {}, (9, 5), "dynamic"),
    "static": ("llama", {}, (9, 9), "static"),
    "inside its window": ("mistral", {"sliding_window": 4096}, (9, 9), "dynamic"),
    "beyond its window": ("mistral", {}, (12, 12), "dynamic"),
    "wide groups": ("llama", {"head_dim": 512}, (9, 9), "dynamic"),
}


@pytest.fixture
def as_on_a_gpu(default_preference, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_PREFER", "pytorch")


@pytest.fixture
def no_kernels(monkeypatch):
    monkeypatch.setattr(lowerings, "_obstacle", lambda name, device: "there is no Triton")


def sdpa_calls(call):
    """The result, and for each call whether it has a mask, is causal and has groups."""
    seen, stock = [], F.scaled_dot_product_attention

    def watched(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, **more):
        seen.append((attn_mask is not None, is_causal, more.get("enable_gqa", False)))
        return stock(q, k, v, attn_mask, dropout_p, is_causal, **more)

    with mock.patch.object(F, "scaled_dot_product_attention", watched):
        return call(), seen


@pytest.mark.parametrize("name", CALLS)
def test_sdpa_is_asked_for_no_more_than_stock_asks(name, as_on_a_gpu):
    family, changes, lengths, cache = CALLS[name]

    def reply(implementation):
        model = causal_lm(family, implementation, **changes)
        return sdpa_calls(lambda: generate(model, prompts(*lengths), 3, cache_implementation=cache))

    with ops_run() as names:
        found, calls = reply("attnfuse")
    expected, stock_calls = reply("sdpa")
    assert torch.equal(found, expected) and fused(names) == names[MATH] == 0
    for (has_mask, _, has_groups), (stock_has_mask, _, _) in zip(calls, stock_calls, strict=True):
        assert has_mask <= stock_has_mask
        assert not (has_groups and (has_mask or name == "wide groups"))


@pytest.mark.parametrize(
    "name", [n if n in ("unpadded", "padded") else pytest.param(n, marks=slow) for n in CALLS]
)
def test_the_same_after_enable(name, default_preference):
    family, changes, lengths, cache = CALLS[name]
    ours = causal_lm(family, "attnfuse", **changes)
    rows, options = prompts(*lengths), {"cache_implementation": cache}
    with mock.patch.dict(os.environ, ATTNFUSE_PREFER="pytorch"):
        ours = enabled(ours)
        generate(ours, rows, 3, **options)
        with ops_run() as names:
            found = generate(ours, rows, 3, **options)
    assert torch.equal(found, generate(causal_lm(family, **changes), rows, 3, **options))
    assert fused(names) == names[MATH] == 0 and names["aten::scaled_dot_product_attention"] == 6


def test_padded_training_and_a_position_bias(as_on_a_gpu):
    inputs = left_padded(prompts(9, 5))
    with ops_run() as names:
        causal_lm("llama", "attnfuse").train()(**inputs).logits.sum().backward()
        found = generate(t5("attnfuse"), inputs, 3)
    assert fused(names) == names[MATH] == 0 and torch.equal(found, generate(t5(), inputs, 3))


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("oddity", ["strided heads", "three dimensions", "learned mask"])
def test_odd_arguments_never_reach_the_math_kernel(oddity, has_gradients, as_on_a_gpu):
    q, k, v = torch.randn(3, 2, 2, 9, 9)
    mask = torch.randn((2, 9, 9) if oddity == "three dimensions" else (2, 2, 9, 9))
    mask.requires_grad_(oddity == "learned mask")
    if oddity == "strided heads":
        q, k, v, mask = q.mT, k.mT, v.mT, mask.mT
    with torch.set_grad_enabled(has_gradients), ops_run() as names:
        found, _ = attention.attend(torch.nn.Module(), q, k, v, mask)
    assert names[MATH] == 0 and fused(names) == (has_gradients and mask.requires_grad)
    torch.testing.assert_close(found.transpose(1, 2), (q @ k.mT / 3 + mask).softmax(-1) @ v)


@pytest.mark.parametrize(
    "family, instead", [("llama", "PyTorch's SDPA"), ("gemma2", "its own eager attention")]
)
def test_with_no_kernels_the_reference_never_runs(family, instead, no_kernels, monkeypatch):
    monkeypatch.setenv("ATTNFUSE_PREFER", "attnfuse")
    rows, options = prompts(9, 5), {"cache_implementation": "static"}
    warning = f"{instead}, as there is no Triton"
    with pytest.warns(RuntimeWarning, match=warning) as caught, ops_run() as names:
        found = generate(causal_lm(family, "attnfuse"), rows, 3, **options)
    assert not [name for name in names if name.startswith("attnfuse::")]
    assert sum("attnfuse" in str(each.message) for each in caught) == 1
    assert torch.equal(found, generate(causal_lm(family), rows, 3, **options))


@slow
def test_with_no_compiler_it_runs_on_sdpa(tmp_path):
    script = (
        "from tests.hf.models import *; generate(causal_lm('llama', 'attnfuse'), prompts(9, 5))"
    )
    variables = {"CXX": "no-such-compiler", "ATTNFUSE_CACHE_DIR": str(tmp_path)}
    variables |= {"ATTNFUSE_PREFER": "attnfuse"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=os.environ | variables, capture_output=True, text=True
    )
    assert done.returncode == 0 and "runs on PyTorch's SDPA" in done.stderr
    assert "reference" not in done.stderr


@torch.no_grad()
def test_a_short_prompt_with_no_faster_linear_layers_runs_as_stock(monkeypatch):
    monkeypatch.delenv("ATTNFUSE_PREFER", raising=False)
    monkeypatch.setattr(linears, "can_gain", lambda hidden: False)
    model, ids = causal_lm("llama", "sdpa"), torch.tensor(prompts(9))

    def substitutions(ours, tokens=ids, **more):
        with mock.patch.object(
            Substitution, "run", autospec=True, side_effect=Substitution.run
        ) as run:
            ours(tokens, **more)
        return run.call_count

    def lenient(model, **options):
        return attnfuse.hf.enable(copy.deepcopy(model), options=options)

    ours, layers = lenient(model), model.config.num_hidden_layers
    assert substitutions(ours) == 0 and torch.equal(ours(ids).logits, model(ids).logits)
    assert substitutions(ours, ids[:, :1], **{CACHE: model(ids)[CACHE]}) == layers
    assert substitutions(lenient(causal_lm("llama", "eager"))) == layers
    assert substitutions(lenient(model, prefer="attnfuse")) == layers
    assert substitutions(lenient(model, strict=True)) == layers
    with pytest.warns(RuntimeWarning, match="do not take torch.float64"):
        lenient(copy.deepcopy(model).double())(ids)
    monkeypatch.setattr(direct, "_SHORT_ATTENTION", 9 * 9 * model.config.hidden_size)
    assert substitutions(ours) == layers
