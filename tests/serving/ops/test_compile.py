"""The serving API under torch.compile: one graph, eager's results, and no copy of a cache."""

import copy

import pytest
import torch

from attnfuse import serving
from attnfuse.serving.ops import ragged
from tests.compare import agree
from tests.probes import graphs_compiled, largest_allocation
from tests.serving.layers import test_attention as layers
from tests.serving.layers.test_mla import Latent
from tests.serving.ops.test_decode import ANGLES, DECODE, append_call, kvcache_call, split_caches
from tests.serving.oracle import E4M3, Batch, bits, fresh_name, ints, to

slow = pytest.mark.slow


def flash(q, k, v, k_cache, v_cache, slots, starts, lengths, table):
    serving.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "auto", None, None)
    lengths = {"max_seqlen_q": q.shape[0], "max_seqlen_k": 64, "seqused_k": lengths}
    return serving.flash_attn_varlen_func(q, k_cache, v_cache, starts, block_table=table, **lengths)


def kvcache(q, k, v, k_cache, v_cache, slots, starts, lengths, table):
    new = {"k": k[None], "v": v[None], "cache_seqlens": lengths - q.shape[0], "block_table": table}
    return serving.flash_attn_with_kvcache(q[None], k_cache, v_cache, **new, causal=True)[0]


def split(q, k, v, k_cache, v_cache, slots, starts, lengths, table):
    k_cache, v_cache = k_cache.view(-1, 2, 4, 16, 4), v_cache.view(-1, 2, 16, 16)
    serving.reshape_and_cache(k, v, k_cache, v_cache, slots, "auto", 1.0, 1.0)
    out = torch.zeros_like(q)
    serving.paged_attention_v1(out[1:2], q[:1], k_cache, v_cache, 2, 0.2, table, lengths, 16, 64)
    return out


def latent(q, k, v, k_cache, v_cache, slots, starts, lengths, table):
    serving.concat_and_cache_mla(k.flatten(1)[:, :24], v[:, 0, :8], v_cache.flatten(2), slots)
    return q + 1


def pages(q, k, v, k_cache, v_cache, slots, starts, lengths, table):
    serving.copy_blocks([k_cache], [v_cache], table)
    serving.swap_blocks(k_cache, v_cache, table + 5)
    return q + 1


def fp8(q, k, v, k_cache, v_cache, slots, starts, lengths, table):
    """As vLLM does it: bytes, viewed as fp8 in the graph."""
    k_cache, v_cache = k_cache.view(E4M3), v_cache.view(E4M3)
    serving.reshape_and_cache_flash(k, v, k_cache, v_cache, slots, "fp8", 0.5, 0.5)
    lengths = {"seqused_k": lengths, "block_table": table}
    return serving.flash_attn_varlen_func(q, k_cache, v_cache, starts, **lengths)


def interleaved(layer):
    return layer.view(-1, 2, *layer.shape[2:]).unbind(1)


# How a pool [layers, 2, pages, ...] is cut into K and V: before the graph, and inside it.
CUTS = {
    "indexed inside": (lambda pool, n: [pool], lambda pool: (pool[1, 0], pool[1, 1])),
    "unbound inside": (lambda pool, n: [pool[n]], lambda layer: layer.unbind()),
    "unbound outside": (lambda pool, n: pool[n].unbind(), lambda *both: both),
    "interleaved inside": (lambda pool, n: [pool[n]], interleaved),
    "interleaved outside": (lambda pool, n: interleaved(pool[n]), lambda *both: both),
}
QUICK = {(flash, "indexed inside"), (flash, "interleaved outside"), (fp8, "unbound inside")}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("step", "cut"),
    [
        pytest.param(step, cut, marks=() if (step, cut) in QUICK else slow)
        for step in (flash, kvcache, split, latent, pages, fp8)
        for cut in CUTS
        if step is flash or cut in ("unbound inside", "interleaved outside")
    ],
)
def test_views_of_one_pool_are_written_in_place(reference, step, cut, dynamic):
    outside, inside = CUTS[cut]

    def function(caches, q, k, v, *rest):
        return step(q, k, v, *inside(*caches), *rest)

    compiled = torch.compile(function, backend="attnfuse", fullgraph=True, dynamic=dynamic)
    for layer, tokens, count in ((1, 5, 512), (2, 7, 600) if dynamic else (2, 5, 512)):
        theirs = torch.randn(3, 2, count, 16, 2, 16)
        theirs = bits(theirs.to(E4M3)) if step is fp8 else theirs
        ours, batch = theirs.clone(), (ints([0, tokens]), ints([tokens + 2]), ints([[3, 1]]))
        args = torch.randn(tokens, 4, 16), *torch.randn(2, tokens, 2, 16), torch.arange(tokens) + 50
        expected = function(outside(theirs, layer), *args, *batch)
        call = outside(ours, layer), *args, *batch
        torch.testing.assert_close(compiled(*call), expected)
        assert torch.equal(ours, theirs)
    assert largest_allocation(lambda: compiled(*call)) < ours[0, 0].nbytes / 4


@pytest.mark.parametrize("backend", ["attnfuse", "inductor"])
def test_overlapping_views_are_written_where_each_call_has_them(reference, backend):
    def step(k, k_cache, v_cache):
        serving.reshape_and_cache_flash(k, k + 1, k_cache, v_cache, torch.arange(3))

    compiled, ours = torch.compile(step, backend=backend), torch.zeros(2, 5, 16, 2, 8)
    theirs = ours.clone()
    for layer, k in enumerate(torch.randn(2, 3, 2, 8)):
        compiled(k, ours[layer, :4], ours[layer, 1:])
        step(k, theirs[layer, :4], theirs[layer, 1:])
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("write", [serving.reshape_and_cache_flash, serving.copy_blocks])
def test_plain_inductor_reads_the_old_contents_before_the_write(reference, write):
    """Inductor's reordering for locality happens to hide the fault here, so it is switched off."""

    def step(k, k_cache, v_cache):
        old = k_cache * 2, v_cache * 2
        if write is serving.copy_blocks:
            write([k_cache], [v_cache], torch.tensor([[0, 1]]))
        else:
            write(k, k + 1, k_cache, v_cache, torch.arange(3))
        return old[0] + k_cache, old[1] + v_cache

    caches = [torch.randn(2, 16, 2, 8) for _ in "kv"]
    options = {"reorder_for_locality": False, "fx_graph_cache": False}
    agree(step, torch.randn(3, 2, 8), *caches, backend="inductor", options=options)


@pytest.mark.parametrize("clear", [lambda x: x.mul_(0), lambda x: x[0].zero_()], ids=["all", "K"])
@pytest.mark.parametrize("dim", [0, 1], ids=["dense", "with gaps"])
def test_a_write_after_pytorchs_own_to_a_layer_of_a_pool(reference, clear, dim):
    def step(layer, k):
        clear(layer)
        serving.reshape_and_cache_flash(k, -k, layer[0], layer[1], torch.arange(3))

    ours, k = torch.randn(2, 2, 2, 4, 2, 8), torch.randn(3, 2, 8)
    theirs = ours.clone()
    torch.compile(step, backend="attnfuse")(ours.select(dim, 1), k)
    step(theirs.select(dim, 1), k)
    assert torch.equal(ours, theirs)


def test_layers_of_one_pool_in_inference_mode(reference):
    def model(pool, q, k, v, *rest):
        for layer in range(3):
            q = flash(q, k + q[:, :2], v, *pool[layer].unbind(), *rest)
        return q

    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    with torch.inference_mode():
        theirs = torch.randn(3, 2, 512, 16, 2, 16)
        ours, batch = theirs.clone(), (ints([0, 5]), ints([7]), ints([[3, 1]]))
        args = torch.randn(5, 4, 16), *torch.randn(2, 5, 2, 16), torch.arange(5) + 50, *batch
        torch.testing.assert_close(compiled(ours, *args), model(theirs, *args))
        assert torch.equal(ours, theirs)
        assert largest_allocation(lambda: compiled(ours, *args)) < ours[0, 0].nbytes / 4


def calls():
    """A call of each public function, by name."""
    batch, decode, x = Batch(), Batch(DECODE), torch.randn(25, 32)
    q, k, v, cu_q, cu_k, *longest = batch.packed()
    cos_sin, lse = torch.cat([ANGLES.cos(), ANGLES.sin()], 1), torch.randn(2, 4, 25)
    scores = {"softmax_scale": 0.3, "window_size": [9, 2], "softcap": 2.0}
    scores |= {"alibi_slopes": torch.rand(4), "return_softmax_lse": True}
    rotary = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
    paged = decode.q, *split_caches(decode, decode.ks, decode.vs), 2, 0.25, decode.table
    paged += decode.used, 16, 70, None, "auto", 1.0, 1.0, 1, 2, 3, 16, 1
    fused = {"cos_sin_cache": cos_sin, "q_norm_weight": x[0, :16], "mask_offset": ints([0, 3] * 25)}
    qkv = torch.randn(25, 96)
    ipex = q, k, v, q + 1, cu_q, cu_k, None, *longest, 0.0, 0.3, False, True, False, None, 4, -1, 0
    return {
        "flash_attn_varlen_func": ((), batch.paged() | scores | {"out": q + 1, "s_aux": x[0, :4]}),
        "flash_attn_with_kvcache": ((), kvcache_call(Batch(((3, 9), (3, 40)))) | scores | rotary),
        "paged_attention_v2": ((decode.q + 1, x, x, x, *paged), {}),
        "varlen_attention": (ipex, {}),
        "append_attention": (append_call(batch), fused),
        "merge_attn_states": ((q + 1, q, lse[0], q * 2, lse[1], lse[0] + 1), {}),
        "rotary_embedding": ((torch.arange(25), qkv[:, :64].clone(), x, 16, cos_sin, True), {}),
        "fused_add_rms_norm": ((x, x * 2, torch.rand(32), 1e-6), {}),
        "gelu_tanh_and_mul": ((torch.zeros(25, 16), x), {}),
        "scaled_fp8_quant": ((x,), {"num_token_padding": 30, "use_per_token_if_dynamic": True}),
    }


@pytest.mark.parametrize(
    ("backend", "dynamic"),
    [
        ("eager", False),
        ("eager", True),
        pytest.param("inductor", False, marks=slow),
        pytest.param("attnfuse", True, marks=slow),
    ],
)
@pytest.mark.parametrize("name", list(calls()))
def test_one_graph_gives_eager_results(reference, name, backend, dynamic):
    function, theirs = getattr(serving, name), calls()[name]
    ours = copy.deepcopy(theirs)
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)
    found, expected = compiled(*ours[0], **ours[1]), function(*theirs[0], **theirs[1])
    torch.testing.assert_close(
        *map(tensors_of, ((found, ours), (expected, theirs))), equal_nan=True
    )


@slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_in_place_ops_on_views_and_on_their_own_inputs(dynamic):
    def function(qkv, x, parts, lse, cos_sin):
        q, k, _ = qkv.split([64, 32, 32], 1)
        serving.rotary_embedding(torch.arange(q.shape[0]), q, k, 16, cos_sin, True)
        serving.merge_attn_states(parts[0], parts[0], lse[0], parts[1], lse[1], lse[0])
        hidden = k @ x.T @ x
        serving.fused_add_rms_norm(hidden, x, cos_sin[:2].flatten(), 1e-6)
        return hidden

    shapes = (25, 128), (25, 32), (2, 25, 4, 16), (2, 4, 25), (80, 16)
    theirs = [torch.randn(shape) / 4 for shape in shapes]
    ours, compiled = copy.deepcopy(theirs), torch.compile(function, fullgraph=True, dynamic=dynamic)
    torch.testing.assert_close((compiled(*ours), ours), (function(*theirs), theirs))


def tensors_of(tree):
    leaves = torch.utils._pytree.tree_leaves(tree)
    return [leaf.float() for leaf in leaves if isinstance(leaf, torch.Tensor)]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("attnfuse", marks=slow)])
def test_training_with_dropout_under_checkpointing(reference, backend):
    """The output is linear in v, so its gradient tells whether backward saw the same mask."""
    q, k, v, *rest = Batch().packed()

    def loss(v):
        attend = serving.flash_attn_varlen_func
        options = {"dropout_p": 0.5, "use_reentrant": False}
        return torch.utils.checkpoint.checkpoint(attend, q, k, v, *rest, **options).sum()

    total = torch.compile(loss, backend=backend, fullgraph=True)(v.requires_grad_())
    total.backward()
    torch.testing.assert_close((v.grad.double() * v).sum().float(), total)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["attnfuse", pytest.param("inductor", marks=slow), "eager"])
def test_one_graph_serves_every_batch_and_keeps_an_unused_layers_write(device, backend):
    config, name = serving.CacheConfig(16, "fp8_e5m2", True), fresh_name()
    shape = {"num_heads": 4, "head_size": 16, "scale": 0.25, "num_kv_heads": 2}
    first = serving.Attention(**shape, cache_config=config, prefix=name).to(device)
    sharing = {"prefix": fresh_name(), "kv_sharing_target_layer_name": name}
    second = serving.Attention(**shape, cache_config=config, **sharing).to(device)

    @torch.compile(backend=backend, fullgraph=True, dynamic=True)
    def model(q, k, v):
        first(q, k, v)
        return second(q, None, None, q.shape)

    for lengths in (((5, 5), (40, 40)), ((7, 7),), ((3, 3), (1, 1), (9, 9))):
        batch = Batch(lengths)
        first.kv_cache = torch.full((2, batch.pages, 16, 2, 16), 255, device=device).byte()
        with serving.set_forward_context(batch.metadata(device)):
            out = model(*layers.inputs(batch, device))
        batch.store_as(torch.float8_e5m2, *to("cpu", (first._k_scale, first._v_scale)))
        batch.check(out.view(-1, 4, 16), causal=True)
    assert first._k_scale != 1
    assert graphs_compiled() == 1


@pytest.mark.parametrize("backend", ["eager", "attnfuse"])
def test_mla_in_one_graph(reference, backend):
    case = Latent(((20, 20), (1, 70)))
    compiled = torch.compile(case.layer, backend=backend, fullgraph=True, dynamic=True)
    torch.testing.assert_close(case.run(compiled), case.expected(causal=True))


class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
    """Keeps a copy of the first call of each of attnfuse's ops."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "attnfuse" and op not in self.calls:
            # opcheck would take a NaN for a difference.
            self.calls[op] = torch.utils._pytree.tree_map_only(
                torch.Tensor, lambda x: x.detach().nan_to_num(), args
            )
        return op(*args, **kwargs or {})


def test_opcheck_on_every_op(reference):
    batch, case = Batch(), Latent(((2, 5),))
    layer = layers.make(batch, cache_config=serving.CacheConfig(calculate_kv_scales=True))
    q, *packed = batch.packed()
    pool, table = torch.randn(2, 8, 16, 2, 16), ints([[3, 1]])
    metadata = {layer.layer_name: batch.metadata(), case.layer.layer_name: case.cached.metadata()}

    def writes(pool):
        kvcache(q[:3], q[:3, :2], q[:3, 2:], *pool, None, None, ints([7]), table)
        serving.copy_blocks([pool[0]], [pool[1]], table)

    with serving.set_forward_context(metadata), Recorder() as recorder:
        writes(pool)
        serving.flash_attn_varlen_func(q.clone().requires_grad_(), *packed).sum().backward()
        layer(*layers.inputs(batch))
        case.layer(*case.inputs())
    recorded, ops = recorder.calls, torch.ops.attnfuse
    recorded[ragged.ragged_attention_with_stats][0][0].requires_grad_()
    geometry = pool, pool.dtype, pool[1].shape, pool[1].stride(), pool[0].nbytes
    _, sources, *rest = recorded[ops.write_slots.default]
    recorded[ops.write_slots_in_base.default] = *geometry, sources[:1], *rest
    recorded[ops.copy_pages_in_base.default] = *geometry, *recorded[ops.copy_pages.default][1:]
    for op, width in ((serving.unified_attention, 16), (serving.unified_mla_attention, 12)):
        inputs, name = recorded[op][:3], recorded[op][3]
        with_output = getattr(ops, f"{op.__name__.partition('.')[0]}_with_output").default
        recorded[with_output] = *inputs, torch.zeros(len(inputs[0]), 4, width), name
    assert len(recorded) == 15
    with serving.set_forward_context(metadata):
        for op, args in recorded.items():
            torch.library.opcheck(op, args)
