"""The default cache, which grows in place."""

import copy
import weakref

import pytest
import torch
from transformers import DynamicCache

from tests.hf.models import CACHE, causal_lm, enabled, generate, prompts
from tests.probes import graphs_compiled

TOKENS = torch.tensor(prompts(80))


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def feed(model, cache, start, stop):
    return model(TOKENS[:, start:stop], **{CACHE: cache}).logits


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_steps_seldom_move_it_and_never_change_what_was_read(family):
    model = causal_lm(family, "sdpa", **({"sliding_window": 16} if family == "mistral" else {}))
    ours, taken = enabled(model), []
    cache, stock = (DynamicCache(config=model.config) for _ in range(2))
    for start, stop in [(0, 40), *((n, n + 1) for n in range(40, 80))]:
        assert_same(feed(ours, cache, start, stop), feed(model, stock, start, stop))
        layer = cache.layers[1]
        assert type(layer) is type(stock.layers[1])
        assert_same(layer.values, stock.layers[1].values)
        assert layer.keys.untyped_storage().nbytes() < 2 * layer.keys.nbytes
        taken.append((layer.keys, layer.keys.clone()))
    assert all(torch.equal(*pair) for pair in taken)
    assert len({keys.untyped_storage().data_ptr() for keys, _ in taken}) <= 7


def test_a_crop_and_copies_go_their_own_ways():
    model = causal_lm("llama", "sdpa", num_hidden_layers=4)
    ours, cache, stock = enabled(model), DynamicCache(), DynamicCache()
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


def test_the_room_goes_with_the_keys():
    ours = enabled(causal_lm("llama", "sdpa"))
    for cache in (DynamicCache(), DynamicCache()):  # the compiler holds on to its examples
        feed(ours, cache, 0, 20), feed(ours, cache, 20, 21)
    room = weakref.ref(cache.layers[0].keys.untyped_storage())
    cache.batch_repeat_interleave(2)
    assert room() is None


@pytest.mark.slow
def test_the_next_turn_reuses_it_even_out_of_inference_mode():
    model = causal_lm("gemma2")

    def converse(each):
        cache = {CACHE: DynamicCache(config=model.config)}
        with torch.inference_mode():
            first = generate(each, prompts(20), **cache)
        return generate(each, [first[0].tolist() + [7, 8]], **cache)

    assert torch.equal(converse(enabled(model)), converse(model))


@pytest.mark.slow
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
def test_a_layer_that_the_caller_has_changed(change):
    def last_logits(model):
        cache = DynamicCache(config=model.config)
        feed(model, cache, 0, 9), feed(model, cache, 9, 10)
        for layer in cache.layers:
            change(layer)
        return feed(model, cache, 10, 11), feed(model, cache, 11, 12)

    model = causal_lm("llama", "sdpa")
    assert_same(last_logits(enabled(model)), last_logits(model))


def test_a_step_is_no_edit_of_keys_that_autograd_saved():
    model, cache = enabled(causal_lm("llama", "sdpa")), DynamicCache()
    feed(model, cache, 0, 9), feed(model, cache, 9, 10)
    keys, probe = cache.layers[0].keys, torch.ones((), requires_grad=True)
    with torch.enable_grad():
        loss = (keys * probe).sum()
    feed(model, cache, 10, 11)
    assert_same(torch.autograd.grad(loss, probe)[0], keys.sum())


def test_a_subclass_that_counts_its_layers():
    class Counting(DynamicCache):
        def update(self, keys, values, *rest, **more):
            return super().update(keys * len(self), values, *rest, **more)

    model = causal_lm("llama", "sdpa")
    assert_same(feed(enabled(model), Counting(), 0, 9), feed(model, Counting(), 0, 9))
