"""In training, a model's own loss is fused as long as nobody reads the logits."""

import copy
import pickle

import pytest
import torch
import transformers
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import attnfuse.hf
from attnfuse.hf import logits
from tests.compare import assert_same, assert_same_gradients
from tests.hf.models import causal_lm
from tests.probes import largest_allocation

WORDS, TOKENS = 2000, 64


def both(family="llama"):
    model = causal_lm(family, "eager", vocab_size=WORDS).train()
    settings = {"backend": "attnfuse_eager", "options": {"blocks_from": 2**16}}
    return attnfuse.hf.enable(copy.deepcopy(model), **settings), model


def batch():
    ids = torch.randint(WORDS, (4, TOKENS), generator=torch.Generator().manual_seed(0))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def gradients(loss, model):
    return torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("is_cast", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_loss_is_stocks_and_no_logits_are_built(family, is_cast):
    ours, stock = both(family)
    with torch.autocast("cpu", enabled=is_cast):
        found, expected = ours(**batch())["loss"], stock(**batch()).loss
        largest = largest_allocation(lambda: ours(**batch()).loss.backward())
    dtype = torch.bfloat16 if is_cast else None
    assert_same_gradients(
        [found, *gradients(found, ours)], [expected, *gradients(expected, stock)], dtype
    )
    assert largest < 4 * TOKENS * WORDS * 2
    assert "forward" not in vars(ours.lm_head)


READS = {
    "attribute": lambda out: out.logits,
    "key": lambda out: out["logits"],
    "position": lambda out: out[1],
    "dict": lambda out: {**out}["logits"],
    "values": lambda out: list(out.values())[1],
    "tree": lambda out: tree_leaves(out)[1],
    "pickle": lambda out: pickle.loads(pickle.dumps(out)).logits,
}


@pytest.mark.parametrize("how", READS)
def test_logits_that_are_read_after_a_step_are_those_of_before(how):
    ours, stock = both()
    output, expected = (model(**batch(), use_cache=False) for model in (ours, stock))
    with torch.no_grad():
        ours.lm_head.weight.zero_()
        found = READS[how](output)
    assert type(found) is torch.Tensor and type(output) is type(expected)
    assert_same(found, expected.logits)


def test_logits_that_are_read_have_their_gradient_and_are_built_from_then_on():
    ours, stock = both()
    losses = [
        (out := model(**batch())).loss + out.logits.square().mean() for model in (ours, stock)
    ]
    assert_same_gradients(*map(gradients, losses, (ours, stock)))
    assert largest_allocation(lambda: ours(**batch())) >= 4 * TOKENS * WORDS * 4


def hooked(model, output, loss):
    output.logits.retain_grad()
    output.logits.register_hook(lambda gradient: 3 * gradient)
    loss.backward()
    return [output.logits.grad, *(weight.grad for weight in model.parameters())]


def edited(model, output, loss):
    output.logits.mul_(2)
    return gradients(loss + output.logits.square().mean(), model)


def penalised(model, output, loss):
    (slope,) = torch.autograd.grad(loss, output.logits, create_graph=True)
    return [slope, *torch.autograd.grad(slope.square().sum(), model.lm_head.weight)]


def read_in_a_checkpoint(model, output, loss):
    more = checkpoint(lambda x: x * output.logits.square().mean(), loss, use_reentrant=False)
    return gradients(more, model)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
@pytest.mark.parametrize("use", [hooked, edited, penalised, read_in_a_checkpoint])
def test_logits_lie_on_the_path_of_a_loss_that_was_taken_before_them(family, use):
    def outcome(model):
        output = model(**batch())
        return list(use(model, output, output.loss.square()))

    assert_same_gradients(*map(outcome, both(family)))


def test_a_checkpointed_function_may_call_the_model_and_read_the_logits():
    def outcome(model):
        def loss():
            output = model(**batch(), use_cache=False)
            return output.loss + output.logits.square().mean()

        return gradients(checkpoint(loss, use_reentrant=False), model)

    assert_same_gradients(*map(outcome, both()))


def test_every_call_of_a_trainer_is_fused(tmp_path, monkeypatch):
    pytest.importorskip("accelerate")
    families, pending = [], logits.pending
    monkeypatch.setattr(logits, "pending", lambda x: families.append(x) or pending(x))
    settings = {"use_cpu": True, "report_to": [], "save_strategy": "no", "max_steps": 2}
    settings |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}
    data = [{"input_ids": row, "labels": row} for row in batch()["input_ids"]]

    def trained(model):
        arguments = transformers.TrainingArguments(str(tmp_path), optim="sgd", **settings)
        transformers.Trainer(model, arguments, train_dataset=data).train()
        return list(model.parameters())

    assert_same_gradients(*map(trained, both()))
    assert len(families) == 4 and all(family.deferred for family in families)
