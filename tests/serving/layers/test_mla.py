"""`MLAAttention` against transformers' DeepSeek attention, and against dense attention."""

import math
from types import SimpleNamespace

import pytest
import torch

from attnfuse import serving
from tests.serving.oracle import E4M3, Batch, fresh_name, quantized, rotated, to

HEADS, NOPE, ROPE, VALUE, RANK = 4, 16, 8, 12, 32


class Latent:
    """A batch of latent vectors, and the same batch with its keys and values written out."""

    def __init__(self, lengths, device="cpu", **options):
        self.projection = torch.nn.Linear(RANK, HEADS * (NOPE + VALUE), bias=False)
        self.cached = Batch(lengths, heads=1, kv_heads=1, size=RANK + ROPE)
        self.dense = Batch(lengths, heads=HEADS, size=NOPE + ROPE)
        self.weight, self.device = self.projection.weight.detach().double(), device
        sizes = HEADS, (NOPE + ROPE) ** -0.5, NOPE, ROPE, VALUE, None, RANK, self.projection
        self.layer = serving.MLAAttention(*sizes, prefix=fresh_name(), **options).to(device)
        self.layer.process_weights_after_loading(torch.float32)
        self.layer.kv_cache = self.cached.pool(self.cached.ks, False)[:, :, 0].to(device)

    def inputs(self):
        new = self.cached.new(self.cached.ks)
        return to(self.device, (self.dense.q, new[:, 0, :RANK], new[..., RANK:]))

    def run(self, function=None):
        with serving.set_forward_context(self.cached.metadata(self.device)):
            return (self.layer if function is None else function)(*self.inputs()).view(
                -1, HEADS, VALUE
            )

    def expected(self, **options):
        for n, x in enumerate(self.cached.ks):
            full = (x[:, 0, :RANK].double() @ self.weight.T).unflatten(1, (HEADS, -1))
            self.dense.ks[n] = torch.cat([full[..., :NOPE], x[..., RANK:].expand(-1, HEADS, -1)], 2)
            self.dense.vs[n] = full[..., NOPE:]
        return self.dense.expected(**options)[0].float().to(self.device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "lengths", [((1, 70), (4, 9)), ((20, 20), (1, 70), (19, 41))], ids=["absorbed", "prefill"]
)
def test_a_ragged_batch(device, lengths):
    case = Latent(lengths, device)
    torch.testing.assert_close(case.run(), case.expected(causal=True))


@pytest.mark.parametrize(
    "sizes", [(NOPE, ROPE, VALUE, RANK), pytest.param((128, 64, 128, 512), marks=pytest.mark.slow)]
)
def test_prefill_and_decode_equal_deepseek(device, sizes):
    deepseek = pytest.importorskip("transformers.models.deepseek_v3.modeling_deepseek_v3")
    nope, rope, value, rank = sizes
    names = "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "kv_lora_rank"
    config = deepseek.DeepseekV3Config(
        hidden_size=48,
        num_attention_heads=HEADS,
        num_key_value_heads=HEADS,
        q_lora_rank=None,
        attn_implementation="eager",
        **dict(zip(names, sizes)),
    )
    theirs, x = deepseek.DeepseekV3Attention(config, 0).requires_grad_(False), torch.randn(43, 48)
    cos, sin = deepseek.DeepseekV3RotaryEmbedding(config)(x, torch.arange(43)[None])
    mask = torch.full((1, 1, 43, 43), -math.inf).triu(1)
    expected = theirs(x[None], position_embeddings=(cos, sin), attention_mask=mask)[0][0]

    def turn(x):
        return rotated(x, cos[0, :, : rope // 2], sin[0, :, : rope // 2], neox=False).float()

    q = theirs.q_proj(x).view(43, HEADS, -1)
    latent, k_pe = theirs.kv_a_proj_with_mqa(x).split([rank, rope], 1)
    q = torch.cat([q[..., :nope], turn(q[..., nope:])], 2)
    inputs = to(device, (q, theirs.kv_a_layernorm(latent), turn(k_pe[:, None])))
    given = HEADS, theirs.scaling, nope, rope, value, None, rank, theirs.kv_b_proj
    layer = serving.MLAAttention(*given, prefix=fresh_name()).to(device)
    spec = layer.get_kv_cache_spec()
    assert spec.page_size_bytes == 16 * (rank + rope) * 4
    layer.kv_cache = torch.full(spec.shape(3), math.nan, device=device)
    table, slots = torch.tensor([[2, 0, 1]]).int(), (torch.arange(43) + 32) % 48
    for start, stop in ((0, 20), (20, 41), (41, 42), (42, 43)):
        fields = torch.tensor([0, stop - start]).int(), torch.tensor([stop]).int(), table
        metadata = serving.AttentionMetadata(*to(device, fields))
        with serving.set_forward_context(metadata, slots[start:stop].to(device)):
            out = layer(*(part[start:stop] for part in inputs), (stop - start, HEADS * value))
        torch.testing.assert_close(theirs.o_proj(out.cpu()), expected[start:stop])


def test_an_fp8_cache_is_calibrated_on_both_parts(reference):
    case = Latent(((9, 9), (3, 3)), cache_config=serving.CacheConfig(16, "fp8", True))
    case.cached.ks[0][..., RANK:] *= 10
    case.layer.kv_cache = case.layer.kv_cache.to(E4M3)
    out, scale = case.run(), case.cached.ks[0].abs().max() / 200
    case.cached.ks = [quantized(x, scale, E4M3).double() * scale for x in case.cached.ks]
    torch.testing.assert_close(out, case.expected(causal=True))


def choices(lengths, count=6):
    """For each sequence, [queries, count] distinct earlier positions, with some -1 among them."""
    rows = [[torch.randperm(keys)[:count] for _ in range(queries)] for queries, keys in lengths]
    picked = [torch.stack(row) for row in rows]
    limits = [torch.arange(keys - queries, keys)[:, None] for queries, keys in lengths]
    return [torch.where(x <= limit, x, -1) for x, limit in zip(picked, limits)]


def among(chosen):
    return lambda n: {"keep": lambda p, j: (chosen[n][:, :, None] == j).any(1)}


@pytest.mark.gpu
def test_sparse_queries_see_what_the_indexer_chose(device):
    lengths = (8, 8), (1, 70), (19, 41)
    chosen = choices(lengths)
    buffer = torch.cat([*chosen, torch.full((5, 6), 999)]).int().to(device)
    indexer = SimpleNamespace(topk_indices_buffer=buffer)
    case = Latent(lengths, device, use_sparse=True, indexer=indexer)
    torch.testing.assert_close(case.run(), case.expected(each=among(chosen)))


def test_indices_written_in_the_same_graph_are_seen(reference):
    lengths, indexer = ((8, 8), (2, 30)), SimpleNamespace()
    indexer.topk_indices_buffer, chosen = torch.zeros(12, 6, dtype=torch.int32), choices(lengths)
    case = Latent(lengths, use_sparse=True, indexer=indexer)

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(*inputs):
        indexer.topk_indices_buffer[:10] = torch.cat(chosen)
        return case.layer(*inputs)

    torch.testing.assert_close(case.run(step), case.expected(each=among(chosen)))
    chosen[0][0, 0] = 8
    with pytest.raises(IndexError, match="topk_indices_buffer"):
        case.run(step)
