"""The sizes of an attention call, read off its tensors and checked against each other."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from attnfuse.ir.limits import LIMITS
from attnfuse.programs.attention import Heads
from attnfuse.serving.checks import FLOATS, INDICES, expect, invalid
from attnfuse.serving.fp8 import FP8
from attnfuse.serving.ops.calls import Settings, Tensors, name_of


class Form(NamedTuple):
    """What a program depends on, besides the settings."""

    operands: tuple[tuple[str, torch.dtype], ...]
    # For each operand that broadcasts: whether it spans each of its dimensions.
    spans: tuple[tuple[str, tuple[bool, ...]], ...]
    heads: Heads
    key_rank: int
    page_size: int  # zero without pages
    chunk: int  # the x of a five-dimensional key cache


class Extents(NamedTuple):
    """A program's ints."""

    batch: int
    queries: int  # the most in a sequence
    keys: int
    tokens: int
    pool: int  # the first dimension of k
    rows: int  # what cache_batch_idx picks from
    capacity: int  # the keys that one row can hold


class _Given:
    def __init__(self, tensors: Tensors, caller: str) -> None:
        self.tensors, self.caller, self.device = tensors, caller, tensors["q"].device
        self.spans: list[tuple[str, tuple[bool, ...]]] = []

    def shape(
        self, role: str, shape: Sequence[int | None], dtypes: Sequence[torch.dtype]
    ) -> Sequence[int]:
        if role not in self.tensors:
            return ()
        expect(name_of(role, self.caller), self.tensors[role], shape, dtypes, self.device)
        return self.tensors[role].shape

    def broadcast(
        self, role: str, full: Sequence[int | None], dtypes: Sequence[torch.dtype]
    ) -> None:
        if role in self.tensors:
            found = self.tensors[role].shape
            full = full[max(len(full) - len(found), 0) :]
            self.shape(role, [1 if n == 1 else size for n, size in zip(found, full)], dtypes)
            self.spans.append((role, tuple(n != 1 or size == 1 for n, size in zip(found, full))))

    def invalid(self, role: str, problem: str) -> ValueError:
        return invalid(name_of(role, self.caller), problem)


def measure(tensors: Tensors, max_q: int, max_k: int, settings: Settings) -> tuple[Form, Extents]:
    given = _Given(tensors, settings.caller)
    tokens, heads, head_size = given.shape("q", [None] * 3, FLOATS + FP8)
    pool, length, kv_heads, value_size, chunk = _keys_and_values(given, head_size)
    if kv_heads == 0 or heads == 0 or heads % kv_heads:
        keys = name_of("k", settings.caller)
        raise given.invalid("q", f"has {heads} heads, not a multiple of the {kv_heads} of {keys}")
    for role, size in (("q", head_size), ("v", value_size)):
        if not 0 < size <= LIMITS["head size"]:
            raise given.invalid(role, f"must have a head size of 1 to {LIMITS['head size']}")
    _check_settings(settings, max_q, max_k)

    if "cu_seqlens_q" in tensors:
        batch, max_q = given.shape("cu_seqlens_q", [None], INDICES)[0] - 1, min(max_q, tokens)
        if batch < 0:
            raise given.invalid("cu_seqlens_q", "must hold at least one number")
    else:
        batch = tokens // max_q
    given.shape("cu_seqlens_k", [batch + 1], INDICES)
    for role in ("seqused_k", "cache_batch_idx", "cache_leftpad"):
        given.shape(role, [batch], INDICES)

    rows, capacity, page_size, key_rank = pool, length, 0, tensors["k"].ndim
    if "block_table" in tensors or "topk_indices" in tensors:
        role = "block_table" if "block_table" in tensors else "topk_indices"
        rows, width = given.shape(role, [None, None], INDICES)
        if key_rank == 3 or length == 0:
            raise given.invalid("k", f"must hold pages to go with {name_of(role, given.caller)}")
        capacity, page_size = width * length if role == "block_table" else width, length
    elif key_rank == 3 and "cu_seqlens_k" not in tensors:
        raise given.invalid("cu_seqlens_k", "is needed for keys that are packed")
    if key_rank > 3 and rows < batch and "cache_batch_idx" not in tensors:
        role = "block_table" if page_size else "k"
        raise given.invalid(role, f"has {rows} rows for {batch} sequences")

    given.broadcast("alibi_slopes", [batch, heads], FLOATS)
    for role in ("q_descale", "k_descale", "v_descale"):
        given.broadcast(role, [batch, kv_heads], FLOATS)
    given.broadcast("attn_mask", [batch, heads, None, None], (torch.bool, *FLOATS))
    given.shape("s_aux", [heads], FLOATS)
    given.shape("mask_offset", [tokens, 2], INDICES)
    given.shape("dynamic_causal", [batch], (torch.bool, *INDICES))
    if "tree_mask" in tensors:
        side = given.shape("tree_mask", [batch, None, None], (torch.bool,))[1]
        given.shape("tree_mask", [batch, side, side], (torch.bool,))
        max_q = min(max_q, side)
    max_k = min(max_k, capacity)
    if "attn_mask" in tensors:
        height, width = tensors["attn_mask"].shape[-2:]
        max_q = max_q if height == 1 else min(max_q, height)
        max_k = max_k if width == 1 else min(max_k, width)

    operands = tuple((role, tensor.dtype) for role, tensor in tensors.items())
    dimensions = Heads(heads, kv_heads, head_size, value_size), key_rank, page_size, chunk
    form = Form(operands, tuple(given.spans), *dimensions)
    return form, Extents(batch, max_q, max_k, tokens, pool, rows, capacity)


def _keys_and_values(given: _Given, head_size: int) -> tuple[int, int, int, int, int]:
    """The pool's size, the length of one of its entries, KV heads, the value size, and x."""
    plain, k = given.tensors["q"].dtype, given.tensors["k"]
    dtypes = FP8 if plain in FP8 else (plain, *FP8)
    if k.ndim == 5 and given.caller == "paged":
        pool, kv_heads, chunks, length, chunk = given.shape("k", [None] * 5, dtypes)
        if chunks * chunk != head_size:
            raise given.invalid("k", f"has head size {chunks * chunk}, not {head_size}")
        value_size = given.shape("v", [pool, kv_heads, None, length], dtypes)[2]
        return pool, length, kv_heads, value_size, chunk
    *outer, _ = given.shape("k", [None] * (2 if k.ndim <= 3 else 3) + [head_size], dtypes)
    value_size = given.shape("v", [*outer, None], dtypes)[-1]
    return outer[0], outer[-2], outer[-1], value_size, 0


def _check_settings(settings: Settings, max_q: int, max_k: int) -> None:
    if settings.dtype not in FLOATS:
        raise invalid("out", f"cannot have dtype {settings.dtype}")
    for name, number in (("max_seqlen_q", max_q), ("max_seqlen_k", max_k)):
        if number < 0:
            raise invalid(name, f"cannot be negative, but is {number}")
    if settings.vert_stride > 1 and settings.sparse_block < 1:
        raise invalid("blocksparse_block_size", "must be positive")
