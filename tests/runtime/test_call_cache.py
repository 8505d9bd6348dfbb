"""Every kind of call is prepared once for each layout, and a call that is in use stays prepared."""

import weakref

import pytest
import torch

from attnfuse import serving
from attnfuse.runtime import call_cache, launch


@pytest.fixture
def prepared(monkeypatch):
    """The kinds of the programs that have been prepared."""
    kinds, prepare = [], launch.prepare

    def counted(program, *rest):
        kinds.append(type(program).__name__)
        return prepare(program, *rest)

    call_cache.clear()
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")
    monkeypatch.setattr(launch, "prepare", counted)
    return kinds


def step(cache):
    q, k, v = torch.randn(3, 2, 2, 16)
    serving.reshape_and_cache_flash(k, v, *cache, torch.arange(2), "auto", None, None)
    starts, table = torch.tensor([0, 2], dtype=torch.int32), torch.zeros(1, 1, dtype=torch.int32)
    found = serving.flash_attn_varlen_func(q, *cache, starts, starts, 2, 2, block_table=table)
    weights = (torch.einsum("ihd,jhd->hij", q, k) / 4).softmax(-1)
    torch.testing.assert_close(found, torch.einsum("hij,jhd->ihd", weights, v))


def test_a_call_in_use_outlives_any_number_of_others(prepared):
    cache = torch.zeros(2, 1, 4, 2, 16)
    for batch in range(6):
        step(cache)
        for other in range(call_cache.CAPACITY // 2):
            call_cache.entry("other", batch, other)
    assert prepared == ["Update", "Site"]
    for other in range(call_cache.CAPACITY):
        call_cache.entry("other", other)
    step(cache)
    assert prepared == ["Update", "Site"] * 2


def test_other_strides_and_the_invariant_mode_are_prepared_apart(prepared):
    step(torch.zeros(2, 1, 4, 2, 16))
    step(cache := torch.zeros(2, 1, 2, 4, 16).transpose(2, 3))
    with serving.set_batch_invariant():
        step(cache)
    assert prepared == ["Update", "Site", "Update", "Site", "Site"]


def test_the_cache_keeps_no_tensor_alive(prepared):
    cache = torch.zeros(2, 1, 4, 2, 16)
    step(cache)
    memory = weakref.ref(cache.untyped_storage())
    del cache
    assert prepared and memory() is None
