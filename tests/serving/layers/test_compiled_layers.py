"""The compiler sees all that a serving op reads and writes, and every size that its fake uses."""

import gc
import itertools

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from attnfuse import serving
from tests.probes import graphs_compiled, largest_allocation
from tests.serving.oracle import E4M3, fresh_name, ints
from tests.serving.prompts import (
    CALIBRATED,
    FP8,
    Block,
    attention,
    check,
    expected,
    expected_mla,
    metadata,
    mla,
    mla_tokens,
    prompt,
    tokens,
    with_cache,
)

pytestmark = pytest.mark.usefixtures("reference")
slow = pytest.mark.slow
backends = pytest.mark.parametrize(
    "backend", ["aot_eager", "attnfuse", pytest.param("inductor", marks=slow)]
)
EDITS = {
    "cleared": lambda cache: [part.zero_() for part in cache],
    "copied": lambda cache: serving.copy_blocks([cache[0]], [cache[1]], torch.tensor([[2, 3]])),
}


@backends
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("pair", [False, True])
def test_a_layers_write_takes_its_place_among_the_graphs_own(backend, edit, pair):
    layer, (q, k, v), start = attention(), tokens(), torch.randn(2, 4, 16, 2, 16)

    def step(q, k, v):
        EDITS[edit](layer.kv_cache)
        before = layer.kv_cache[1] * 2
        out = layer(q, k, v)
        return out, layer.kv_cache[1] - before

    results = []
    for function in (step, torch.compile(step, backend=backend, fullgraph=True)):
        cache = start.clone()
        layer.kv_cache = cache.unbind() if pair else cache
        with prompt():
            results.append((*function(q, k, v), cache))
    assert_close(results[1], results[0])
    assert_close(results[1][0], expected(q, k, v))
    assert torch.equal(cache[0, 0, :6], k)


@backends
def test_sinks_weights_and_scales_are_read_and_written_in_order(backend):
    block, latent, fp8 = Block(), mla(), attention(cache_config=CALIBRATED)
    inputs, more = tokens(), mla_tokens()

    @torch.compile(backend=backend, fullgraph=True)
    def step(inputs, more):
        block.sinks.add_(2)
        latent.kv_b_proj.weight.mul_(2)
        fp8(*inputs)
        return block.layer(*inputs), latent(*more), fp8._k_scale * 200

    with prompt():
        found = step(inputs, more)
    wanted = expected(*inputs, s_aux=block.sinks), expected_mla(latent, *more)
    assert_close(found, (*wanted, inputs[1].abs().max()))


@backends
def test_pages_that_arrive_for_a_sharing_layer_land_in_the_graphs_cache(backend):
    owner, (q, k, v) = attention(), tokens()
    reader = attention(kv_sharing_target_layer_name=owner.layer_name)

    def before_read(name, cache):
        cache[0, 0, :6], cache[1, 0, :6] = k, v

    @torch.compile(backend=backend, fullgraph=True)
    def step(q):
        owner.kv_cache.zero_()
        return reader(q, None, None)

    with prompt(before_read=before_read):
        assert_close(step(q), expected(q, k, v))
    assert torch.equal(owner.kv_cache[0, 0, :6], k)


@backends
@pytest.mark.parametrize("first", [False, True], ids=["after", "before"])
def test_a_graph_may_advance_its_own_batch(backend, first):
    layers, (q, k, v) = [attention(), attention(cache_config=CALIBRATED)], tokens(9)
    counters = torch.tensor([0, 7, 6]) - int(
        first
    )  # the length and the slot are views of one buffer
    batch = serving.AttentionMetadata(ints([0, 1]), counters[1:2], ints([[0]]))

    @torch.compile(backend=backend, fullgraph=True)
    def step(q, k, v):
        if first:
            counters.add_(1)
        layers[1](q, k, v)
        out = layers[0](q, k, v, (1, 64))
        if not first:
            counters.add_(1)
        return out

    with prompt():
        layers[0](q[:6], k[:6], v[:6])
    with serving.set_forward_context(batch, counters[2:]), torch.inference_mode():
        for n in (7, 8, 9):
            out = step(q[n - 1 : n], k[n - 1 : n], v[n - 1 : n])
            assert_close(out, expected(q[n - 1 : n], k[:n], v[:n]))
        counters[1] = 2
        assert_close(layers[0](q[1:2], None, None), expected(q[1:2], k[:2], v[:2]))
    assert layers[1].kv_cache[0, 0].float().flatten(1).any(1).nonzero().flatten().tolist() == [
        6,
        7,
        8,
    ]


def interleaved(pool, n):
    return pool[n].view(-1, 2, *pool.shape[3:]).unbind(1)


# How layer n's cache is cut from a pool [layers, 2, pages, ...].
CUTS = {
    "its own": lambda pool, n: pool[n].clone(),
    "a layer": lambda pool, n: pool[n],
    "a pair": lambda pool, n: pool[n].unbind(),
    "an interleaved pair": interleaved,
    "layers inside pages": lambda pool, n: pool.view(2, -1, 3, *pool.shape[3:])[:, :, n],
    "bytes": lambda pool, n: pool.view(torch.uint8)[n].view(pool.dtype),
    "one for all": lambda pool, n: pool[0],
    "the same bytes for all": lambda pool, n: pool.view(torch.uint8)[0].view(pool.dtype),
}
QUICK = {("a pair", False, False), ("an interleaved pair", False, True), ("a layer", True, False)}


@pytest.mark.parametrize(
    ("cut", "dynamic", "inference"),
    [
        pytest.param(*case, marks=() if case in QUICK else slow)
        for case in itertools.product(CUTS, (False, True), (False, True))
    ],
)
def test_caches_are_written_in_place_wherever_they_are_bound(cut, dynamic, inference):
    layers = [attention(), attention()]

    def model(q, k, v):
        return layers[1](layers[0](q, k, v), v, k)

    def run(function, pool, first):
        for n, layer in enumerate(layers):
            layer.kv_cache = CUTS[cut](pool, first + n)
        return function(*inputs), [layer.kv_cache for layer in layers], pool

    compiled = torch.compile(model, backend="attnfuse", fullgraph=True, dynamic=dynamic)
    with torch.inference_mode(inference), prompt():
        for first in (0, 1):
            pool, inputs = torch.randn(3, 2, 256, 16, 2, 16), tokens()
            assert_close(run(compiled, pool.clone(), first), run(model, pool, first))
        assert largest_allocation(lambda: compiled(*inputs)) < pool[0, 0].nbytes / 4


def test_a_cache_of_bytes_serves_every_batch_with_one_graph():
    layer = attention(cache_config=FP8)
    compiled = torch.compile(layer, backend="attnfuse", fullgraph=True, dynamic=True)
    for count, pages in ((6, 300), (9, 400)):
        layer.kv_cache = torch.zeros(2, pages, 16, 2, 16, dtype=torch.uint8)
        q, k, v = tokens(count)
        with prompt(count):
            assert_close(compiled(q, k, v), expected(q, k.to(E4M3), v.to(E4M3)))
    assert graphs_compiled() == 1


def test_layers_of_two_dtypes_may_share_a_pool():
    plain, fp8, (q, k, v) = attention(), attention(cache_config=FP8), tokens()
    fp8.kv_cache = plain.kv_cache.view(E4M3).view(2, 16, 16, 2, 16)
    both = torch.compile(lambda *x: (plain(*x), fp8(*x)), backend="attnfuse", fullgraph=True)
    batches = {plain.layer_name: metadata(), fp8.layer_name: metadata()}
    batches[fp8.layer_name].block_table += 8
    batches[fp8.layer_name].slot_mapping += 8 * 16
    with serving.set_forward_context(batches):
        assert_close(both(q, k, v), (expected(q, k, v), expected(q, k.to(E4M3), v.to(E4M3))))
    assert torch.equal(plain.kv_cache[0, 0, :6], k)


@backends
def test_an_op_called_by_name_sees_a_layers_write(backend):
    layer = attention()

    @torch.compile(backend=backend, fullgraph=True)
    def step(q, k, v):
        layer(q, k, v)
        return serving.unified_attention(q, None, None, layer.layer_name).flatten(1)

    check(layer, step)


def by_name(layer):
    """The ops with no more than vLLM's arguments."""

    def call(*inputs):
        written = serving.unified_kv_cache_update(*inputs[1:], layer.layer_name)
        return serving.unified_mla_attention(*inputs, layer.layer_name, written).flatten(1)

    return call


@pytest.mark.parametrize("calling", [lambda layer: layer, by_name], ids=["layer", "ops"])
def test_the_compile_cache_tells_layers_of_one_name_apart(calling):
    name = fresh_name()
    for value_size in (8, 4):
        torch.compiler.reset()
        gc.collect()
        layer = mla(value_size, name)
        check(layer, torch.compile(calling(layer), backend="attnfuse", fullgraph=True))
        del layer


def test_a_compiled_layer_follows_its_model():
    with torch.device("meta"):
        block = Block()
    compiled = torch.compile(block.layer, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        block.load_state_dict(Block().state_dict(), assign=True)
        check(with_cache(block.layer), compiled, s_aux=block.sinks)
    assert graphs_compiled() == 1


def varlen(q, k, v, starts, most):
    return serving.flash_attn_varlen_func(q, k, v, starts, starts, most, most, causal=True)


def ipex(q, k, v, starts, most):
    out = torch.empty_like(q)
    serving.varlen_attention(q, k, v, out, starts, starts, None, most, most, is_causal=True)
    return out


def decode(q, k, v, starts, most):
    keys, values = torch.zeros(1, 2, 4, 16, 4), torch.zeros(1, 2, 16, 16)
    serving.reshape_and_cache(k, v, keys, values, torch.arange(6))
    out, table, lengths = torch.empty_like(q), starts.new_zeros(6, 1), torch.arange(1, 7)
    serving.paged_attention_v1(out, q, keys, values, 2, 0.25, table, lengths, 16, most)
    return out


@pytest.mark.parametrize("attend", [varlen, ipex, decode])
@pytest.mark.parametrize("backend", [None, "attnfuse_eager", "aot_eager"])
def test_a_maximum_length_may_be_a_tensor(attend, backend):
    def function(q, k, v, starts):
        return attend(q, k, v, starts, starts.diff().max())

    function = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    inputs = tokens()
    assert_close(function(*inputs, ints([0, 6])).flatten(1), expected(*inputs))


@pytest.mark.parametrize(("dual", "compiled"), [(0, False), (1, False), (2, False), (2, True)])
@pytest.mark.parametrize("caller", ["layer", "decode", "append"])
def test_a_tangent_is_refused_and_never_dropped(caller, dual, compiled):
    layer, inputs, starts = attention(), tokens(), ints([0, 6])

    def append(q, k, v):
        new = {"k": k[None], "v": v[None], "cache_seqlens": 0}
        return serving.flash_attn_with_kvcache(q[None], *layer.kv_cache, **new)

    call = {"layer": layer, "append": append, "decode": lambda *x: decode(*x, starts, 6)}[caller]
    call = torch.compile(call, backend="eager") if compiled else call
    with forward_ad.dual_level(), prompt():
        inputs[dual] = forward_ad.make_dual(inputs[dual], torch.ones_like(inputs[dual]))
        with pytest.raises(NotImplementedError, match="tangent"):
            call(*inputs)
    assert not layer.kv_cache.any()


def by_name(layer, q, k, v):
    name, token = layer.layer_name, layer.cache_token
    written = serving.unified_kv_cache_update(k, v, name, token)
    return serving.unified_attention(q, k, v, name, written, token).flatten(1)


@torch.compiler.nested_compile_region
def in_a_region(layer, *inputs):
    return layer(*inputs)


def in_a_checkpoint(layer, *inputs):
    return checkpoint(layer, *inputs, use_reentrant=False)


@pytest.mark.parametrize("call", [by_name, in_a_region, in_a_checkpoint])
def test_an_advanced_batch_reaches_a_layer_however_it_is_called(call):
    if call is in_a_region and torch.__version__ < "2.12":
        pytest.skip("PyTorch cannot compile a custom op that writes in a region")
    layer, (q, k, v) = attention(), tokens(3)
    lengths, slots = ints([0]), torch.tensor([-1])

    @torch.compile(backend="attnfuse", fullgraph=True)
    def step(*inputs):
        lengths.add_(1), slots.add_(1)
        return call(layer, *inputs)

    batch = serving.AttentionMetadata(ints([0, 1]), lengths, ints([[0]]))
    with serving.set_forward_context(batch, slots), torch.no_grad():
        for n in (1, 2, 3):
            out = step(*(x[n - 1 : n].clone() for x in (q, k, v)))
            assert_close(out, expected(q[n - 1 : n], k[:n], v[:n]))
