"""Checkpointing, PEFT, `Trainer`, `pipeline` and `save_pretrained`."""

import copy
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

import attnfuse
from tests.hf.models import causal_lm, enabled, generate, prompts
from tests.probes import fused, graphs_compiled, ops_run

slow = pytest.mark.slow
IDS = torch.tensor(prompts(9, 9))


def assert_same_gradients(ours, model):
    for found, expected in zip(ours.parameters(), model.parameters()):
        torch.testing.assert_close(found.grad, expected.grad, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "backend, attention, reentrant",
    [
        ("attnfuse_eager", "sdpa", False),
        (None, "attnfuse", True),
        pytest.param(None, "attnfuse", False, marks=slow),
        pytest.param("attnfuse", "sdpa", False, marks=slow),
        pytest.param("attnfuse", "attnfuse", True, marks=slow),
    ],
)
def test_checkpointed_layers_are_fused(backend, attention, reentrant):
    model, ours = (causal_lm("llama", a, num_hidden_layers=3).train() for a in ("eager", attention))
    ours = enabled(ours, backend) if backend else ours
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for each in (ours, model):
        each(IDS, labels=IDS).loss.backward()
    assert_same_gradients(ours, model)
    with ops_run() as names:
        ours(IDS, labels=IDS).loss.backward()
    assert fused(names) == 2 * 3 and names["attnfuse::site_gradients"] == 3
    assert graphs_compiled() <= 2


@slow
def test_a_block_with_a_hook_of_accelerate_is_still_checkpointed():
    from accelerate import hooks

    model = causal_lm("llama", "sdpa", num_hidden_layers=1).train()
    hooks.add_hook_to_module(model.model.layers[0], hooks.ModelHook())
    ours = enabled(model)
    ours.gradient_checkpointing_enable({"use_reentrant": False})
    ours(IDS, labels=IDS).loss.backward()
    with ops_run() as names:
        ours(IDS, labels=IDS).loss.backward()
    assert fused(names) == 2


@pytest.mark.parametrize("is_wrapped_first", [False, pytest.param(True, marks=slow)])
def test_lora(is_wrapped_first):
    import peft

    def adapted(model):
        torch.manual_seed(5)
        modules = ["q_proj", "v_proj"]
        config = peft.LoraConfig("CAUSAL_LM", target_modules=modules, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    base = causal_lm("llama", "sdpa")
    model = adapted(copy.deepcopy(base))
    ours = enabled(model) if is_wrapped_first else adapted(enabled(base))
    for each in (ours, model):
        each(input_ids=IDS, labels=IDS).loss.backward()
    assert_same_gradients(ours, model)
    with ops_run() as names:
        ours(input_ids=IDS, labels=IDS)
    assert fused(names) == 2
    if is_wrapped_first:
        rows = prompts(5, 3)
        assert torch.equal(generate(ours, rows), generate(model, rows))
        with ours.disable_adapter():
            assert torch.equal(generate(ours, rows), generate(base, rows))
        assert torch.equal(generate(ours.merge_and_unload(), rows), generate(model, rows))


@slow
def test_trainer_follows_stock_and_saves_an_ordinary_model(tmp_path):
    data = [{"input_ids": row, "labels": row, "unused": 0} for row in prompts(*[9] * 8)]
    model, losses = causal_lm("llama", "sdpa"), []
    ours = enabled(model)
    for each in (model, ours):
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_checkpointing=True,
            report_to=[],
            use_cpu=True,
        )
        losses.append(
            transformers.Trainer(each, arguments, train_dataset=data).train().training_loss
        )
    assert losses[1] == pytest.approx(losses[0], rel=1e-4) and graphs_compiled() > 0
    ours.save_pretrained(tmp_path / "saved")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    torch.testing.assert_close(loaded.state_dict(), ours.state_dict(), rtol=0, atol=0)


def test_pipeline():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(128)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.model_input_names = ["input_ids", "attention_mask"]
    model = causal_lm("llama", "sdpa")
    write = transformers.pipeline("text-generation", model=model, tokenizer=tokenizer, device="cpu")
    expected = write("5 60 7", max_new_tokens=6, do_sample=False)
    attnfuse.hf.enable(model, backend="attnfuse_eager")
    assert write("5 60 7", max_new_tokens=6, do_sample=False) == expected
    with ops_run() as names:
        write("5 60 7", max_new_tokens=6, do_sample=False)
    assert fused(names) == 2 * 6


def test_attention_weights_can_be_differentiated_by():
    def attributions(model):
        output = model(torch.tensor([[5, 6, 7]]), output_attentions=True, use_cache=False)
        return torch.autograd.grad(output.logits[0, -1, 3], output.attentions)

    model = causal_lm("llama")
    with pytest.warns(RuntimeWarning, match="weights are asked for with gradients on"):
        found = attributions(attnfuse.hf.enable(copy.deepcopy(model)))
    torch.testing.assert_close(found, attributions(model))


@pytest.mark.filterwarnings("ignore:.*backward hook", "ignore:For backward hooks")
def test_a_hook_on_all_modules_that_comes_after_compiling():
    def layers_seen(each, kind):
        seen = []
        register = getattr(torch.nn.modules.module, f"register_module_{kind}_hook")
        with register(lambda module, *rest: seen.append(type(module).__name__)):
            each(IDS).logits.sum().backward()
        return seen

    model = causal_lm("llama", num_hidden_layers=1).train()
    ours = enabled(model)
    ours(IDS).logits.sum().backward()
    with pytest.warns(RuntimeWarning, match="a hook is registered for all modules") as caught:
        for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
            assert layers_seen(ours, kind) == layers_seen(model, kind)
    assert sum("attnfuse" in str(warning.message) for warning in caught) == 1


@pytest.mark.parametrize("is_hooked_first", [True, pytest.param(False, marks=slow)])
@torch.no_grad()
def test_the_hooks_of_accelerate(is_hooked_first):
    from accelerate import hooks

    class Doubling(hooks.ModelHook):
        def post_forward(self, module, output):
            return output * 2 if isinstance(output, torch.Tensor) else output

    def hooked(model):
        for module in (model, model.model.layers[1], model.lm_head):
            hooks.add_hook_to_module(module, Doubling())
        return model

    model, plain = hooked(causal_lm("llama")), causal_lm("llama")
    ours = enabled(model) if is_hooked_first else hooked(enabled(plain))
    torch.testing.assert_close(ours(IDS).logits, model(IDS).logits, rtol=1e-4, atol=1e-4)
    with ops_run() as names:
        ours(IDS)
    assert fused(names) == 2
    assert torch.equal(attnfuse.hf.disable(ours)(IDS).logits, model(IDS).logits)
    hooks.remove_hook_from_module(ours, recurse=True)
    assert torch.equal(ours(IDS).logits, plain(IDS).logits)


@pytest.mark.skipif(transformers.__version__ != "5.27.1", reason="the file holds its classes")
@pytest.mark.parametrize("name", ["enabled-0.1.pt", "enabled-blocks.pt"])
@torch.no_grad()
def test_a_model_that_an_earlier_release_enabled_and_pickled(name):
    ours = torch.load(Path(__file__).parents[1] / "stored" / name, weights_only=False)
    model, ids = attnfuse.hf.disable(copy.deepcopy(ours)), torch.tensor([[1, 3, 4, 7]])
    methods = {"forward", "generate", "get_compiled_call", "init_continuous_batching"}
    assert not any(methods & set(vars(module)) for module in ours.modules())
    assert type(model) is transformers.LlamaForCausalLM and type(ours.lm_head) is torch.nn.Linear
    torch.testing.assert_close(ours(ids).logits, model(ids).logits)
    with ops_run() as names:
        ours(ids)
    assert fused(names) == 1
