"""The serving ops on CUDA tensors, with default settings: whose kernel runs, and CUDA graphs."""

import pytest
import torch

from tests.simulated_gpu import CAPABILITY

if not (CAPABILITY and torch.cuda.is_available()):
    pytest.skip("`make test-cuda` runs these", allow_module_level=True)

from attnfuse import serving
from tests.kernels.programs import assert_accurate
from tests.serving.ops.test_flash_interface import with_gradients
from tests.serving.oracle import BF16, F32, F64, dense, ints
from tests.simulated_gpu import graphs
from tests.simulated_gpu.kernels_run import HAS_KERNELS, fused_kernels_in

F16 = torch.float16
OURS, PYTORCHS = (HAS_KERNELS, 0), (0, 1)
pytestmark = pytest.mark.usefixtures("default_settings")


def check(ours, plain, tensors, dtype):
    """Gives the fused kernels of a forward pass."""
    found = with_gradients(ours, tensors, dtype, "cuda")
    for results in zip(found, *(with_gradients(plain, tensors, x) for x in (F64, dtype))):
        assert_accurate(*results)
    return fused_kernels_in(lambda: ours(*(x.to("cuda", dtype) for x in tensors)))


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("queries", "dtype", "options", "kernels"),
    [
        (9, F16, {"causal": True}, PYTORCHS),
        (9, F32, {"causal": True}, PYTORCHS),
        (9, BF16, {}, PYTORCHS if HAS_KERNELS else OURS),
        (5, F16, {"causal": True}, PYTORCHS),
        (9, F16, {"window_size": (3, 1)}, PYTORCHS),
        (9, F32, {"window_size": (3, 1)}, OURS if HAS_KERNELS else PYTORCHS),
        (9, F16, {"softcap": 1.5}, OURS),
    ],
    ids=str,
)
def test_flash_attn_func(queries, dtype, options, kernels, compiled):
    def ours(q, k, v):
        return serving.flash_attn_func(q, k, v, **options)

    def plain(*qkv):
        return torch.stack([dense(*x, **options)[0] for x in zip(*qkv)])

    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    tensors = [torch.randn(2, queries, 4, 16), *torch.randn(2, 2, 9, 2, 16)]
    assert check(ours, plain, tensors, dtype) == kernels


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_packed_sequences_with_tokens_to_spare(compiled):
    query_starts, key_starts = [1, 4, 4, 11], [0, 6, 9, 14]
    starts = ints(query_starts).cuda(), ints(key_starts).cuda()

    def ours(q, k, v):
        return serving.flash_attn_varlen_func(q, k, v, *starts, 7, 6, causal=True)

    def plain(q, k, v):
        out = torch.zeros_like(q)
        for n in range(3):
            rows, keys = slice(*query_starts[n : n + 2]), slice(*key_starts[n : n + 2])
            out[rows] = dense(q[rows], k[keys], v[keys], causal=True)[0]
        return out

    ours = torch.compile(ours, backend="aot_eager", fullgraph=True) if compiled else ours
    tensors = [torch.randn(13, 4, 16), *torch.randn(2, 16, 2, 16)]
    assert check(ours, plain, tensors, F16) == (PYTORCHS if HAS_KERNELS else OURS)


@pytest.mark.skipif(not HAS_KERNELS, reason="this GPU has no flash attention")
def test_a_length_past_the_tokens_never_reaches_flash_attention():
    q, starts = torch.randn(8, 2, 16, device="cuda", dtype=F16), ints([0, 4, 9]).cuda()
    with pytest.raises(RuntimeError, match="cu_seqlens_q must"):
        serving.flash_attn_varlen_func(q, q, q, starts, starts, 5, 5)


def test_batch_invariant_mode_keeps_ours():
    q = torch.randn(2, 9, 2, 16, device="cuda", dtype=F16)
    with serving.set_batch_invariant():
        assert fused_kernels_in(lambda: serving.flash_attn_func(q, q, q)) == OURS


def test_a_paged_step_in_inductors_cuda_graphs():
    """The reference waits for the device, so where it stands in, the graph is cut around it."""

    def step(q, new, keys, values, lengths, table):
        where = {"cache_seqlens": lengths, "block_table": table}
        return serving.flash_attn_with_kvcache(q * 2, keys, values, new, new + 1, **where) + 1

    compiled = torch.compile(step, mode="reduce-overhead", fullgraph=True)
    ours = [torch.randn(4, 16, 2, 16, device="cuda", dtype=F16) for _ in range(2)]
    theirs, table = [cache.clone() for cache in ours], ints([[3, 1], [0, 2]]).cuda()
    for cache in ours:
        torch._dynamo.mark_static_address(cache)
    graphs.replays.clear()
    for length in range(14, 19):
        q, new = torch.randn(2, 2, 1, 2, 16, device="cuda", dtype=F16)
        lengths = ints([length, 3]).cuda()
        found = compiled(q, new, *ours, lengths, table)
        torch.testing.assert_close([found, ours], [step(q, new, *theirs, lengths, table), theirs])
    assert graphs.replays
