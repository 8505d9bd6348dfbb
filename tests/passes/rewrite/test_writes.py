"""Cache writes and reads, through Inductor, which is what would copy a cache."""

import copy

import pytest
import torch

import attnfuse
from examples import append_attention, paged_eager_attention, slice_written_cache
from tests.compare import Ran, assert_same, compare
from tests.probes import fused, graphs_compiled, largest_allocation, ops_run

CAPACITY, HEADS, NEW, SIZE = 2000, 2, 3, 16
both_shapes = pytest.mark.parametrize(
    "dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "dynamic"]
)


def attend(q, k, v, positions):
    future = torch.arange(k.shape[-2]) > positions[:, None]
    return (q @ k.mT).masked_fill(future, -torch.inf).softmax(-1) @ v


def by_index_copy(q, k, v, positions, pool):
    pool[1, 0].index_copy_(1, positions, k)
    pool[1, 1].index_copy_(1, positions, v)
    return attend(q, pool[1, 0], pool[1, 1], positions)


def by_index_put(q, k, v, positions, pool):
    for layer in pool:
        layer[0][:, positions], layer[1][:, positions] = k, v
        q = k = attend(q, layer[0], layer[1], positions)
    return q


def by_scatter(q, k, v, positions, pool):
    index = positions[None, :, None].expand_as(k)
    k, v = pool[0, 0].scatter_(1, index, k), pool[0, 1].scatter_(1, index, v)
    return attend(q, k, v, positions)


def by_slices(q, k, v, positions, pool):
    pool[0, 0, :, 70 : 70 + NEW], pool[0, 1, :, 70 : 70 + NEW] = k, v
    return attend(q, pool[0, 0], pool[0, 1], positions)


def as_a_ring_after_reading(q, k, v, positions, pool):
    out = attend(q, pool[0, 0], pool[0, 1], positions)
    pool[0, 0].index_copy_(1, positions % 50, k)
    pool[0, 1].index_copy_(1, positions % 50, v)
    return out


def through_pages(q, k, v, positions, pool):
    pages = pool[1].unflatten(2, (-1, 10))
    table = torch.arange(CAPACITY // 10).flip(0)
    for which, new in enumerate((k, v)):
        pages[which][:, table[positions // 10], positions % 10] = new
    return attend(q, *(pages[which][:, table].flatten(1, 2) for which in (0, 1)), positions)


def step_inputs():
    q, k, v = torch.randn(3, HEADS, NEW, SIZE).clone().unbind()
    pool = torch.randn(2, 2, HEADS, CAPACITY, SIZE) / 2
    return q.clone(), k.clone(), v.clone(), torch.arange(70, 70 + NEW), pool


def assert_no_copy(function, args, cache, dynamic):
    compiled = torch.compile(function, backend="attnfuse", dynamic=dynamic, fullgraph=True)
    with torch.no_grad():
        compiled(*args)
        assert 0 < largest_allocation(lambda: compiled(*args)) < cache.nbytes / 2


@both_shapes
@pytest.mark.parametrize(
    "step, layers",
    [
        (by_index_copy, 1),
        (by_index_put, 2),
        (by_scatter, 1),
        (by_slices, 1),
        (as_a_ring_after_reading, 1),
        (through_pages, 1),
    ],
)
def test_a_pool_is_written_in_one_launch_and_never_copied(step, layers, dynamic):
    args = step_inputs()
    ran = compare(step, *args, backend="attnfuse", dynamic=dynamic)
    assert ran == Ran(sites=layers, updates=layers, softmaxes=0)
    assert_no_copy(step, args, args[-1][0, 0], dynamic)


def separate(q, k, v, positions, k_cache, v_cache):
    k_cache.index_copy_(1, positions, k)
    v_cache.index_copy_(1, positions, v)
    return attend(q, k_cache, v_cache, positions)


@both_shapes
def test_inputs_that_share_storage_get_the_native_write(dynamic):
    *args, pool = step_inputs()
    args = (*args, pool[1, 0], pool[1, 1])
    assert compare(separate, *args, backend="attnfuse", dynamic=dynamic) == Ran(1, 0, 0)
    assert_no_copy(separate, args, args[-1], dynamic)
    assert [write.op for write in attnfuse.explain(separate)(*args).writes] == ["native"] * 2


@both_shapes
@pytest.mark.parametrize(
    "split",
    [lambda x: x.transpose(0, 1).unbind(1), lambda x: x.view(HEADS, 2, -1, SIZE).unbind(1)]
    + [lambda x: (x.flatten(0, 1)[:HEADS], x.flatten(0, 1)[1 : HEADS + 1])],
    ids=["apart", "interleaved", "overlapping"],
)
def test_one_function_serves_each_layers_views_of_a_pool(split, dynamic):
    *args, ours = step_inputs()
    theirs = ours.clone()
    for layers in ((0, 1), (1, 0)):  # the second time, from Inductor's cache
        torch.compiler.reset()
        compiled = torch.compile(separate, backend="attnfuse", dynamic=dynamic)
        for layer in layers:
            args[1] += 1
            found = compiled(*args, *split(ours[layer]))
            assert_same((found, ours), (separate(*args, *split(theirs[layer])), theirs))


@pytest.mark.parametrize("shared", [False, True], ids=["kv_update", "native"])
@pytest.mark.parametrize("index", [CAPACITY, -1])
def test_an_index_out_of_range_raises_before_any_write(index, shared):
    *args, pool = step_inputs()
    args[3][-1] = index
    caches = list(pool[0]) if shared else [cache.clone() for cache in pool[0]]
    before = copy.deepcopy(caches)
    with pytest.raises(IndexError, match=f"index {index} .*out of range"):
        torch.compile(separate, backend="attnfuse")(*args, *caches)
    assert_same(caches, before)


def test_an_fp8_cache_is_scaled_inside_the_ops():
    def step(q, k, v, positions, cache, scale):
        for which, new in enumerate((k, v)):
            cache[which, :, 70 : 70 + NEW] = (new / scale).clamp(-448, 448).to(cache.dtype)
        return attend(q, cache[0].float() * scale, cache[1].float() * scale, positions)

    *args, pool = step_inputs()
    args = (*args, pool[0].to(torch.float8_e4m3fn), torch.tensor(0.25))
    assert compare(step, *args, backend="attnfuse") == Ran(1, 1, 0)
    assert_no_copy(step, args, args[-2][0], dynamic=False)


@both_shapes
def test_pointwise_work_on_the_old_contents_is_not_delayed_past_the_write(dynamic):
    def step(cache, new, slots):
        old = cache * 2
        cache.index_copy_(1, slots, new)
        return old + cache, (new @ old.mT).softmax(-1) @ cache

    args = torch.randn(2, 5, 8), torch.randn(2, 1, 8), torch.tensor([3])
    assert compare(step, *args, backend="attnfuse", dynamic=dynamic) == Ran(1, 1, 0)


@pytest.mark.parametrize(
    "copied",
    [torch.clone, lambda x: torch.cat([x]).clone()[0], lambda x: torch.empty_like(x).copy_(x)],
    ids=["clone", "a chain", "copy_"],
)
def test_a_returned_copy_of_a_written_cache_is_a_copy(copied):
    def step(pool, new, slots):
        pool[1].index_copy_(1, slots, new)
        between = copied(pool[1])
        pool[1].index_copy_(1, slots - 1, new * 2)
        return between, copied(pool)

    args = torch.randn(2, 2, 5, 8), torch.randn(2, 1, 8), torch.tensor([3])
    assert compare(step, *args, backend="attnfuse").updates == 2


@pytest.mark.parametrize("threads", [1, 2])
def test_a_fused_loop_still_waits_for_the_write(threads):
    """It needs `fusion_order`, and so must not find its code in Inductor's cache."""

    def step(pool, other, new):
        x = (new @ other.mT).softmax(-1) @ pool[0] + other
        pool.flatten(0, 1)[1:3][:, 1:] = pool[1][:, :-1].clone()
        first = x[:, :1].expand_as(x)
        pool[1][:, 3:4] = new
        return x + pool[1], first

    args = torch.randn(2, 2, 5, 8), torch.randn(2, 5, 8), torch.randn(2, 1, 8)
    options = {"fx_graph_cache": False, "cpp.threads": threads}
    with torch._functorch.config.patch(enable_autograd_cache=False):
        assert compare(step, *args, backend="attnfuse", options=options) == Ran(1, 2, 0)


def test_a_view_of_inputs_that_overlap_can_be_returned():
    def step(pool, layer, new, slots):
        pool[1][:, slots] = new
        pool[0].mul_(2)
        return (new @ layer.mT).softmax(-1) @ layer, pool[0], layer

    pool, rest = torch.randn(2, 2, 5, 8), (torch.randn(2, 1, 8), torch.tensor([3]))
    assert compare(step, pool, pool[1], *rest, backend="attnfuse").sites == 1


def shifted(cache):
    cache[1:] = cache[:-1].clone()
    return cache.sum(0)


def rolled(cache):
    cache.copy_(cache.roll(1, 0))
    return cache.sum(0)


def reversed_by_index(cache):
    cache[torch.arange(len(cache)).flip(0)] = cache.clone()
    return cache.sum(0)


@pytest.mark.parametrize("move", [shifted, rolled, reversed_by_index])
@pytest.mark.parametrize(
    "shape, dtype", [((40, 2, 16), torch.float32), ((40,), torch.int64), ((40, 8), torch.float64)]
)
def test_a_source_that_overlaps_its_destination(move, shape, dtype):
    compare(move, torch.randint(100, shape).to(dtype), backend="attnfuse")


@both_shapes
def test_the_paged_form_fuses_whole(dynamic):
    step, args = paged_eager_attention.step, paged_eager_attention.make_batch()
    assert compare(step, *args, backend="attnfuse", dynamic=dynamic) == Ran(2, 2, 0)
    context = torch.empty(len(args[4]["full"]), *args[1].shape[-2:])  # what a gather would make
    assert_no_copy(step, args, context, dynamic)


def test_the_slice_written_form_fuses_whole_and_compiles_once_for_all_positions():
    theirs, prompt = slice_written_cache.Attention(), torch.randn(2, 12, 256)
    ours = torch.compile(copy.deepcopy(theirs), backend="attnfuse", fullgraph=True)
    found, expected = (slice_written_cache.decode(m, prompt, steps=30) for m in (ours, theirs))
    assert_same((found, ours.k_cache, ours.v_cache), (expected, theirs.k_cache, theirs.v_cache))
    assert graphs_compiled() <= 3
    token = torch.randn(2, 1, 256)
    with torch.no_grad():
        with ops_run() as names:
            ours(token)
        assert (fused(names), names["attnfuse::kv_update"]) == (1, 1)
        assert largest_allocation(lambda: ours(token)) < ours.k_cache[:2, :, :, :42].nbytes


@pytest.mark.parametrize("mask_shape", [(), (2,), (2, 8)])
def test_the_append_form_reads_its_chunks_where_they_lie(mask_shape):
    function = append_attention.append_attention
    args = append_attention.make_inputs(mask_shape=mask_shape)
    assert compare(function, *args, backend="attnfuse") == Ran(1, 0, 0)
    assert_no_copy(function, args, args[3][0], dynamic=False)
