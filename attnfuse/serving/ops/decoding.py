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
from attnfuse.ir.expr import Expr, Operand, apply, where
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Site, Store, Update
from attnfuse.ir.transforms.scales import unscaled
from attnfuse.ir.traversal import substitute
from attnfuse.kernels.geometry import bind
from attnfuse.kernels.lowering import Unavailable
from attnfuse.programs.attention import SEQUENCE
from attnfuse.runtime import launch, library, lowerings
from attnfuse.runtime.memo import Memo
from attnfuse.serving.invariance import is_batch_invariant
from attnfuse.serving.ops import ragged
from attnfuse.serving.ops.calls import UNBOUNDED, Settings
from attnfuse.serving.ops.sites import CAPACITY, POOL, ROWS

_ROLES = ("k", "v", "q", "seqused_k", "block_table", "cache_batch_idx", "alibi_slopes", "s_aux")
_plans = Memo()


class _Appender(NamedTuple):
    attention: Any
    write: Any
    shape: tuple[int, ...]  # of the result


def append_and_attend(tensors: tuple[Tensor | None, ...], *scores: Any) -> Tensor | None:
    """Takes the op's arguments. None leaves the call to the general path, which also has the words
    for every error. Nothing has then been written that it would not write."""
    if torch.compiler.is_compiling() or in_forward_mode():
        return None
    given = [t for t in tensors if t is not None]
    if (lowerings.forced() or lowerings.choose(given[0].device, None)) != "triton":
        return None
    if any([t.requires_grad for t in given]) and torch.is_grad_enabled():  # noqa: C419
        return None
    try:
        return _op(*tensors, *scores)
    except (ValueError, IndexOutOfRange, Unavailable):
        return None


def _run(new_k: Tensor, new_v: Tensor, k: Tensor, v: Tensor, q: Tensor, *rest: Any) -> Tensor:
    everything, scores = (k, v, q.flatten(0, 1), *rest[:5]), rest[5:]
    caches = k.untyped_storage().data_ptr(), v.untyped_storage().data_ptr()
    new = [new_k, new_v]
    if new_k.untyped_storage().data_ptr() in caches or new_v.untyped_storage().data_ptr() in caches:
        raise Unavailable("the new tokens must be copied before their cache changes")
    layouts = [
        t if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in (*new, *everything)
    ]
    key = (q.shape[1], is_batch_invariant(), *scores, *layouts)
    kernels = _plans.get(key)
    if kernels is None:
        named = {role: t for role, t in zip(_ROLES, everything) if t is not None}
        kernels = _plans.keep(key, _prepare(named, new, q.shape[1], *scores))
    if isinstance(kernels, str):
        raise Unavailable(kernels)
    tensors, out = [t for t in everything if t is not None], q.new_empty(kernels.shape)
    try:
        kernels.attention.checks(tensors)
        kernels.write(tensors + new)
        kernels.attention.attend(tensors, None, out, None)
    except Unavailable as error:
        _plans.keep(key, str(error))  # or every call would compile it again
        raise
    return out


def _prepare(
    tensors: dict[str, Tensor], new: list[Tensor], queries: int, *scores: Any
) -> _Appender:
    q, (scale, left, right, softcap, invariant) = tensors["q"], scores
    settings = Settings("kvcache", q.dtype, scale, left, right, softcap, invariant=invariant)
    source, sizes = ragged.prepare(tensors, queries, UNBOUNDED, settings)
    for cache, added in zip((tensors["k"], tensors["v"]), new):
        if cache.dtype != added.dtype or cache.shape[2:] != added.shape[2:] or not cache.numel():
            raise Unavailable("the new tokens are not plain copies")
    if not sizes.batch or not sizes.capacity:
        raise Unavailable("there is nothing to write")
    site, update = _programs(
        source,
        tuple(tensors),
        new[0].shape[1],
        *(t.shape[1:] for t in (tensors["k"], tensors["v"])),
    )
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
    source: str, roles: tuple[str, ...], count: int, *shapes: torch.Size
) -> tuple[Site, Update]:
    """`source` attends to the lengths in seqused_k, which here are those before the append.
    `shapes` are the caches', less their first dimension."""
    site = launch.parse(source, Site)
    operands = dict(zip(roles, site.operands))
    before, token = load(operands["seqused_k"], SEQUENCE), axis("t", count)
    row, position = SEQUENCE, _within(before + token, CAPACITY)
    if "cache_batch_idx" in operands:
        row = _within(load(operands["cache_batch_idx"], SEQUENCE), ROWS)
    if "block_table" in operands:
        table, page = operands["block_table"], shapes[0][0]
        is_padding = apply(Op.EQ, before, -1) & (load(table, row, 0) < 0)
        after = where(is_padding, 0, checked(where(is_padding, 0, before), CAPACITY + 1) + count)
        place = _within(load(table, row, position // page), POOL), position % page
    else:
        after, place = checked(before, CAPACITY + 1) + count, (row, position)

    stores, sources = [], []
    for name, (_, heads, size) in zip("kv", shapes):
        sources.append(Operand(f"new_{name}", operands[name].dtype))
        axes = SEQUENCE, token, axis(f"{name}_head", heads), axis(f"{name}_feature", size)
        target = load(operands[name], *place, *axes[2:])
        stores.append(Store(axes, target, load(sources[-1], *axes), when=before >= 0))
    site = site.map(lambda x: substitute(x, {before: after}))
    return unscaled(site), Update((*site.operands, *sources), tuple(stores))


def _within(index: Expr, size: Expr) -> Expr:
    return apply(Op.MAX, apply(Op.MIN, index, size - 1), 0)


_op = library.define(
    "append_and_attend(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor q, "
    "Tensor cache_seqlens, Tensor? block_table, Tensor? cache_batch_idx, Tensor? alibi_slopes, "
    "Tensor? s_aux, float? scale, int left, int right, float softcap, bool invariant) -> Tensor",
    _run,
    lambda k, v, k_cache, v_cache, q, *_: q.new_empty(*q.shape[:3], v.shape[3]),
)
