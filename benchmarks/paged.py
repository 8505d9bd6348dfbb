"""The serving API's primary op, on shuffled pages of 16 tokens."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

from attnfuse import serving
from benchmarks.decode import GROUP, HEAD_SIZE, PAGE, attend
from benchmarks.machine import Machine
from benchmarks.prefill import Job
from benchmarks.race import OURS, Row, compiled, race

KV_HEADS = 8


def pages(machine: Machine) -> Iterator[Job]:
    """`flash_attn_varlen_func` on shuffled pages of 16, with 8 KV heads and 32 query heads of 128.
    Decode is 8 sequences of 8,192 keys; "contiguous" is attnfuse on the same keys, unpaged and
    head by head, and "v1" is `paged_attention_v1` on its own layout. The mixed batch is 12 decodes
    at 2,048 keys and a chunk of 256 queries at 1,024. The 16 decodes share 8,192 keys and have 64
    of their own. SDPA gathers each sequence's pages. Brackets give the first column's time over
    that one's."""
    for dtype in dict.fromkeys((machine.dtype, torch.bfloat16)):
        yield functools.partial(_decode, dtype)
    yield _fp8
    yield functools.partial(_shared, machine.dtype)
    yield functools.partial(_mixed, machine.dtype)


class Batch:
    def __init__(
        self, lengths: list[tuple[int, int]], dtype: torch.dtype, page: int = PAGE
    ) -> None:
        self.queries, self.keys = ([pair[n] for pair in lengths] for n in (0, 1))
        width = max(self.keys) // page
        self.table = torch.randperm(len(lengths) * width).view(-1, width).int()
        self.q = torch.randn(sum(self.queries), KV_HEADS * GROUP, HEAD_SIZE, dtype=dtype)
        shape = (self.table.numel(), page, KV_HEADS, HEAD_SIZE)
        self.k, self.v = (torch.randn(shape, dtype=dtype) for _ in "kv")
        self.starts = torch.tensor([0, *self.queries]).cumsum(0).int()
        self.filled = torch.tensor(self.keys).int()
        self.flops = 4 * self.q.numel() * max(self.keys)  # of decodes that are equally long

    def paged(self, k: Tensor, v: Tensor) -> Any:
        sizes = {"max_seqlen_q": max(self.queries), "max_seqlen_k": max(self.keys)}
        where = {"seqused_k": self.filled, "block_table": self.table}
        return serving.flash_attn_varlen_func(
            self.q, k, v, self.starts, causal=True, **sizes, **where
        )

    def in_v1_layout(self) -> Callable[[], Tensor]:
        k = self.k.unflatten(3, (-1, 16 // self.k.itemsize)).permute(0, 2, 3, 1, 4).contiguous()
        v, out = self.v.permute(0, 2, 3, 1).contiguous(), torch.empty_like(self.q)
        where = self.table, self.filled, PAGE, max(self.keys)

        def run() -> Tensor:
            serving.paged_attention_v1(out, self.q, k, v, KV_HEADS, HEAD_SIZE**-0.5, *where)
            return out

        return run

    def sdpa(self) -> Tensor:
        parts = []
        for q, table, keys in zip(self.q.split(self.queries), self.table, self.keys):
            k, v = (
                x[table[: keys // PAGE]].flatten(0, 1).transpose(0, 1) for x in (self.k, self.v)
            )
            if len(q) == 1:
                out = F.scaled_dot_product_attention(
                    q.view(1, KV_HEADS, GROUP, -1), k[None], v[None]
                )
                parts.append(out.reshape(q.shape))
            else:
                mask = causal_lower_right(len(q), keys)
                heads = q.transpose(0, 1)[None], k[None], v[None]
                out = F.scaled_dot_product_attention(*heads, mask, enable_gqa=True)
                parts.append(out[0].transpose(0, 1))
        return torch.cat(parts)


def _decode(dtype: torch.dtype) -> Row:
    batch = Batch([(1, 8192)] * 8, dtype)
    k, v = (x[batch.table].flatten(1, 2).transpose(1, 2).contiguous() for x in (batch.k, batch.v))
    contenders: Any = {
        OURS: functools.partial(batch.paged, batch.k, batch.v),
        f"{OURS}, contiguous": functools.partial(compiled(attend, OURS), batch.q[:, :, None], k, v),
        f"{OURS}, v1": batch.in_v1_layout(),
        "SDPA": batch.sdpa,
    }
    name = f"decode, {str(dtype).removeprefix('torch.')}"
    return race(name, contenders, flops=batch.flops, reads=(batch.k, batch.v))


def _fp8() -> Row:
    batch = Batch([(1, 8192)] * 8, torch.bfloat16)
    k, v = (x.to(torch.float8_e4m3fn) for x in (batch.k, batch.v))
    batch.k, batch.v = k.bfloat16(), v.bfloat16()
    contenders: Any = {
        OURS: functools.partial(batch.paged, k, v),
        f"{OURS}, bf16 cache": functools.partial(batch.paged, batch.k, batch.v),
        "SDPA": batch.sdpa,
    }
    name = f"decode, fp8 ({k.nbytes >> 19} MiB, against {batch.k.nbytes >> 19})"
    return race(name, contenders, flops=batch.flops, reads=(k, v))


def _shared(dtype: torch.dtype) -> Row:
    batch, prefix = Batch([(1, 8192 + 64)] * 16, dtype), 8192 // PAGE
    batch.table[:, :prefix] = batch.table[0, :prefix].clone()
    return race(
        "16 decodes with one prefix",
        {OURS: lambda: batch.paged(batch.k, batch.v), "SDPA": batch.sdpa},
        flops=batch.flops,
        reads=[pool[: len(batch.table.unique())] for pool in (batch.k, batch.v)],
    )


def _mixed(dtype: torch.dtype) -> Row:
    batch = Batch([(1, 2048)] * 12 + [(256, 1024)], dtype)
    return race("mixed batch", {OURS: lambda: batch.paged(batch.k, batch.v), "SDPA": batch.sdpa})
