"""attnfuse changes how PyTorch compiles its own graphs, and no others."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType

import pytest
import torch
from torch._dynamo.utils import counters
from torch._functorch import partitioners
from torch._inductor import config, pattern_matcher, scheduler

from attnfuse import serving
from attnfuse.compat import patches
from attnfuse.runtime import library
from tests.serving.oracle import fresh_name
from tests.serving.prompts import expected, prompt, tokens, with_cache


@pytest.fixture(autouse=True)
def reference(monkeypatch):
    monkeypatch.setenv("ATTNFUSE_KERNEL", "reference")


def library_with(function):
    module = ModuleType("library")
    module.function = function
    return module


def test_threads_that_overlap_see_only_their_own_replacement():
    owner, barrier = library_with(abs), threading.Barrier(3, timeout=30)

    def replace(added, leaves_first):
        with patches.replaced(owner, "function", lambda original, x: original(x) + added):
            barrier.wait()
            barrier.wait()
            if not leaves_first:
                first.result()
            return owner.function(-1)

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(replace, 10, True)
        second = pool.submit(replace, 20, False)
        barrier.wait()
        unpatched = owner.function(-1)
        barrier.wait()
    assert (unpatched, first.result(), second.result()) == (1, 11, 21)
    assert owner.function is abs


def test_a_patch_over_ours_is_kept_and_an_error_ends_ours():
    owner = library_with(abs)
    with pytest.raises(KeyError), patches.replaced(owner, "function", lambda original, x: 0):
        ours = owner.function
        owner.function = lambda x: ours(x) + 5
        raise KeyError
    assert owner.function(-1) == 6


def patched_functions():
    apply = pattern_matcher.ReplacementPatternEntry.apply
    reshape = scheduler.SchedulerNode.recompute_size_and_body
    return apply, partitioners.choose_saved_values_set, reshape


def by_name(name):
    return lambda q, k, v: serving.unified_attention(q, k, v, name)


def encoder(name):
    return serving.Attention(4, 16, 0.25, 2, prefix=name, attn_type="encoder")


def test_a_compilation_puts_everything_back(monkeypatch):
    before, during, schedule = patched_functions(), [], scheduler.Scheduler.__init__

    def watched(*args):
        during.append(patched_functions())
        schedule(*args)

    monkeypatch.setattr(scheduler.Scheduler, "__init__", watched)
    layer, inputs = with_cache(serving.Attention(4, 16, 0.25, 2, prefix=fresh_name())), tokens()
    with prompt(), config.patch(force_disable_caches=True):
        found = torch.compile(layer, backend="attnfuse")(*inputs)
    torch.testing.assert_close(found, expected(*inputs))
    is_replaced = [now is not then for now, then in zip(during[0], before)]
    assert is_replaced == [True, True, torch.__version__ < "2.14"]
    assert patched_functions() == before
    assert not config.unsafe_marked_cacheable_functions


def cache_hits(function, *args):
    """Of AOTAutograd's cache and of Inductor's, under plain Inductor."""
    torch.compiler.reset()
    counters.clear()
    with prompt():
        result = torch.compile(function)(*args)
    hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
    return any(hits), result


def test_an_upgrade_changes_the_cache_key_only_of_graphs_with_our_ops(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    layer, inputs = encoder(fresh_name()), tokens()

    def hits():
        functions = by_name(layer.layer_name), lambda q, k, v: q[0] @ k[0].T
        return [cache_hits(function, *inputs)[0] for function in functions]

    assert [hits(), hits()] == [[False, False], [True, True]]
    library.source_hash.cache_clear()
    with monkeypatch.context() as upgraded:
        upgraded.setattr(library, "__file__", str(tmp_path / "other" / "runtime" / "library.py"))
        library.source_hash()
    try:
        assert hits() == [False, True]
    finally:
        library.source_hash.cache_clear()


def test_a_new_layer_of_an_old_name_and_other_sizes_is_compiled_anew():
    name, (q, k, v) = fresh_name(), tokens()
    for size in (16, 8):
        layer = serving.Attention(4, 16, 0.25, 2, prefix=name, head_size_v=size)
        with prompt():
            wanted = with_cache(layer)(q, k, v[..., :size])
        # It reads the cache alone, so its inputs are the same for both layers.
        _, found = cache_hits(lambda q: serving.unified_attention(q, None, None, name), q)
        torch.testing.assert_close(found.flatten(1), wanted)
        del layer
