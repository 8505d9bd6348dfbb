"""The programs of attention by name, and those that read and write continuous batching's pool."""

import functools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from attnfuse.hf.conditions import BATCH, KEY, QUERY
from attnfuse.ir import text
from attnfuse.ir.build import ONE, TRUE, ZERO, apply, axis, dot, load, param, where
from attnfuse.ir.expr import Expr, Operand
from attnfuse.ir.program import Layout, Site, Store, Update
from attnfuse.ir.visibility import visibility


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
    named = {name: Operand(name, dtype) for name, dtype in tensors}
    query_heads, kv_heads, key_size, value_size = heads
    b, i, j = BATCH, QUERY, KEY
    h, g = axis("h", kv_heads), axis("g", query_heads // kv_heads)
    d, e, head = axis("d", key_size), axis("e", value_size), h * g.size + g
    product = dot(d, load(named["q"], b, head, i, d), load(named["k"], b, h, j, d))
    score = _scaled(product, scale, soft_cap)
    if "bias" in named:
        score += load(named["bias"], b, head, i, j)
    if visible is None:
        visible = j <= i if is_causal else TRUE
    if "mask" in named:
        mask = load(named["mask"], b, ZERO if heads_share_mask else head, i, j)
        score, visible = (score, mask) if mask.kind == "bool" else (score + mask, visible)
    weight = ONE
    if dropout:
        noise = apply("random", load(named["seed"]), (b * query_heads + head) * i.size + i, j)
        weight = where(noise < dropout, 0.0, 1 / (1 - dropout) if dropout < 1 else 0.0)
    rows = Layout((b.size, i.size, h.size * g.size), (b, i, head))
    site = Site(
        tuple(named.values()),
        batch=(b, h),
        rows=(i, g),
        key=j,
        feature=e,
        score=where(visible, score, -math.inf),
        value=load(named["v"], b, h, j, e),
        dtype=named["v"].dtype,
        out=Layout((*rows.shape, e.size), (*rows.index, e)),
        stats=rows if with_stats else None,
        weight=weight,
        sink=load(named["sinks"], head) if "sinks" in named else None,
        empty_is_zero=True,
    )
    summary = visibility(site).summary
    return text.dumps(site), None if summary is None else text.dumps(summary)


def _scaled(product: Expr, scale: float, soft_cap: float | None) -> Expr:
    score = product * float(scale)
    return score if soft_cap is None else apply("tanh", score / float(soft_cap)) * float(soft_cap)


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
    query_heads, kv_heads, key_size, value_size = heads
    b, h, g = axis("b", param(0)), axis("h", kv_heads), axis("g", query_heads // kv_heads)
    i, j = axis("i", param(1)), axis("j", param(2))
    d, e = axis("d", key_size), axis("e", value_size)
    first_query, first_key = load(named["cu_q"], b), load(named["cu_k"], b)
    queries = load(named["cu_q"], b + 1) - first_query
    keys = load(named["cu_k"], b + 1) - first_key
    token, head = apply("checked", first_query + i, param(3)), h * g.size + g
    place, past = apply("checked", first_key + j, param(4)), keys - queries

    def element(which: int, feature: Expr) -> Expr:
        if "pool" not in named:
            return load(named["kv"[which]], place, h, feature)
        slot = load(named["read_index"], place)
        cached = _in_pool(named, pool, param(5), slot, which, h, feature)
        if "k" not in named:
            return cached
        new = apply("checked", first_query + apply("max", j - past, 0), param(3))
        return where(j < past, cached, load(named["kv"[which]], new, h, feature))

    score = _scaled(dot(d, load(named["q"], token, head, d), element(0, d)), scale, soft_cap)
    visible = j <= i + past
    if window is not None:
        visible &= j > i + past - window
    site = Site(
        tuple(named.values()),
        batch=(b, h),
        rows=(i, g),
        key=j,
        feature=e,
        score=where(visible, score, -math.inf),
        value=element(1, e),
        dtype=named["q"].dtype,
        out=Layout((param(3), h.size * g.size, e.size), (token, head, e)),
        sink=load(named["sinks"], head) if "sinks" in named else None,
        empty_is_zero=True,
        query_count=queries,
        key_count=keys,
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
    stores = []
    for which, (name, (heads, size)) in enumerate(zip("kv", shapes)):
        t, h, d = axis(f"{name}_t", param(0)), axis(f"{name}_h", heads), axis(f"{name}_d", size)
        target = _in_pool(named, pool, param(1), load(named["write_index"], t), which, h, d)
        stores.append(Store((t, h, d), target, load(named[name], t, h, d)))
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
    row = apply("checked", first, rows - (head.size * head_rows - 1)) + head * head_rows
    if head_rows.is_const(1):
        return load(named["pool"], row, feature)
    return load(named["pool"], row + feature // width, feature % width)
