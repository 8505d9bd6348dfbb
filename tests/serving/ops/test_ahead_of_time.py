"""Triton's compiler takes the serving programs. Its interpreter accepts code that it would not."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attnfuse import serving
from attnfuse.ir.program import Layout, Site
from tests.probes import watch_launches
from tests.serving.layers import test_mla
from tests.serving.ops import test_decode
from tests.serving.oracle import BF16, E4M3, Batch, ints


def call_everything():
    batch, decode = Batch(size=64, dtype=BF16), Batch(test_decode.DECODE, size=64, dtype=BF16)
    scores = {"window_size": (9, 0), "softcap": 2.0, "alibi_slopes": torch.rand(4)}
    serving.flash_attn_varlen_func(*batch.packed(), **scores, dropout_p=0.1, s_aux=torch.rand(4))
    call = test_decode.kvcache_call(decode)
    serving.flash_attn_with_kvcache(
        **call, cache_batch_idx=ints(range(3)), cache_leftpad=ints([0] * 3)
    )
    masks = {"attn_mask": torch.zeros(19, 70), "mask_offset": ints([0, 1] * 25)}
    serving.append_attention(*test_decode.append_call(batch), **masks)
    caches = test_decode.split_caches(decode, *decode.store_as(E4M3, 1.0, 1.0))
    new = decode.q[:, :2]
    serving.reshape_and_cache(new, new, *caches, decode.new_slots(), "fp8", torch.ones(2), 1.0)
    test_decode.paged_v1(decode, "cpu", caches, None, "fp8", 1.0, 1.0, 0, 2, 3, 16, 1)
    indexer = torch.nn.Module()
    indexer.topk_indices_buffer = torch.zeros(2, 4, dtype=torch.int32)
    test_mla.Latent(((2, 9),), use_sparse=True, indexer=indexer).run()


def main():
    from tests.kernels.triton import ahead_of_time

    def record(plan, tensors):
        program, job = plan.program, (list(tensors), plan.geometry.ints)
        if isinstance(program, Site):  # the harness always asks for stats
            stats = Layout(program.out.shape[:2], program.out.index[:2])
            program = dataclasses.replace(program, stats=stats)
        name = str(len(ahead_of_time.JOBS))
        ahead_of_time.JOBS[name] = lambda: (program, *job, False)
        if "random" in str(getattr(program, "weight", "")):
            ahead_of_time.JOBS[f"{name}-backward"] = lambda: (program, *job, True)

    ahead_of_time.JOBS.clear()
    watch_launches(record)
    call_everything()
    ahead_of_time.main("sm_90", *ahead_of_time.JOBS)


@pytest.mark.slow
def test_the_programs_compile_for_sm_90():
    pytest.importorskip("triton")
    done = subprocess.run(
        [sys.executable, "-m", "tests.serving.ops.test_ahead_of_time"],
        cwd=Path(__file__).parents[3],
        env=os.environ | {"TRITON_INTERPRET": "0", "ATTNFUSE_KERNEL": "reference"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    assert done.stdout.count('"kernel": "attend"') == 5
    assert done.stdout.count('"kernel": "write"') == 4


if __name__ == "__main__":
    main()
