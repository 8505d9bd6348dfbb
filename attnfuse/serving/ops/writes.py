"""Writing tokens to their slots in a paged cache."""

from collections.abc import Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from attnfuse.compat.autograd import in_forward_mode
from attnfuse.compat.functional import when_functionalised
from attnfuse.ir import text
from attnfuse.ir.build import checked, load, param
from attnfuse.ir.expr import Expr, Operand, apply
from attnfuse.ir.primitives import Op
from attnfuse.ir.program import Update
from attnfuse.programs.writes import TOKEN, store
from attnfuse.runtime import call_cache, launch, library, lowerings
from attnfuse.serving import fp8
from attnfuse.serving.checks import FLOATS, INDICES, expect, invalid, refuse_tangents
from attnfuse.serving.ops.addresses import in_pages
from attnfuse.serving.ops.views import define_for_views

# For one cache: its shape less the pages, and the dtypes of it, its source and the scale.
_Part = tuple[tuple[int, ...], torch.dtype, torch.dtype, tuple[torch.dtype, torch.Size] | None]


def check(
    caches: Sequence[Tensor],  # [pages, page_size, heads, d], or with d split in two dimensions
    sources: Sequence[Tensor],  # [tokens, heads, d]
    scales: Sequence[Tensor],  # one for each cache if they are fp8, else none
    slots: Tensor,
    kv_cache_dtype: str,
    names: str,  # "cache,source,scale" for each cache
) -> None:
    device = caches[0].device
    lowerings.keep_reference_out_of_graphs(device)
    expect("slot_mapping", slots, (None,), INDICES, device)
    for n, (cache, source, own) in enumerate(zip(caches, sources, names.split())):
        cache_name, source_name, scale_name = own.split(",")
        shape = cache.shape
        if shape[:2] != caches[0].shape[:2] or cache.device != device:
            raise invalid(cache_name, "must have the pages, page size and device of the keys")
        if shape[1] == 0:
            raise invalid(cache_name, "cannot have empty pages")
        size = shape[3] if len(shape) == 4 else shape[3] * shape[4]
        expect(source_name, source, (None, shape[2], size), FLOATS + fp8.FP8, device)
        if source.shape[0] < slots.shape[0]:
            raise invalid("slot_mapping", f"has more entries than {source_name} has tokens")
        fp8.check_cache(cache_name, cache, kv_cache_dtype, source.dtype)
        if scales:
            wanted = scales[n].shape if scales[n].numel() == 1 else (shape[2],)
            expect(scale_name, scales[n], wanted, FLOATS, device)


def write(
    caches: Sequence[Tensor],
    sources: Sequence[Tensor],
    scales: Sequence[Tensor],
    slots: Tensor,
    kv_cache_dtype: str,
    names: str,
    kernel: str | None = None,
) -> None:
    if in_forward_mode():  # tracing does not see tangents
        for source in sources:
            refuse_tangents(source=source)
    if scales:
        caches = [fp8.typed(cache, kv_cache_dtype) for cache in caches]
    operands = launch.update_operands(caches, [*sources, *scales, slots])
    kernel = kernel or lowerings.forced()
    prepared(operands, len(caches), kv_cache_dtype, names, kernel).kernel(operands)


def prepared(
    operands: list[Tensor],  # the caches, their sources, their scales if any, and the slots
    count: int,  # of caches
    kv_cache_dtype: str,
    names: str,
    kernel: str | None,  # the lowering that is forced
) -> launch.Prepared:
    """The write's kernel, by one look-up. An fp8 cache must have its fp8 dtype."""
    layouts = call_cache.layouts(operands)
    entry = call_cache.entry("write", count, kv_cache_dtype, names, kernel, *layouts)
    if entry.prepared is None:
        caches, sources = operands[:count], operands[count : 2 * count]
        *scales, slots = operands[2 * count :]
        check(caches, sources, scales, slots, kv_cache_dtype, names)
        program, ints = _program_for(caches, sources, scales, slots), (len(slots), len(caches[0]))
        entry.prepared = launch.prepare_text(Update, program, operands, ints, kernel)
    return entry.prepared


def _program_for(
    caches: Sequence[Tensor], sources: Sequence[Tensor], scales: Sequence[Tensor], slots: Tensor
) -> str:
    parts = tuple(
        (c.shape[1:], c.dtype, s.dtype, (scales[n].dtype, scales[n].shape) if scales else None)
        for n, (c, s) in enumerate(zip(caches, sources))
    )
    return _program(parts, slots.dtype)


@lru_cache(maxsize=256)
def _program(parts: tuple[_Part, ...], slot_dtype: torch.dtype) -> str:
    """The ints are the numbers of tokens and of pages."""
    slots = Operand("slot_mapping", slot_dtype)
    caches, sources, scales, stores = [], [], [], []
    for n, ((page, *shape), cache_dtype, source_dtype, scale) in enumerate(parts):
        caches.append(Operand(f"cache{n}", cache_dtype))
        sources.append(Operand(f"source{n}", source_dtype))
        slot = checked(apply(Op.MAX, load(slots, TOKEN), 0), param(1) * page)
        address, divisor = partial(load, caches[n], *in_pages(slot, page)), None
        if scale is not None:
            scales.append(Operand(f"scale{n}", scale[0]))
            divisor = partial(_scale_of_head, scales[n], scale[1])
        stores.append(store(sources[n], shape, address, divisor, when=load(slots, TOKEN) >= 0))
    return text.dumps(Update((*caches, *sources, *scales, slots), tuple(stores)))


def _scale_of_head(scales: Operand, shape: torch.Size, head: Expr) -> Expr:
    return load(scales, *(0 if size == 1 else head for size in shape))


_REST = "Tensor[] sources, Tensor[] scales, Tensor slots, str kv_cache_dtype, str names"
write_slots = library.define(f"write_slots(Tensor(a!)[] caches, {_REST}) -> ()", write, check)
_write_one = define_for_views("write_slots_in_base", _REST, lambda c, *rest: write([c], *rest))


@when_functionalised(write_slots, library.library)
def _write_each(
    caches: list[Tensor],
    sources: list[Tensor],
    scales: list[Tensor],
    slots: Tensor,
    kv_cache_dtype: str,
    names: str,
) -> None:
    """An op for each cache: Inductor copies one of two mutated arguments that share a storage."""
    check(caches, sources, scales, slots, kv_cache_dtype, names)
    for n, (cache, own) in enumerate(zip(caches, names.split())):
        _write_one(cache, sources[n : n + 1], scales[n : n + 1], slots, kv_cache_dtype, own)
