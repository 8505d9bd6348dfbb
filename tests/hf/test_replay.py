"""Inside `generate`, steps are replayed, and whatever a replay cannot follow runs as in stock."""

import copy
import functools
import gc
import itertools
import random
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import attnfuse.hf
from attnfuse.hf.replay import recordings, steps
from tests.hf.models import CACHE, EachStep, causal_lm, enabled, generate, prompts
from tests.probes import graphs_compiled

STEPS = 8
FACTOR = 1.0
slow = pytest.mark.slow


@pytest.fixture
def runs(monkeypatch):
    """How many blocks each run of tapes had."""
    lengths, run = [], recordings.Recording.run

    def watched(recording, start, stop):
        lengths.append(stop - start)
        run(recording, start, stop)

    monkeypatch.setattr(recordings.Recording, "run", watched)
    return lengths


def logits(model, rows=None, steps=STEPS, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True}
    return torch.cat(generate(model, rows or prompts(5), steps, **options).logits)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def llama(**changes):
    return causal_lm("llama", "sdpa", **changes)


REPLAYED = [("llama", "sdpa"), ("llama", "eager"), ("llama", "attnfuse"), ("mistral", "sdpa")]
REPLAYED += [(name, "sdpa") for name in ("gpt2", "qwen3", "mixtral", "opt", "llama4_text", "lfm2")]
REPLAYED += [("gemma2", "eager"), ("gpt_oss", "eager")]
FEWER = {"lfm2": 1}  # of the two blocks are replayed
if transformers.__version__ < "5":  # its experts branch on data, and LFM2 has a cache of its own
    FEWER = dict.fromkeys(("lfm2", "mixtral", "gpt_oss"), 0)
OLD = pytest.mark.skipif(transformers.__version__ < "5", reason="its models differ by attention")


@pytest.mark.parametrize("family, attention", REPLAYED)
def test_it_gives_stocks_logits_and_the_same_bits_each_time(family, attention, runs, preference):
    model = causal_lm(family, attention)
    ours = enabled(model)
    for rows in (prompts(5), prompts(5, 3, 6)):
        recorded = logits(ours, rows)
        runs.clear()
        assert torch.equal(logits(ours, rows), recorded)
        assert sum(runs) == (STEPS - 1) * FEWER.get(family, 2)
        assert_close(recorded, logits(model, rows))
    assert graphs_compiled() == 0


def test_finalisers_of_unrelated_garbage_stay_out_of_a_recording(runs):
    class Garbage:
        def __init__(self):
            self.cycle = self

        def __del__(self):
            finalised.append(sys.getrecursionlimit())  # a call that no block may make
            if is_running:
                Garbage()

    model, finalised, is_running, threshold = llama(), [], True, gc.get_threshold()
    ours = enabled(model)
    gc.set_threshold(3, 2**30, 2**30)
    try:
        Garbage()
        recorded = logits(ours)
    finally:
        is_running = False
        gc.set_threshold(*threshold)
    runs.clear()
    assert torch.equal(logits(ours), recorded) and sum(runs) == (STEPS - 1) * 2
    assert len(finalised) > 100 and gc.isenabled()


@OLD
@pytest.mark.parametrize("family", ["deepseek_v3", "diffllama"])
def test_a_block_that_computes_on_cached_keys_says_why_it_is_not_replayed(
    family, runs, monkeypatch
):
    said = []
    monkeypatch.setattr(steps.logger, "info", lambda text, *args: said.append(text % args))
    model, rows = causal_lm(family, "sdpa"), prompts(5, 3)
    assert_close(logits(enabled(model), rows), logits(model, rows))
    assert not runs and any("on the cached keys" in text for text in said)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_is_one_native_call_and_runs_no_code_of_a_block(mode, runs):
    def watch(frame, event, argument):
        names.append(frame.f_code.co_name if event == "call" else None)

    ours, names = enabled(llama(num_hidden_layers=4)), []
    with mode():
        logits(ours)
        runs.clear()
        sys.setprofile(watch)
        try:
            logits(ours)
        finally:
            sys.setprofile(None)
    assert runs == [4] * (STEPS - 1) and "_again" not in names
    assert names.count("rotate_half") == 2 * 4  # in the prompt


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=slow)], ids=str
)
def test_half_precision_is_as_near_to_float32_as_stock_is(dtype, runs):
    model, rows = llama(initializer_range=0.1).to(dtype), prompts(*[5] * 8)
    forced = {"prefix_allowed_tokens_fn": lambda row, tokens: [3 + row + len(tokens)]}
    exact = logits(copy.deepcopy(model).float(), rows, 30, **forced)
    ours, stock = ((logits(x, rows, 30, **forced) - exact).norm() for x in (enabled(model), model))
    assert runs and ours <= 1.05 * stock


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "top_k": 20},
        {"num_beams": 3},
        {"repetition_penalty": 1.5, "eos_token_id": list(range(90, 110))},
        {"guidance_scale": 1.5},
        {"prefill_chunk_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_ways_to_generate(family, options, runs):
    model, rows = causal_lm(family, "sdpa"), prompts(5, 3)
    found, expected = (
        generate(x, rows, 12, return_dict_in_generate=True, **options)
        for x in (enabled(model), model)
    )
    assert torch.equal(found.sequences, expected.sequences) and sum(runs) >= 2 * 4
    for layer, its in zip(found[CACHE].layers, expected[CACHE].layers):
        assert_close(layer.keys, its.keys)
        assert layer.keys.stride() == its.keys.stride()


def test_more_rows_than_the_native_product_takes(runs):
    model, rows = llama(), prompts(*[4] * 17)
    assert_close(logits(enabled(model), rows), logits(model, rows))
    assert sum(runs) == 2 * (STEPS - 1)


def test_a_second_turn_and_a_cache_that_adds_its_layers(runs):
    def converse(model):
        cache = {CACHE: transformers.DynamicCache()}
        first = generate(model, prompts(5), STEPS, **cache)
        return logits(model, [first[0].tolist() + [7, 8]], **cache)

    model = llama()
    assert_close(converse(enabled(model)), converse(model))
    assert sum(runs) == 2 * 2 * (STEPS - 1)


def second(model):
    return model.model.layers[1]


class Doubling(nn.Module):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "a hook inside": lambda m, _: second(m).mlp.register_forward_hook(lambda m, a, y: y * 3),
    "a hook on a block": lambda m, _: m.model.layers[0].register_forward_hook(
        lambda m, a, y: y * 3
    ),
    "a hook in place": lambda m, _: second(m).register_forward_pre_hook(
        lambda m, args: args[0].data.mul_(2).sum() and None
    ),
    "an attribute": lambda m, _: setattr(second(m).self_attn, "scaling", 0.01),
    "a module": lambda m, _: setattr(second(m).mlp, "act_fn", nn.Tanh()),
    "a class": lambda m, _: setattr(second(m).mlp.act_fn, "__class__", Doubling),
    "a forward": lambda m, _: setattr(second(m).mlp, "forward", torch.sin),
    "a weight": lambda m, _: setattr(
        second(m).mlp.up_proj, "weight", nn.Parameter(torch.eye(96, 64))
    ),
    "a bias": lambda m, _: setattr(second(m).mlp.up_proj, "bias", nn.Parameter(torch.ones(96))),
    "a weight's values": lambda m, _: second(m).mlp.up_proj.weight.data.mul_(2),
    "a weight's data": lambda m, _: setattr(
        second(m).mlp.up_proj.weight, "data", torch.eye(96, 64)
    ),
    "a weight's strides": lambda m, _: setattr(
        w := second(m).self_attn.o_proj.weight, "data", w.t()
    ),
    "the order": lambda m, _: m.model.layers.insert(0, m.model.layers.pop(1)),
    "the depth": lambda m, _: setattr(m.config, "num_hidden_layers", 1),
    "a global": lambda m, patch: patch.setattr(
        sys.modules[type(m).__module__], "rotate_half", torch.neg
    ),
    "a method": lambda m, patch: patch.setattr(type(second(m).mlp), "forward", lambda self, x: x),
    "a function": lambda m, patch: patch.setattr(F, "silu", lambda x, inplace=False: x),
    "F.linear": lambda m, patch: patch.setattr(F, "linear", lambda x, w, b: 2 * x @ w.T),
    "nn.Linear": lambda m, patch: patch.setattr(
        nn.Linear, "forward", lambda s, x: 2 * x @ s.weight.T
    ),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_seen_between_two_steps_and_between_two_calls(name, monkeypatch):
    def outcome(model, step):
        with monkeypatch.context() as patch:
            before = logits(model)
            streamer = EachStep(lambda n: n == step and CHANGES[name](model, patch))
            if step is None:
                CHANGES[name](model, patch)
            changed = logits(model, streamer=streamer)
        assert not torch.allclose(changed, before)
        return torch.cat([changed, logits(model)])

    for step in (4, None):
        assert_close(outcome(enabled(llama()), step), outcome(llama(), step))


class Clock:
    time = 0

    def tick(self):
        self.time += 1
        return self.time


class Odd(nn.Module):
    """Takes the place of an activation."""

    def __init__(self, function):
        super().__init__()
        self.function, self.count, self.kept, self.counter = function, 0, [], itertools.count()
        vars(self)["clock".upper()] = Clock()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return self.function(self, x)


def counts(self, x):
    self.count += 1
    return x * self.count


def keeps(self, x):
    self.kept.append(0)
    return x * len(self.kept)


def counts_in_a_global(self, x):
    global FACTOR
    FACTOR += 0.1
    return x * FACTOR


HABITS = {
    "an attribute": counts,
    "a list": keeps,
    "a global": counts_in_a_global,
    "a buffer": lambda self, x: x * self.total.add_(0.3),
    "an iterator": lambda self, x: x * next(self.counter),
    "a branch": lambda self, x: x if x.sum() > 0 else -2 * x,
    "a list of values": lambda self, x: x * x.flatten().tolist()[0],
    "an array": lambda self, x: x * float(x.numpy().max()),
    "a new tensor": lambda self, x: x * torch.tensor([x.max()]),
    "a selection": lambda self, x: x * len(x[x > 0]) / 50,
    "noise": lambda self, x: x * torch.rand(()),
    "a computed name": lambda self, x: x * getattr(self, "clock".upper()).tick(),
    "Python's noise": lambda self, x: x * random.random(),
}


@pytest.mark.parametrize("name", HABITS)
def test_a_block_with_effects_or_branches_runs_at_each_step(name, runs, monkeypatch):
    def outcome(model):
        monkeypatch.setitem(globals(), "FACTOR", 1.0)
        random.seed(0)
        model.model.layers[1].mlp.act_fn = Odd(HABITS[name])
        return torch.cat([logits(model), logits(model)])

    assert_close(outcome(enabled(llama(num_hidden_layers=3))), outcome(llama(num_hidden_layers=3)))
    assert runs == [1, 1] * 2 * (STEPS - 1)  # the blocks around it are still replayed


def test_state_that_a_block_only_reads_is_watched(runs):
    def outcome(model):
        scale, table, vector = 1.0, {"factors": [1.0]}, torch.zeros(96)

        def at_step(step):
            nonlocal scale
            if step == 3:
                scale = 2.0
            if step == 5:
                table["factors"][0] = 3.0
            vector.add_(0.1)

        second(model).mlp.act_fn = Odd(lambda _, x: x * scale * table["factors"][0] + vector)
        return logits(model, streamer=EachStep(at_step))

    assert_close(outcome(enabled(llama())), outcome(llama()))
    assert sum(runs) == 2 * (STEPS - 1)


@pytest.mark.parametrize("reads", ["the cache", "the mask"])
def test_a_block_that_reads_the_length(reads):
    def outcome(model):
        def forward(hidden_states, **kwargs):
            length = kwargs[CACHE].get_seq_length() if reads == "the cache" else 0
            length = length or kwargs["attention_mask"].shape[-1]
            return attend(hidden_states * length / 5, **kwargs)

        attend, second(model).self_attn.forward = second(model).self_attn.forward, forward
        return logits(model, prompts(5, 3))

    assert_close(outcome(enabled(llama())), outcome(llama()))


def test_a_change_at_every_step_ends_the_recording(runs):
    def outcome(model):
        attention = second(model).self_attn
        streamer = EachStep(lambda step: setattr(attention, "scaling", 0.25 if step % 2 else 0.5))
        return logits(model, steps=12, streamer=streamer)

    ours = enabled(llama())
    for _ in range(2):
        assert_close(outcome(ours), outcome(llama()))
    assert 0 < sum(runs) <= 2 * 4


def test_what_the_code_between_blocks_keeps_or_changes(runs):
    def outcome(model):
        kept, calls = [], itertools.count()

        class Meddling(type(model.model.layers[0])):
            def __call__(self, *args, **kwargs):
                kept.append(result := super().__call__(*args, **kwargs))
                hidden = result[0] if isinstance(result, tuple) else result
                hidden.data.mul_(1 + (next(calls) == 5))
                return result

        model.model.layers[0].__class__ = Meddling
        return logits(model), kept

    assert_close(outcome(enabled(llama())), outcome(llama()))
    assert 2 in runs


def test_a_forward_that_was_stored_on_a_block_before_enable():
    def outcome(prepare):
        model, calls = llama(), [0]

        def forward(hidden_states, *args, **kwargs):
            calls[0] += 1
            return stock(hidden_states * calls[0], *args, **kwargs)

        stock, second(model).forward = second(model).forward, forward
        return logits(prepare(model))

    assert_close(outcome(attnfuse.hf.enable), outcome(lambda model: model))


def test_threads_that_share_a_model_get_the_bits_that_they_get_alone():
    ours, rows, found = enabled(llama()), prompts(5, 5, 5), {}

    def reply(n):
        options = {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 20}
        return torch.cat(ours.generate(torch.tensor([rows[n]]), **options).logits)

    expected = [reply(n) for n in range(3)]
    threads = [
        threading.Thread(target=lambda n=n: found.update({n: reply(n)}), daemon=True)
        for n in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    assert all(torch.equal(found[n], expected[n]) for n in range(3))


def test_hidden_states_are_returned_and_later_calls_are_replayed(runs):
    model, options = llama(), {"output_hidden_states": True, "return_dict_in_generate": True}
    ours = enabled(model)
    assert_close(*(generate(x, prompts(5), 4, **options).hidden_states for x in (ours, model)))
    runs.clear()
    assert_close(logits(ours), logits(model))
    assert sum(runs) == 2 * (STEPS - 1)


def test_lora_is_replayed_and_can_be_switched_off(runs):
    import peft

    config = peft.LoraConfig(
        "CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(llama(), config).eval()
    ours = enabled(model)
    assert_close(logits(ours), logits(model))
    assert sum(runs) == 2 * (STEPS - 1)
    with ours.disable_adapter():
        assert_close(logits(ours), logits(llama()))
    assert_close(logits(ours), logits(model))


@pytest.mark.parametrize("size", [None, 4])
def test_a_change_to_a_cached_result_is_seen(size):
    def outcome(model):
        settings = functools.lru_cache(size)(lambda: {"strength": 1.0})
        second(model).mlp.act_fn = Odd(lambda _, x: x * settings()["strength"])
        before = logits(model)
        settings()["strength"] = 0.0
        return torch.cat([before, logits(model)])

    assert_close(outcome(enabled(llama())), outcome(llama()))


def test_an_assistant_is_still_replayed_when_it_runs_alone(runs):
    assistant = enabled(llama(num_hidden_layers=1))
    assistant.generation_config.assistant_confidence_threshold = 0.0
    generate(llama(), prompts(5), 20, assistant_model=assistant)
    runs.clear()
    assert_close(logits(assistant), logits(llama(num_hidden_layers=1)))
    assert sum(runs) == STEPS - 1


@pytest.mark.parametrize("kind", [nn.Module, nn.Dropout])
def test_steps_are_replayed_again_after_eval(kind, runs):
    model = causal_lm("gpt2", "sdpa")
    ours = enabled(model)
    for module in ours.modules():
        module.training = isinstance(module, kind)
    logits(ours)
    runs.clear()
    assert_close(logits(ours.eval()), logits(model))
    assert sum(runs) == 2 * (STEPS - 1)
