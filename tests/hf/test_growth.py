"""The default cache: it grows in place inside `generate`, and no caller can tell."""

import copy
import io
import pickle
import threading
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from transformers import DynamicCache

from attnfuse.hf import growth
from tests.hf.models import CACHE, EachStep, causal_lm, enabled, generate, prompts, with_graphs
from tests.probes import graphs_compiled

TOKENS = torch.tensor(prompts(80))
WAYS = [
    pytest.param(enabled, id="no graph"),
    pytest.param(lambda model: with_graphs(model, "attnfuse"), id="graphs", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def feed(model, cache, start, stop):
    return model(TOKENS[:, start:stop], **{CACHE: cache}).logits


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def layout(tensor):
    return tensor.stride(), tensor.storage_offset(), tensor.untyped_storage().nbytes()


def assert_same_tensors(found, expected):
    assert_same(found, expected)
    assert list(map(layout, found)) == list(map(layout, expected))


def contents(cache):
    return [x for layer in cache.layers for x in (layer.keys, layer.values)]


def reply(model, at_step, steps=14, **options):
    """The logits and the cache. `at_step(step, cache)` is called from a streamer."""
    cache = DynamicCache(config=model.config)
    streamer = EachStep(lambda step: at_step(step, cache))
    options |= {CACHE: cache, "output_logits": True, "return_dict_in_generate": True}
    return generate(model, prompts(5), steps, streamer=streamer, **options).logits, cache


@pytest.fixture
def buffers(monkeypatch):
    """Weak references to the buffers that are made."""
    made, make = [], growth._with_capacity

    def watched(*args):
        buffer = make(*args)
        made.append(weakref.ref(buffer.untyped_storage()))
        return buffer

    monkeypatch.setattr(growth, "_with_capacity", watched)
    return made


@pytest.mark.parametrize("prepare", WAYS)
def test_steps_seldom_move_it_and_it_ends_as_stocks(prepare, buffers):
    model, kinds = causal_lm("gemma2"), set()
    ours = prepare(model)
    found, cache = reply(ours, lambda _, c: kinds.update(map(type, c.layers)), 40)
    expected, stock = reply(model, lambda *_: None, 40)
    assert_same(found, expected)
    assert_same_tensors(contents(cache), contents(stock))
    for layer, its in zip(cache.layers, stock.layers):
        assert type(layer) is type(its) and set(vars(layer)) == set(vars(its))
    assert {growth._Growing, growth._GrowingWindow} <= kinds
    assert 4 < len(buffers) < 40 and not any(buffer() for buffer in buffers)


def read(cache):
    return contents(cache)


def edit(cache):
    for layer in cache.layers:
        layer.values[:, :, 2:4] = 0
    return []


def assign(cache):
    for layer in cache.layers:
        layer.keys = -layer.keys
    return []


def deep_copy(cache):
    return contents(copy.deepcopy(cache))


def shallow_copy(cache):
    return [copy.copy(layer).keys for layer in cache.layers]


def pickled(cache):
    return contents(pickle.loads(pickle.dumps(cache)))


def read_in_a_thread(cache):
    found = []
    thread = threading.Thread(target=lambda: found.extend(contents(cache)))
    thread.start()
    thread.join()
    return found


@pytest.mark.parametrize("prepare", WAYS)
def test_whatever_a_streamer_does_to_it(prepare):
    def outcome(each, use, steps):
        kept = []
        logits, cache = reply(each, lambda n, cache: n in steps and kept.extend(use(cache)))
        edit(cache)
        return logits, kept + contents(cache)

    model = causal_lm("gemma2")
    ours = prepare(model)
    for use in (read, edit, assign, deep_copy, shallow_copy, pickled, read_in_a_thread):
        for steps in ({3}, {9, 11}, range(1, 14)):
            found, expected = outcome(ours, use, steps), outcome(model, use, steps)
            assert_same(found[0], expected[0])
            assert_same_tensors(found[1], expected[1])


def test_a_hook_inside_a_block_reads_and_edits_it():
    def outcome(model):
        kept, cache = [], DynamicCache()

        def hook(module, args, kwargs, output):
            layer = next(x for x in kwargs.values() if isinstance(x, DynamicCache)).layers[0]
            layer.values[:, :, 1] = 0
            kept.append(layer.keys)

        def add_it_late(step):
            if step == 4:
                model.model.layers[0].self_attn.register_forward_hook(hook, with_kwargs=True)

        generate(model, prompts(5), 7, streamer=EachStep(add_it_late), **{CACHE: cache})
        return kept + contents(cache)

    model = causal_lm("llama", num_hidden_layers=1)
    assert_same_tensors(outcome(enabled(model)), outcome(model))


@pytest.mark.parametrize("first_step", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_keys_that_an_attention_function_keeps_never_hold_later_tokens(first_step):
    kept, stock = [], transformers.AttentionInterface()["sdpa"]
    state = {"keeps": False}

    def keeping(module, query, key, *rest, **more):
        if state["keeps"]:
            kept.append(key)
        return stock(module, query, key, *rest, **more)

    transformers.AttentionInterface.register("keeping", keeping)
    ours = enabled(causal_lm("llama", "keeping", num_hidden_layers=1))
    _, cache = reply(ours, lambda step, _: state.update(keeps=step >= first_step), 7)
    assert len(kept) == 7 - first_step
    for keys in kept:
        file, later = io.BytesIO(), cache.layers[0].keys[0, 0, keys.shape[2] :]
        torch.save(keys, file)
        assert not any(key.numpy().tobytes() in file.getvalue() for key in later)
    assert all(keys.is_contiguous() for keys in kept[bool(first_step) :])


def test_an_error_in_a_streamer_leaves_it_as_stocks():
    def outcome(model):
        cache, streamer = DynamicCache(), EachStep(lambda step: 1 / (step - 5))
        with pytest.raises(ZeroDivisionError):
            generate(model, prompts(5), streamer=streamer, **{CACHE: cache})
        assert {type(layer) for layer in cache.layers} == {transformers.DynamicLayer}
        return contents(cache)

    model = causal_lm("llama", "sdpa")
    assert_same_tensors(outcome(enabled(model)), outcome(model))


@pytest.mark.parametrize("prepare", WAYS)
def test_outside_generate_its_tensors_are_the_callers_own(prepare):
    def outcome(model):
        cache, kept = DynamicCache(config=model.config), []
        for start, stop in ((0, 19), (19, 20), (20, 21), (21, 22)):
            feed(model, cache, start, stop)
            kept += contents(cache)
        edit(cache)
        saved = safetensors.torch.save({"keys": cache.layers[1].keys})
        return [*kept, safetensors.torch.load(saved)["keys"]]

    model = causal_lm("gemma2")
    assert_same_tensors(outcome(prepare(model)), outcome(model))


def test_a_crop_and_copies_go_their_own_ways():
    model = causal_lm("llama", "sdpa", num_hidden_layers=4)
    ours, cache, stock = with_graphs(model), DynamicCache(), DynamicCache()
    for each, its in ((ours, cache), (model, stock)):
        for start, stop in ((0, 20), (20, 21), (21, 22)):
            feed(each, its, start, stop)
    assert graphs_compiled() == 2  # although its layers were added one by one
    deep, shallow, keys = copy.deepcopy(cache), copy.copy(cache), cache.layers[0].keys
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    cropped = copy.copy(cache)
    cropped.layers = [copy.copy(layer) for layer in cache.layers]
    cropped.crop(-2)
    before, pairs = keys.clone(), []
    for fork in (cropped, cache, shallow, deep):
        pairs.append((fork, copy.deepcopy(stock)))
    pairs[0][1].crop(-2)
    for step in range(2):
        for n, (fork, reference) in enumerate(pairs):
            at = 30 + 5 * n + step
            assert_same(feed(ours, fork, at, at + 1), feed(model, reference, at, at + 1))
    assert torch.equal(keys, before)


def test_the_next_turn_reuses_it_even_out_of_inference_mode():
    model = causal_lm("gemma2")

    def converse(each):
        cache = {CACHE: DynamicCache(config=model.config)}
        with torch.inference_mode():
            first = generate(each, prompts(20), **cache)
        return generate(each, [first[0].tolist() + [7, 8]], **cache)

    assert torch.equal(converse(enabled(model)), converse(model))


def test_assisted_decoding():
    model, helper, rows = causal_lm("llama", "sdpa"), causal_lm("qwen3", "sdpa"), prompts(9)
    found = generate(enabled(model), rows, assistant_model=enabled(helper))
    assert torch.equal(found, generate(model, rows))


def halve_the_data(layer):
    layer.values.data = layer.values.data / 2


def round_new_keys(layer):
    layer.update = lambda keys, *rest, stock=layer.update, **more: stock(
        keys.round(), *rest, **more
    )


@pytest.mark.parametrize("change", [halve_the_data, round_new_keys])
@pytest.mark.parametrize("step", [pytest.param(1, marks=pytest.mark.slow), 4])
def test_a_layer_that_the_caller_has_changed(change, step):
    def at_step(number, cache):
        for layer in cache.layers * (number == step):
            change(layer)

    model = causal_lm("llama", "sdpa", num_hidden_layers=1)
    assert_same(reply(enabled(model), at_step, 7)[0], reply(model, at_step, 7)[0])


def test_a_subclass_that_counts_its_layers():
    class Counting(DynamicCache):
        def update(self, keys, values, *rest, **more):
            return super().update(keys * len(self), values, *rest, **more)

    model = causal_lm("llama", "sdpa")
    assert_same(feed(enabled(model), Counting(), 0, 9), feed(model, Counting(), 0, 9))
