"""The programs of attention by name, and those that read and write continuous batching's pool."""

import functools
import operator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnfuse.ir import text
from attnfuse.ir.build import checked, load, param
from attnfuse.ir.expr import ZERO, Expr, Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Update
from attnfuse.ir.transforms.visibility import visibility
from attnfuse.programs.attention import KEY, QUERY, SEQUENCE, TOKENS, Batch, Heads, capped
from attnfuse.programs.writes import TOKEN, store


def constants(*sizes: int) -> tuple[int, ...]:
    """Sizes that go into a program's text. Dynamo guards on each."""
    return tuple(operator.index(size) for size in sizes)


def heads_of(query: Tensor, key: Tensor, value: Tensor) -> tuple[int, ...]:
    """Query heads, KV heads, and the sizes of a key and a value."""
    return constants(query.shape[1], key.shape[1], key.shape[3], value.shape[3])


# Dynamo would trace through `lru_cache`, so each program has a plain function in front of it.
@torch.compiler.assume_constant_result
def batched(*settings: Any) -> tuple[str, str | None]:
    return _batched(*settings)


@torch.compiler.assume_constant_result
def paged(*settings: Any) -> str:
    return _paged(*settings)


@functools.lru_cache(maxsize=256)
def packed(
    tensors: tuple[tuple[str, torch.dtype], ...],
    heads: tuple[int, ...],
    scale: float,
    soft_cap: float | None,
    dropout: float,
    with_stats: bool,
) -> str:
    """Each token of [tokens, heads, size] tensors sees its own sequence. The ints are the number of
    sequences, the most tokens in one (twice), and the number of tokens."""
    batch = Batch({name: Operand(name, dtype) for name, dtype in tensors}, Heads(*heads))
    batch.pack("starts", batch.length("starts"))
    place = checked(batch.at("starts", SEQUENCE) + KEY, TOKENS)
    site = batch.site(
        lambda which, feature: batch.at("kv"[which], place, batch.kv_head, feature),
        lambda product: capped(product * scale, soft_cap),
        (),
        batch.operands["v"].dtype,
        with_stats,
        weight=batch.dropout(dropout),
    )
    return text.dumps(replace(site, unrounded=with_stats and site.dtype != torch.float32))


@torch.compiler.assume_constant_result
def update(*settings: Any) -> str:
    return _update(*settings)


@functools.lru_cache(maxsize=256)
def _batched(
    tensors: tuple[tuple[str, torch.dtype], ...],
    heads: tuple[int, ...],
    scale: float,
    soft_cap: float | None,
    dropout: float,
    visible: Expr | None,
    is_causal: bool,
    heads_share_mask: bool,
    with_stats: bool,
) -> tuple[str, str | None]:
    """Attention of [batch, heads, tokens, size] tensors, and its mask's summary if it has one. The
    ints are the batch, the queries and the keys, and then those that `visible` reads."""
    batch = Batch({name: Operand(name, dtype) for name, dtype in tensors}, Heads(*heads))
    conditions = [visible] if visible is not None else [KEY <= QUERY] * is_causal
    terms = [batch.at("bias", SEQUENCE, batch.head, QUERY, KEY)] if batch.has("bias") else []
    if batch.has("mask"):
        mask = batch.at("mask", SEQUENCE, ZERO if heads_share_mask else batch.head, QUERY, KEY)
        (conditions if mask.kind == "bool" else terms).append(mask)
    site = batch.site(
        lambda which, feature: batch.at("kv"[which], SEQUENCE, batch.kv_head, KEY, feature),
        lambda product: sum(terms, capped(product * scale, soft_cap)),
        conditions,
        batch.operands["v"].dtype,
        with_stats,
        weight=batch.dropout(dropout),
    )
    site = replace(site, unrounded=with_stats and site.dtype != torch.float32)
    summary = visibility(site).summary
    return text.dumps(site), None if summary is None else text.dumps(summary)


@functools.lru_cache(maxsize=256)
def _paged(
    tensors: tuple[tuple[str, torch.dtype], ...],
    heads: tuple[int, ...],
    pool: tuple[int, int],  # the length of a row, and the rows from one slot to the next
    scale: float,
    soft_cap: float | None,
    window: int | None,
) -> str:
    """Causal attention of packed sequences. Keys come from `pool`, from `k` and `v`, or from both:
    then `k` and `v` hold the new tokens. The ints are the number of sequences, the most queries
    and keys in one, the number of queries and of keys, and the pool's rows."""
    named = {name: Operand(name, dtype) for name, dtype in tensors}
    batch = Batch(named, Heads(*heads))
    batch.pack("cu_q", batch.length("cu_k"))
    place, head = checked(batch.at("cu_k", SEQUENCE) + KEY, param(4)), batch.kv_head

    def address(which: int, feature: Expr) -> Expr:
        if not batch.has("pool"):
            return batch.at("kv"[which], place, head, feature)
        cached = _in_pool(
            named, pool, param(5), batch.at("read_index", place), which, head, feature
        )
        if not batch.has("k"):
            return cached
        new = checked(batch.at("cu_q", SEQUENCE) + apply(Op.MAX, KEY - batch.past, 0), TOKENS)
        return where(KEY < batch.past, cached, batch.at("kv"[which], new, head, feature))

    visible = batch.window(-1 if window is None else window - 1, 0)
    site = batch.site(
        address, lambda x: capped(x * scale, soft_cap), visible, named["q"].dtype, False
    )
    return text.dumps(site)


@functools.lru_cache(maxsize=256)
def _update(
    dtypes: tuple[torch.dtype, ...],  # of the pool, the keys, the values and the index
    shapes: tuple[tuple[int, ...], ...],  # of one token's keys, and values
    pool: tuple[int, int],
) -> str:
    """The ints are the number of tokens and the pool's rows."""
    kinds = dict(
        zip(("pool", "k", "v", "starts", "write_index"), (*dtypes[:3], torch.int64, dtypes[3]))
    )
    named = {name: Operand(name, dtype) for name, dtype in kinds.items()}
    address = functools.partial(_in_pool, named, pool, param(1), load(named["write_index"], TOKEN))
    stores = (store(named["kv"[n]], shapes[n], functools.partial(address, n)) for n in (0, 1))
    return text.dumps(Update(tuple(named.values()), tuple(stores)))


def _in_pool(
    named: dict[str, Operand],
    pool: tuple[int, int],
    rows: Expr,
    slot: Expr,
    which: int,
    head: Expr,
    feature: Expr,
) -> Expr:
    width, slot_rows = pool
    head_rows = feature.size // width
    first = slot * slot_rows + load(named["starts"], which)
    row = checked(first, rows - (head.size * head_rows - 1)) + head * head_rows
    if head_rows.is_const(1):
        return load(named["pool"], row, feature)
    return load(named["pool"], row + feature // width, feature % width)
