"""flash-attn's functions for training, its padded rows, and trees, against dense attention."""

import inspect

import pytest
import torch

from attnfuse import serving
from tests.kernels.programs import assert_accurate
from tests.serving.ops.test_compile import Recorder
from tests.serving.ops.test_decode import ANGLES, append_call, kvcache_call
from tests.serving.ops.test_varlen import SINKS, SLOPES
from tests.serving.oracle import F32, F64, Batch, bits, dense, ints, to

SHARED = "dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic"
STARTS = ints([0, 9, 18])
# Each function's leading parameters, and its arguments from q, k and v [2, 9, heads, d].
SPELLINGS = {
    "flash_attn_func": ("q k v", lambda *qkv: qkv),
    "flash_attn_qkvpacked_func": ("qkv", lambda *qkv: [torch.stack(qkv, 2)]),
    "flash_attn_kvpacked_func": ("q kv", lambda q, *kv: [q, torch.stack(kv, 2)]),
    "flash_attn_varlen_qkvpacked_func": (
        "qkv cu_seqlens max_seqlen",
        lambda *qkv: [torch.stack(qkv, 2).flatten(0, 1), STARTS.long().to(qkv[0].device), 9],
    ),
    "flash_attn_varlen_kvpacked_func": (
        "q kv cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k",
        lambda q, *kv: [
            q.flatten(0, 1),
            torch.stack(kv, 2).flatten(0, 1),
            *[STARTS.long().to(q.device)] * 2,
            9,
            9,
        ],
    ),
}


def with_gradients(function, tensors, dtype, device="cpu"):
    leaves = [x.to(device, dtype).requires_grad_() for x in map(torch.clone, tensors)]
    out = function(*leaves).reshape(tensors[0].shape)
    seed = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return [x.detach().cpu() for x in (out, *torch.autograd.grad(out, leaves, seed))]


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_parameters_are_in_flash_attns_order(name):
    expected = f"{SPELLINGS[name][0]} {SHARED} return_attn_probs s_aux".split()
    assert list(inspect.signature(getattr(serving, name)).parameters) == expected


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPELLINGS)
def test_results_and_gradients(device, name):
    def ours(q, k, v, sinks):
        options = 0.0, 0.4, True, (5, None), 1.5, SLOPES.to(device)
        return getattr(serving, name)(*SPELLINGS[name][1](q, k, v), *options, s_aux=sinks)

    def plain(q, k, v, sinks):
        options = True, (5, -1), 0.4, 1.5, SLOPES
        return torch.stack([dense(*x, *options, s_aux=sinks)[0] for x in zip(q, k, v)])

    tensors = [*torch.randn(3, 2, 9, 4, 16), SINKS]
    found = with_gradients(ours, tensors, F32, device)
    for results in zip(found, *(with_gradients(plain, tensors, dtype) for dtype in (F64, F32))):
        assert_accurate(*results)


@pytest.mark.parametrize(("queries", "keys"), [(3, 7), (7, 3), (0, 3), (3, 0)])
def test_unequal_lengths_grouped_heads_and_the_log_sum_exp(reference, queries, keys):
    q, (k, v) = torch.randn(2, 4, queries, 8).transpose(1, 2), torch.randn(2, 2, keys, 2, 8)
    out, lse, _ = serving.flash_attn_func(q, k, v, causal=True, return_attn_probs=True)
    expected = [torch.stack(x) for x in zip(*(dense(*x, causal=True) for x in zip(q, k, v)))]
    torch.testing.assert_close([out, lse], expected)


def test_one_graph_trains_at_every_length(reference):
    def loss(qkv):
        return serving.flash_attn_qkvpacked_func(qkv, causal=True).square().sum()

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True, dynamic=True)
    for length, stance in ((5, "default"), (11, "fail_on_recompile")):
        qkv = torch.randn(2, length, 3, 4, 8, requires_grad=True)
        with torch.compiler.set_stance(stance):
            found = torch.autograd.grad(compiled(qkv), qkv)
        torch.testing.assert_close(found, torch.autograd.grad(loss(qkv), qkv))


@pytest.mark.parametrize(
    "kernel", ["cpu", pytest.param("triton", marks=pytest.mark.slow)], indirect=True
)
def test_opcheck(device):
    qkv = torch.randn(2, 9, 3, 4, 16, device=device, requires_grad=True)
    options = 0.0, 0.4, True, (5, None), 1.5, SLOPES.to(device)
    with Recorder() as recorder:
        serving.flash_attn_qkvpacked_func(qkv, *options, s_aux=SINKS.to(device)).sum().backward()
    assert len(recorder.calls) == 2
    next(iter(recorder.calls.values()))[0][0].requires_grad_()
    for op, args in recorder.calls.items():
        torch.library.opcheck(op, args)


@pytest.mark.gpu
def test_a_nan_query_is_not_taken_for_an_empty_row(device):
    q, k, v = torch.randn(3, 1, 4, 1, 16, device=device)
    q[0, 1] = torch.nan
    lse = serving.flash_attn_func(q, k, v, return_attn_probs=True)[1]
    assert lse.isnan().flatten().tolist() == [False, True, False, False]


def test_unpadding_and_padding():
    x = torch.randn(2, 4, 3, requires_grad=True)
    mask, unused = ints([[0, 1, 1, 0], [1, 1, 0, 1]]), ints([[0, 0, 0, 1], [0, 0, 0, 0]])
    tokens, places, starts, longest, used = serving.unpad_input(x, mask, unused)
    assert torch.equal(tokens, x[(mask + unused).bool()]) and longest == 3
    torch.testing.assert_close([starts, used], [ints([0, 3, 6]), ints([2, 3])])
    assert torch.equal(serving.index_first_axis(x.flatten(0, 1), places), tokens)
    again = serving.pad_input(*serving.unpad_input(x, mask.bool())[:2], 2, 4)
    assert torch.equal(again, x * mask[..., None])
    assert torch.equal(torch.autograd.grad(again.sum(), x)[0], mask[..., None].expand_as(x))
    narrow = serving.pad_input(torch.ones(1, dtype=torch.float8_e4m3fn), ints([1]), 1, 2)
    assert narrow.float().tolist() == [[0, 1]]
    with pytest.raises(IndexError, match="indices"):
        serving.pad_input(tokens, places, 2, 3)
    with pytest.raises(ValueError, match="hidden_states"):
        serving.unpad_input(x, mask[:, :3])


@pytest.mark.gpu
@pytest.mark.parametrize("new", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_a_padded_decode_row_among_sinks(device, new):
    batch = Batch(((new, 20), (new, 5), (new, 33)))
    call = to(device, kvcache_call(batch) | {"s_aux": SINKS})
    expected = batch.pool(batch.ks)
    expected.flatten(0, 1)[batch.slots(1)[-new:]] = torch.nan
    call["cache_seqlens"][1] = call["block_table"][1] = -1
    out = serving.flash_attn_with_kvcache(**call, causal=True).cpu()
    wanted = batch.expected(causal=True, s_aux=SINKS)[0].float().view(out.shape)
    torch.testing.assert_close(out[::2], wanted[::2])
    assert not out[1].any() and torch.equal(bits(call["k_cache"]), bits(expected))


@pytest.mark.parametrize("appends", [True, False])
def test_padded_rows_with_rotation_or_nothing_to_append(reference, appends):
    call = kvcache_call(Batch(((2, 20), (2, 5))))
    call["cache_seqlens"][:] = call["block_table"][:] = -1
    call |= (
        {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
        if appends
        else {"k": None, "v": None}
    )
    before = bits(call["k_cache"]).clone()
    assert not serving.flash_attn_with_kvcache(**call, causal=True).any()
    assert torch.equal(bits(call["k_cache"]), before)


def under_trees(batch, trees):
    def each(n):
        queries, keys = batch.lengths[n]
        hidden = torch.nn.functional.pad(trees[n, :queries, :queries], (keys - queries, 0))
        return {"keep": lambda p, j: ~hidden}

    return each


@pytest.mark.gpu
def test_a_tree_hides_new_tokens_only(device):
    batch, trees = Batch(), torch.rand(4, 21, 21) < 0.5
    found = serving.flash_attn_varlen_func(**to(device, batch.paged() | {"tree_mask": trees}))
    batch.check(found, each=under_trees(batch, trees))


def test_a_tree_in_append_attention_is_on_top_of_causal(reference):
    batch, trees = Batch(), torch.rand(4, 19, 19) < 0.5
    found = serving.append_attention(*append_call(batch), tree_mask=trees)
    batch.check(found, each=under_trees(batch, trees), causal=True)


@pytest.mark.parametrize(
    "trees",
    [torch.zeros(4, 19, 19), *(torch.zeros(s).bool() for s in [(4, 8, 8), (4, 19, 70), (19, 19)])],
    ids=["float", "small", "oblong", "unbatched"],
)
def test_a_bad_tree_is_refused_before_the_write(reference, trees):
    call = append_call(Batch())
    before = bits(call[1]).clone()
    with pytest.raises((ValueError, IndexError), match="tree_mask"):
        serving.append_attention(*call, tree_mask=trees)
    assert torch.equal(bits(call[1]), before)
