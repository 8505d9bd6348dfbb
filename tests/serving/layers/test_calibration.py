"""Scales are calibrated on the real tokens of a batch that succeeded."""

import math
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

from attnfuse import serving
from tests.serving.oracle import ints
from tests.serving.prompts import (
    CALIBRATED,
    attention,
    metadata,
    mla,
    mla_tokens,
    prompt,
    scales_of,
    tokens,
)

pytestmark = pytest.mark.usefixtures("reference")


def fitting(*inputs):
    return torch.stack([x.abs().max() for x in inputs]) / torch.tensor([200, 200, 100])


def assert_still_to_calibrate(layer, function=None):
    assert scales_of(layer).tolist() == [1, 1, 1]
    inputs = tokens()
    with prompt():
        (layer if function is None else function)(*inputs)
    assert_close(scales_of(layer), fitting(*inputs))


@pytest.mark.parametrize("kind", ["no metadata", "no slots", "only padding", "zeros", "empty"])
def test_a_batch_with_nothing_real_does_not_count(kind):
    count = 0 if kind == "empty" else 6
    layer, batch = attention(cache_config=CALIBRATED), metadata(count)
    slots = {"no slots": None, "only padding": torch.full((6,), -1)}
    batch.slot_mapping = slots.get(kind, batch.slot_mapping)
    with serving.set_forward_context(None if kind == "no metadata" else batch):
        layer(*(x * (kind != "zeros") / 100 for x in tokens(count)))
    assert_still_to_calibrate(layer)


@pytest.mark.parametrize("junk", [1e4, math.nan, math.inf])
def test_padding_does_not_count(junk):
    layer, inputs = attention(cache_config=CALIBRATED), tokens(9)
    for x in inputs:
        x[6:] = junk  # an idle slot, a token in no sequence, and one past the slots
    batch = serving.AttentionMetadata(ints([0, 6, 7]), ints([6, 0]), ints([[0], [0]]))
    with serving.set_forward_context(batch, torch.tensor([*range(6), -1, -1])):
        layer(*inputs)
    assert_close(scales_of(layer), fitting(*(x[:6] for x in inputs)))


def test_numbers_that_are_not_finite_do_not_count():
    layer, (q, k, v) = attention(cache_config=CALIBRATED), tokens()
    k[5], v[5] = math.inf, math.nan
    with prompt():
        layer(q, k, v)
    assert_close(scales_of(layer), fitting(q, k[:5], v[:5]))


@pytest.mark.parametrize("backend", [None, "aot_eager", "attnfuse"])
def test_a_batch_that_fails_does_not_count(backend):
    layer, batch = attention(cache_config=CALIBRATED), metadata()
    function = torch.compile(layer, backend=backend, fullgraph=True) if backend else layer
    batch.slot_mapping[5] = 10**6
    with serving.set_forward_context(batch), torch.no_grad(), pytest.raises(IndexError):
        function(*tokens())
    with torch.no_grad(), pytest.raises(RuntimeError, match="forward context"):
        function(*tokens())
    assert_still_to_calibrate(layer, function)


def test_a_batch_that_fails_after_its_write_does_not_count():
    indexer = SimpleNamespace(topk_indices_buffer=torch.full((6, 2), 99))
    layer = mla(cache_config=CALIBRATED, use_sparse=True, indexer=indexer)
    with prompt(), pytest.raises(IndexError, match="topk_indices_buffer"):
        layer(*mla_tokens())
    assert layer.calculate_kv_scales
    assert scales_of(layer).tolist() == [1, 1, 1]


def test_the_op_on_its_own_calibrates_on_what_it_is_given():
    layer, inputs = attention(cache_config=CALIBRATED), tokens()
    serving.maybe_calc_kv_scales(*inputs, layer.layer_name)
    assert_close(scales_of(layer), fitting(*inputs))
