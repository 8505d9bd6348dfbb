"""The ops that append to a cache or read vLLM's split layout, against dense attention."""

import math

import pytest
import torch

from attnfuse import serving
from tests.serving.oracle import BF16, E4M3, E5M2, F16, Batch, bits, ints, rotated, to

slow = pytest.mark.slow
DECODE = ((1, 1), (1, 70), (1, 33))
ANGLES = torch.randn(80, 6, generator=torch.Generator().manual_seed(0))


def split_caches(batch, ks, vs):
    k, v = batch.pool(ks), batch.pool(vs)
    k = k.unflatten(3, (-1, 16 // k.itemsize)).permute(0, 2, 3, 1, 4)
    return k.contiguous(), v.permute(0, 2, 3, 1).contiguous()


def paged_v1(batch, device, caches, *more):
    out = torch.empty_like(batch.q, device=device)
    rest = batch.kv_heads, batch.size**-0.5, batch.table, batch.used, batch.page, batch.max_k
    serving.paged_attention_v1(out, *to(device, (batch.q, *caches, *rest, *more)))
    return out


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape",
    [
        {},
        pytest.param({"page": 8, "size": 80, "heads": 6, "dtype": F16}, marks=slow),
        pytest.param({"page": 32, "size": 576, "kv_heads": 1, "dtype": BF16}, marks=slow),
    ],
    ids=str,
)
def test_paged_attention_v1(device, shape):
    batch = Batch(DECODE, **shape)
    slopes = torch.rand(batch.heads)
    found = paged_v1(batch, device, split_caches(batch, batch.ks, batch.vs), slopes, "auto", 1, 1)
    batch.check(found, alibi_slopes=slopes)


@pytest.mark.parametrize(
    ("name", "stored"), [("fp8_e5m2", E5M2), pytest.param("fp8", E4M3, marks=slow)]
)
def test_paged_attention_reads_fp8_from_bytes(device, name, stored):
    batch, v_scale = Batch(DECODE), torch.tensor([0.5, 0.03])
    caches = map(bits, split_caches(batch, *batch.store_as(stored, 0.125, v_scale)))
    batch.check(paged_v1(batch, device, caches, None, name, 0.125, v_scale))


@pytest.mark.parametrize("step", [2, pytest.param(-1, marks=slow), pytest.param(0, marks=slow)])
def test_block_sparsity(device, step):
    batch, rank, local, stride, block = Batch(DECODE, page=4), 1, 2, 5, 8
    caches = split_caches(batch, batch.ks, batch.vs)
    found = paged_v1(batch, device, caches, None, "auto", 1, 1, rank, local, stride, block, step)
    head = torch.arange(4)[:, None, None]
    offset = (rank * 4 + head) * step + 1 if step >= 0 else (rank * 2 + head // 2) * -step + 1

    def keep(p, j):
        return (j // block > p // block - local) | ((j // block + offset) % stride == 0)

    batch.check(found, keep=keep)


def test_paged_attention_v2_over_several_partitions(reference):
    batch = Batch(((1, 1100), (1, 3)))
    out, caches = torch.empty_like(batch.q), split_caches(batch, batch.ks, batch.vs)
    scratch = torch.empty(2, 4, 3), torch.empty(2, 4, 3), torch.empty(2, 4, 3, 16)
    rest = 2, 0.25, batch.table, batch.used, 16, 1100, None, "auto", 1.0, 1.0
    serving.paged_attention_v2(out, *scratch, batch.q, *caches, *rest)
    batch.check(out)


def turn(batch, neox, query_positions=None, dtype=torch.float32):
    """Apply the rotary embedding to this step's tokens, for the oracle."""
    for n, (queries, keys) in enumerate(batch.lengths):
        new = torch.arange(keys - queries, keys)
        at = new if query_positions is None else query_positions(new)
        batch.qs[n] = rotated(batch.qs[n], ANGLES[at].cos(), ANGLES[at].sin(), neox)
        turned = rotated(batch.ks[n][new], ANGLES[new].cos(), ANGLES[new].sin(), neox)
        batch.ks[n] = torch.cat([batch.ks[n][: keys - queries], turned])


def kvcache_call(batch):
    count = len(batch.lengths)
    q, k, v = (batch.new(x) if x else batch.q for x in (None, batch.ks, batch.vs))
    call = {name: x.unflatten(0, (count, -1)) for name, x in zip("qkv", (q, k, v))}
    call |= {"k_cache": batch.pool(batch.ks, False), "v_cache": batch.pool(batch.vs, False)}
    return call | {"cache_seqlens": batch.used - batch.max_q, "block_table": batch.table}


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [{}, pytest.param({"page": 3, "size": 80, "dtype": BF16}, marks=slow)], ids=str
)
def test_with_kvcache_appends_to_pages(device, shape):
    batch = Batch(((3, 3), (3, 65), (3, 18)), **shape)
    call = to(device, kvcache_call(batch))
    out, lse = serving.flash_attn_with_kvcache(**call, causal=True, return_softmax_lse=True)
    batch.check(out.flatten(0, 1), lse.transpose(0, 1).flatten(1), causal=True)
    assert torch.equal(bits(call["k_cache"]), bits(batch.pool(batch.ks)))
    assert torch.equal(bits(call["v_cache"]), bits(batch.pool(batch.vs)))
    assert torch.equal(call["cache_seqlens"].cpu(), batch.used - 3)


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("options", [{"causal": True}, {"window_size": (5, -1)}, {}], ids=str)
def test_with_kvcache_rotates(reference, interleaved, options):
    batch = Batch(((3, 3), (3, 65)))
    call = kvcache_call(batch) | {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}
    out = serving.flash_attn_with_kvcache(**call, **options, rotary_interleaved=interleaved)
    turn(batch, not interleaved, None if options else lambda new: new[:1].expand(3))
    batch.check(out.flatten(0, 1), **options)
    torch.testing.assert_close(call["k_cache"], batch.pool(batch.ks).float(), equal_nan=True)


def test_with_kvcache_picks_rows_and_skips_left_padding(device):
    batch, rows, pads = Batch(((2, 9), (2, 66))), [3, 1], [5, 0]
    call, whole = kvcache_call(batch), torch.full((2, 4, 72, 2, 16), math.nan)
    before = whole.clone()
    for n, (row, pad, (_, keys)) in enumerate(zip(rows, pads, batch.lengths)):
        whole[:, row, pad : pad + keys] = torch.stack([batch.ks[n], batch.vs[n]])
        before[:, row, pad : pad + keys - 2] = whole[:, row, pad : pad + keys - 2]
    call |= {"cache_batch_idx": ints(rows), "cache_leftpad": ints(pads), "block_table": None}
    call["cache_seqlens"] += ints(pads)
    before = before.to(device)
    call = to(device, call) | {"k_cache": before[0], "v_cache": before[1]}
    batch.check(serving.flash_attn_with_kvcache(**call, causal=True).flatten(0, 1), causal=True)
    assert torch.equal(bits(before), bits(whole))


@pytest.mark.parametrize("length", [None, 7])
def test_with_kvcache_only_reads_without_new_keys(reference, length):
    batch = Batch(((2, 12),))
    q, k, v = (x[None] for x in batch.packed()[:3])
    out = serving.flash_attn_with_kvcache(q, k, v, cache_seqlens=length, softcap=2.0)
    batch.ks, batch.vs = [k[0, :length]], [v[0, :length]]
    batch.check(out[0], softcap=2.0)


def append_call(batch):
    qkv = torch.cat([batch.q, batch.new(batch.ks), batch.new(batch.vs)], 1)
    caches = batch.pool(batch.ks, False), batch.pool(batch.vs, False)
    return qkv, *caches, batch.cu_q, batch.used - batch.cu_q.diff(), batch.table


@pytest.mark.gpu
@pytest.mark.parametrize("neox", [True, False])
def test_append_attention_normalises_rotates_and_stores(device, neox):
    batch, weights = Batch(), torch.rand(2, 16) + 0.5
    qkv, *rest = to(device, append_call(batch))
    options = {"cos_sin_cache": torch.cat([ANGLES.cos(), ANGLES.sin()], 1), "is_neox": neox}
    options |= {"q_norm_weight": weights[0], "k_norm_weight": weights[1], "rms_norm_eps": 0.1}
    padded = torch.cat([qkv, qkv[:2]]).flatten(1)
    out = serving.append_attention(padded, *rest, **to(device, options))

    def norm(x, weight):
        return torch.nn.functional.rms_norm(x.double(), [16], weight.double(), 0.1)

    for n, (queries, keys) in enumerate(batch.lengths):
        old, new = batch.ks[n].split([keys - queries, queries])
        batch.qs[n] = norm(batch.qs[n], weights[0])
        batch.ks[n] = torch.cat([old, norm(new, weights[1])])
    turn(batch, neox)
    batch.check(out[:-2].unflatten(1, (4, 16)), causal=True)
    torch.testing.assert_close(rest[0].cpu(), batch.pool(batch.ks).float(), equal_nan=True)
    assert torch.equal(bits(rest[1]), bits(batch.pool(batch.vs)))
    assert torch.equal(padded[:-2], qkv.flatten(1))


@pytest.mark.parametrize(
    ("shape", "boolean"),
    [
        ((4, 1, 19, 70), False),
        ((4, 19, 70), True),
        pytest.param((20, 75), False, marks=slow),
        pytest.param((4, 4, 1, 70), True, marks=slow),
    ],
)
def test_append_attention_under_a_mask(device, shape, boolean):
    batch, hidden = Batch(), torch.rand(shape) < 0.3
    bias = (torch.zeros(shape) if boolean else torch.randn(shape)).masked_fill(hidden, -math.inf)
    mask = ~hidden if boolean else bias
    out = serving.append_attention(*to(device, append_call(batch)), attn_mask=mask.to(device))
    full = (bias[:, None] if bias.ndim == 3 else bias).expand(4, 4, -1, -1)

    def each(n):
        return {"bias": full[n, :, : batch.lengths[n][0], : batch.lengths[n][1]]}

    batch.check(out, causal=True, each=each)


def test_append_attention_with_a_range_for_each_token(device):
    batch = Batch()
    ranges = [torch.randint(keys + 1, (n, 2)).sort().values for n, keys in batch.lengths]
    offsets = torch.cat(ranges).flatten().int().to(device)
    out = serving.append_attention(*to(device, append_call(batch)), mask_offset=offsets)

    def each(n):
        return {"keep": lambda p, j: (ranges[n][:, :1] <= j) & (j < ranges[n][:, 1:])}

    batch.check(out, each=each)
