"""An enabled model is freed, copied and named as any other."""

import copy
import gc
import inspect
import weakref

import pytest
import torch
import transformers

import attnfuse.hf
from tests.hf.models import causal_lm, enabled, generate, prompts

slow = pytest.mark.slow
IDS = torch.tensor(prompts(9))


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


def leave_unused(model):
    pass


def reply(model):
    generate(model, prompts(5, 3), 4)


def train(model):
    model(IDS, labels=IDS).loss.backward()


@pytest.mark.parametrize(
    "family, attention, backend, use",
    [
        ("llama", "sdpa", "attnfuse", leave_unused),
        ("llama", "sdpa", "attnfuse_eager", reply),
        ("llama", "attnfuse", None, reply),
        pytest.param("llama", "attnfuse", None, train, marks=slow),
        pytest.param("llama", "attnfuse", "attnfuse", reply, marks=slow),
        pytest.param("llama", "sdpa", "attnfuse", train, marks=slow),
        pytest.param("bloom", "eager", "attnfuse_eager", reply, marks=slow),
    ],
)
def test_del_frees_the_weights_at_once(family, attention, backend, use, no_collector):
    model = causal_lm(family, attention)
    if backend:
        attnfuse.hf.enable(model, backend=backend)
    use(model)
    weights = [weakref.ref(weight.untyped_storage()) for weight in model.parameters()]
    del model
    assert [weight() for weight in weights] == [None] * len(weights)


@torch.no_grad()
def test_a_shallow_copy_runs_itself():
    def logits(model):
        other = copy.copy(model)
        torch.manual_seed(1)
        other._modules = dict(model._modules, lm_head=torch.nn.Linear(64, 128))
        return other(IDS).logits, model(IDS).logits

    model = causal_lm("llama", num_hidden_layers=1)
    torch.testing.assert_close(logits(enabled(model)), logits(model), rtol=1e-4, atol=1e-4)


def test_a_copy_of_a_block_leaves_the_model_behind():
    model, copied = enabled(causal_lm("llama")), {}
    copy.deepcopy(model.model.layers[0], copied)
    assert id(model.model.layers[0].mlp) in copied
    assert not any(id(other) in copied for other in (model, model.model, model.model.layers[1]))


def test_it_keeps_its_name_and_signatures():
    model = causal_lm("llama")
    ours = enabled(model)
    assert repr(ours) == repr(model) and str(type(ours)) == str(type(model))
    assert isinstance(ours, transformers.LlamaForCausalLM)
    for name in ("forward", "generate"):
        assert inspect.signature(getattr(ours, name)) == inspect.signature(getattr(model, name))


@torch.no_grad()
def test_a_new_model_of_its_class_is_not_enabled():
    model = causal_lm("llama")
    other = type(enabled(model))(model.config).eval()
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(IDS).logits, model(IDS).logits)
