"""Attention over a context whose keys are sharded across processes.

    python examples/sharded_keys.py

Each rank attends to its own shard. Only outputs and log-sum-exps travel, never keys or values,
and `merge_attn_states` joins them into what one process would have computed.
"""

import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from attnfuse.serving import flash_attn_varlen_func, merge_attn_states

RANKS, QUERIES, KEYS, HEADS, KV_HEADS, HEAD_SIZE = 2, 32, 4096, 8, 2, 64


def attend(q, k, v, causal):
    cu_q, cu_k = (torch.tensor([0, len(x)], dtype=torch.int32) for x in (q, k))
    return flash_attn_varlen_func(
        q, k, v, cu_q, cu_k, len(q), len(k), causal=causal, return_softmax_lse=True
    )


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(RANKS)]
    dist.all_gather(parts, tensor)
    return parts


def sharded_attention(q, k_shard, v_shard):
    # The queries are the context's last tokens, so only the last shard holds keys to mask.
    out, lse = attend(q, k_shard, v_shard, causal=dist.get_rank() == RANKS - 1)
    (out, *outs), (lse, *lses) = gathered(out), gathered(lse)
    for part, part_lse in zip(outs, lses):
        merge_attn_states(out, out, lse, part, part_lse, output_lse=lse)
    return out, lse


def run(rank, rendezvous):
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", init_method=rendezvous, rank=rank, world_size=RANKS)
    torch.manual_seed(0)  # every rank makes the whole context, only to check the result
    q = torch.randn(QUERIES, HEADS, HEAD_SIZE)
    k, v = torch.randn(2, KEYS, KV_HEADS, HEAD_SIZE)
    found = sharded_attention(q, k.chunk(RANKS)[rank], v.chunk(RANKS)[rank])
    expected = attend(q, k, v, causal=True)
    torch.testing.assert_close(found, expected)
    if rank == 0:
        error = (found[0] - expected[0]).abs().max()
        print(f"{RANKS} ranks, {KEYS} keys: within {error:.1e} of the single-process result")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        mp.spawn(run, args=((Path(folder) / "rendezvous").as_uri(),), nprocs=RANKS)
