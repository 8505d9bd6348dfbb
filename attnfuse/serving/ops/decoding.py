"""`flash_attn_with_kvcache` with no PyTorch operator, where each one would be a launch on a GPU.

The programs work out the new lengths and slots themselves. The attention's checks cover every slot
that is written, so one launch of them comes first and the write has none.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnfuse.compat.autograd import in_forward_mode
from attnfuse.errors import IndexOutOfRange
from attnfuse.ir.build import axis, checked, load
from attnfuse.ir.expr import Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site, Store, Update
from attnfuse.ir.transforms.scales import unscaled
from attnfuse.ir.traversal import substitute
from attnfuse.kernels.geometry import bind
from attnfuse.kernels.lowering import Unavailable
from attnfuse.programs.attention import SEQUENCE
from attnfuse.runtime import call_cache, launch, library, lowerings
from attnfuse.serving.invariance import is_batch_invariant
from attnfuse.serving.ops import ragged
from attnfuse.serving.ops.addresses import CAPACITY, clamped, sequence_row, token_address
from attnfuse.serving.ops.calls import UNBOUNDED, Settings, Tensors

_ROLES = ("k", "v", "q", "seqused_k", "block_table", "cache_batch_idx", "alibi_slopes", "s_aux")


class _Appender(NamedTuple):
    attention: Any
    write: Any
    shape: tuple[int, ...]  # of the result


def append_and_attend(
    tensors: tuple[Tensor | None, ...], settings: tuple[Any, ...]
) -> Tensor | None:
    """Takes the arguments of `_run`. It returns None if the call needs the general path, which also
    reports every error. Nothing has then been written that the general path would not write."""
    if torch.compiler.is_compiling() or in_forward_mode():
        return None
    given = [t for t in tensors if t is not None]
    if (lowerings.forced() or lowerings.choose(given[0].device, None)) != "triton":
        return None
    if any([t.requires_grad for t in given]) and torch.is_grad_enabled():  # noqa: C419
        return None
    try:
        return _op(*tensors, *settings)
    except (ValueError, IndexOutOfRange, Unavailable):
        return None


def _run(
    k: Tensor,  # [batch, new tokens, kv_heads, d]
    v: Tensor,
    k_cache: Tensor,  # [rows, length, kv_heads, d], or [pages, page_size, kv_heads, d]
    v_cache: Tensor,
    q: Tensor,  # [batch, queries, heads, d]
    cache_seqlens: Tensor,  # [batch], before the append
    block_table: Tensor | None,  # [rows, pages of a sequence]
    cache_batch_idx: Tensor | None,  # [batch]
    alibi_slopes: Tensor | None,  # [heads] or [batch, heads]
    s_aux: Tensor | None,  # [heads]
    scale: float | None,
    left: int,
    right: int,
    softcap: float,
    invariant: bool,
) -> Tensor:
    caches = k_cache.untyped_storage().data_ptr(), v_cache.untyped_storage().data_ptr()
    if k.untyped_storage().data_ptr() in caches or v.untyped_storage().data_ptr() in caches:
        raise Unavailable("the new tokens must be copied before their cache changes")
    optional = block_table, cache_batch_idx, alibi_slopes, s_aux
    by_role, new = (k_cache, v_cache, q.flatten(0, 1), cache_seqlens, *optional), [k, v]
    tensors, absent = [t for t in by_role if t is not None], [t is None for t in optional]
    options = scale, left, right, softcap, invariant or is_batch_invariant()
    written = tensors + new
    entry = call_cache.entry("append", q.shape[1], options, *absent, *call_cache.layouts(written))
    if entry.prepared is None:
        named = {role: t for role, t in zip(_ROLES, by_role) if t is not None}
        settings = Settings("kvcache", q.dtype, scale, left, right, softcap, invariant=invariant)
        entry.prepared = _prepare(named, new, q.shape[1], settings)
    kernels = entry.prepared
    if isinstance(kernels, str):
        raise Unavailable(kernels)
    out = q.new_empty(kernels.shape)
    try:
        kernels.attention.checks(tensors)
        kernels.write(written)
        kernels.attention.attend(tensors, None, out, None)
    except Unavailable as error:
        entry.prepared = str(error)  # or every call would compile it again
        raise
    return out


def _prepare(tensors: Tensors, new: list[Tensor], queries: int, settings: Settings) -> _Appender:
    q, caches = tensors["q"], (tensors["k"], tensors["v"])
    source, sizes = ragged.program_for(tensors, queries, UNBOUNDED, settings)
    for cache, added in zip(caches, new):
        if cache.dtype != added.dtype or cache.shape[2:] != added.shape[2:] or not cache.numel():
            raise Unavailable("the new tokens are not plain copies")
    if not sizes.batch or not sizes.capacity:
        raise Unavailable("there is nothing to write")
    shapes = tuple(cache.shape[1:] for cache in caches)
    site, update = _programs(source, tuple(tensors), new[0].shape[1], shapes)
    lowering, operands = (
        lowerings.lowering(lowerings.choose(q.device, "triton")),
        [*tensors.values()],
    )
    return _Appender(
        lowering.attention(site, bind(site, operands, sizes)),
        lowering.update(update, bind(update, operands + new, sizes)),
        (sizes.batch, queries, q.shape[1], new[1].shape[3]),
    )


@lru_cache(maxsize=256)
def _programs(
    source: str,  # attends to the lengths in seqused_k, which here are those before the append
    roles: tuple[str, ...],
    count: int,  # of each sequence's new tokens
    shapes: tuple[torch.Size, ...],  # of the two caches, without their first dimension
) -> tuple[Site, Update]:
    site = launch.parse(source, Site)
    operands = dict(zip(roles, site.operands))
    before, token = load(operands["seqused_k"], SEQUENCE), axis("t", count)
    if "block_table" in operands:
        first_page = load(operands["block_table"], sequence_row(operands, clamped), 0)
        is_padding = apply(Op.EQ, before, -1) & (first_page < 0)
        after = where(is_padding, 0, checked(where(is_padding, 0, before), CAPACITY + 1) + count)
    else:
        after = checked(before, CAPACITY + 1) + count
    address = token_address(operands, clamped(before + token, CAPACITY), shapes[0][0], clamped)

    stores, sources = [], []
    for name, (_, heads, size) in zip("kv", shapes):
        sources.append(Operand(f"new_{name}", operands[name].dtype))
        axes = SEQUENCE, token, axis(f"{name}_head", heads), axis(f"{name}_feature", size)
        target = load(operands[name], *address, *axes[2:])
        stores.append(Store(axes, target, load(sources[-1], *axes), when=before >= 0))
    site = site.map(lambda x: substitute(x, {before: after}))
    return unscaled(site), Update((*site.operands, *sources), tuple(stores))


_op = library.define(
    "append_and_attend(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor q, "
    "Tensor cache_seqlens, Tensor? block_table, Tensor? cache_batch_idx, Tensor? alibi_slopes, "
    "Tensor? s_aux, float? scale, int left, int right, float softcap, bool invariant) -> Tensor",
    _run,
    lambda k, v, k_cache, v_cache, q, *_: q.new_empty(*q.shape[:3], v.shape[3]),
)
