"""Beside the runtimes that a CPU user might pick instead of PyTorch."""

import functools
from collections.abc import Iterator

import torch

from benchmarks import decode, variants
from benchmarks.machine import Machine
from benchmarks.paged import Batch
from benchmarks.prefill import Job, label
from benchmarks.race import OURS, Row, compiled, race

_REST = 0.1  # seconds, for the threads of the last contender's pool to stop spinning


def compilers(machine: Machine) -> Iterator[Job]:
    """ONNX Runtime runs `MultiHeadAttention`, and `GroupQueryAttention` where attention is causal.
    OpenVINO runs `ScaledDotProductAttention`, in decode fused with its stateful cache. Each has its
    inputs in its own layout and a result that is allocated already. Decode is sequences x KV heads
    x keys x head size, with 4 query heads to each. `make bench-peers` writes this section."""
    for name, shape in (
        ("plain", (1, 12, 512, 64)),
        ("plain", (1, 8, 2048, 64)),
        ("causal", (1, 8, 2048, 64)),
        ("causal", (1, 8, 2048, 128)),
        ("decode", (8, 8, 8192, decode.HEAD_SIZE)),
    ):
        yield functools.partial(_beside_compilers, name, shape)


def _beside_compilers(name: str, shape: tuple[int, ...]) -> Row:
    from benchmarks.peers import onnx_runtime, open_vino

    peers = {"ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
    k, v = (torch.randn(shape) for _ in "kv")
    if name == "decode":
        q = torch.randn(shape[0], shape[1] * decode.GROUP, 1, shape[3])
        plain, calls = decode.attend, {who: x.decode(q, k, v) for who, x in peers.items()}
    else:
        q, variant = torch.randn(shape), variants.make(name, *shape[:3])
        plain = variant.plain
        calls = {who: x.prefill(q, k, v, variant.is_causal) for who, x in peers.items()}
    contenders = {OURS: functools.partial(compiled(plain, OURS), q, k, v), **calls}
    return race(label(name, shape, q.dtype), contenders, budget=6, rest=_REST)


def vllm(machine: Machine) -> Iterator[Job]:
    """`flash_attn_varlen_func` and vLLM's `cpu_attention_with_kv_cache`, each on its own layout of
    shuffled pages of 128, which is vLLM's default, with 8 KV heads and 32 query heads of 128. The
    batches are those of the paged section, and a prompt of 2,048. `make bench-vllm` writes this
    section."""
    batches = {
        "decode": [(1, 8192)] * 8,
        "mixed batch": [(1, 2048)] * 12 + [(256, 1024)],
        "prefill": [(2048, 2048)],
    }
    for name, lengths in batches.items():
        for dtype in (torch.float32, torch.bfloat16):
            yield functools.partial(_beside_vllm, name, lengths, dtype)


def _beside_vllm(name: str, lengths: list[tuple[int, int]], dtype: torch.dtype) -> Row:
    from benchmarks.peers import vllm_kernel

    batch = Batch(lengths, dtype, page=128)
    contenders = {OURS: lambda: batch.paged(batch.k, batch.v), "vLLM": vllm_kernel.attention(batch)}
    return race(f"{name}, {str(dtype).removeprefix('torch.')}", contenders, budget=5)
