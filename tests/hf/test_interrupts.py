"""Ctrl-C at any line of `enable`'s own code leaves the cache and the model usable."""

import sys
from pathlib import Path

import pytest
import torch
from transformers import DynamicCache, EncoderDecoderCache

import attnfuse.hf
from attnfuse.compat import recording
from attnfuse.hf import growth, progress
from tests.hf.models import CACHE, causal_lm, enabled, generate, prompts, t5, with_graphs

FOLDER = str(Path(attnfuse.hf.__file__).parent)


def interrupted(call, is_the_place):
    """Whether `call` was stopped. A place is a line, and how often it has run before."""
    visits = {}

    @torch.compiler.disable
    def trace(frame, event, argument):
        if not frame.f_code.co_filename.startswith(FOLDER):
            return None
        line = frame.f_code.co_filename, frame.f_lineno
        visits[line] = visits.get(line, 0) + (event == "line")
        if event == "line" and is_the_place((*line, visits[line])):
            raise KeyboardInterrupt
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(before)
    return False


def places_in(call, every_visit):
    places = []
    call(), call()  # it compiles
    interrupted(call, places.append)
    last = {place[:2]: place for place in places}
    assert len(last) > 100
    return places if every_visit else [x for x in places if x[2] == 1 or x == last[x[:2]]]


def assert_stock(cache):
    assert type(cache.layers) is list and growth.current.generation is None
    assert progress.thread.depth == 0 and sys.getprofile() is None and not recording.is_observed()
    for layer in cache.layers:
        assert type(layer).__module__ == "transformers.cache_utils"
        assert not {"buffers", "lock"} & set(vars(layer))


@pytest.mark.parametrize(
    "family, prepare, records, sample",
    [
        ("llama", enabled, False, 13),
        pytest.param("mistral", enabled, False, 1, marks=pytest.mark.slow),
        pytest.param("llama", enabled, True, 5, marks=pytest.mark.slow),
        pytest.param("mistral", with_graphs, False, 1, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_generate_can_go_on_from_the_cache(family, prepare, records, sample):
    window = {"sliding_window": 4} if family == "mistral" else {}
    model, rows = causal_lm(family, "sdpa", num_hidden_layers=1, **window), prompts(3)
    ours, caches = prepare(model), []
    tokens = generate(model, rows, 6)
    expected = model(tokens).logits

    attributes = [(module, set(vars(module))) for module in ours.modules()]

    def call():
        if records:
            ours.attnfuse_role.compiler.recordings.__init__()
        caches[:] = [DynamicCache(config=model.config if window else None)]
        generate(ours, rows, 5, **{CACHE: caches[0]})

    for place in places_in(call, every_visit=prepare is with_graphs)[::sample]:
        if not interrupted(call, place.__eq__):  # the last interrupt cost the recording
            assert interrupted(call, place.__eq__), place
        assert_stock(caches[0])
        assert all(vars(module).keys() == names for module, names in attributes)
        done = caches[0].get_seq_length()
        found = model(tokens[:, done:], **{CACHE: caches[0]}).logits
        torch.testing.assert_close(found, expected[:, done:], rtol=1e-4, atol=1e-4, msg=str(place))


@pytest.mark.slow
@torch.no_grad()
def test_the_cache_of_an_encoder_decoder():
    model, rows, caches = t5(layers=1), prompts(5), []
    ours = with_graphs(model)

    def call():
        caches[:] = [EncoderDecoderCache(DynamicCache(), DynamicCache())]
        generate(ours, rows, 3, **{CACHE: caches[0]})

    for place in places_in(call, every_visit=False):
        assert interrupted(call, place.__eq__), place
        assert_stock(caches[0].self_attention_cache)
        assert_stock(caches[0].cross_attention_cache)
        assert type(caches[0].is_updated) is dict
