"""vLLM's cache ops. Each layout is a permuted view that `write_slots` can fill."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from attnfuse.compat.dispatch import writing_to
from attnfuse.compat.faults.shared_inputs import guard_shared_offsets
from attnfuse.compat.functional import when_functionalised
from attnfuse.runtime import library
from attnfuse.runtime.ops import checked_index
from attnfuse.serving import fp8
from attnfuse.serving.checks import INDICES, expect, invalid, refuse_tangents
from attnfuse.serving.ops.views import define_for_views
from attnfuse.serving.ops.writes import write_slots

Scale = Tensor | float | None
_KV_NAMES = "key_cache,key,k_scale value_cache,value,v_scale"
_MLA_NAMES = "kv_cache,kv_c,scale kv_cache,k_pe,scale"


def reshape_and_cache(
    key: Tensor,  # [tokens, kv_heads, d]
    value: Tensor,
    key_cache: Tensor,  # [pages, kv_heads, d / x, page_size, x]
    value_cache: Tensor,  # [pages, kv_heads, d, page_size]
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Scale = None,
    v_scale: Scale = None,
) -> None:
    """Store tokens in the layout that `paged_attention_v1` reads."""
    expect("key_cache", key_cache, [None] * 5)
    expect("value_cache", value_cache, [None] * 4)
    caches = [key_cache.permute(0, 3, 1, 2, 4), value_cache.permute(0, 3, 1, 2)]
    scales = _scales(kv_cache_dtype, key.device, k_scale, v_scale)
    store(caches, [key, value], scales, slot_mapping, kv_cache_dtype, _KV_NAMES)


def reshape_and_cache_flash(
    key: Tensor,  # [tokens, kv_heads, d]
    value: Tensor,
    key_cache: Tensor,  # [pages, page_size, kv_heads, d]
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    k_scale: Scale = None,
    v_scale: Scale = None,
    k_scale_float: float = 1.0,
    v_scale_float: float = 1.0,
) -> None:
    """Store tokens in the layout that `flash_attn_varlen_func` reads."""
    expect("key_cache", key_cache, [None] * 4)
    expect("value_cache", value_cache, [None] * 4)
    k_scale = k_scale_float if k_scale is None else k_scale
    v_scale = v_scale_float if v_scale is None else v_scale
    scales = _scales(kv_cache_dtype, key.device, k_scale, v_scale)
    store([key_cache, value_cache], [key, value], scales, slot_mapping, kv_cache_dtype, _KV_NAMES)


def concat_and_cache_mla(
    kv_c: Tensor,  # [tokens, rank]
    k_pe: Tensor,  # [tokens, rope_dim]
    kv_cache: Tensor,  # [pages, page_size, rank + rope_dim]
    slot_mapping: Tensor,
    kv_cache_dtype: str = "auto",
    scale: Scale = None,
) -> None:
    """Store each token's latent vector, followed by its rotary key."""
    expect("kv_c", kv_c, (None, None))
    k_pe = k_pe.squeeze(1) if k_pe.ndim == 3 else k_pe
    expect("k_pe", k_pe, (None, None), (kv_c.dtype,))
    rank = kv_c.shape[1]
    expect("kv_cache", kv_cache, (None, None, rank + k_pe.shape[1]))
    caches = [kv_cache[:, :, None, :rank], kv_cache[:, :, None, rank:]]
    scales = _scales(kv_cache_dtype, kv_c.device, scale) * 2
    store(caches, [kv_c[:, None], k_pe[:, None]], scales, slot_mapping, kv_cache_dtype, _MLA_NAMES)


def store(
    caches: list[Tensor],
    sources: list[Tensor],
    scales: list[Tensor],
    slots: Tensor,
    kv_cache_dtype: str,
    names: str,
) -> None:
    """A cache is no part of autograd's graph, even if what it stores is."""
    for cache, source in zip(caches, sources):
        refuse_tangents(cache=cache, source=source)
    for scale in scales:
        refuse_tangents(scale=scale)
    sources, scales = ([t.detach() if t.requires_grad else t for t in x] for x in (sources, scales))
    guard_shared_offsets(caches[0])
    write_slots(caches, sources, scales, slots, kv_cache_dtype, names)


def append(caches: list[Tensor], sources: list[Tensor], slots: Tensor, names: str) -> None:
    """For the ops that take no scales: an fp8 cache is written at a scale of one."""
    kv_cache_dtype = {fp8.E4M3: "fp8_e4m3", fp8.E5M2: "fp8_e5m2"}.get(caches[0].dtype, "auto")
    scales = _scales(kv_cache_dtype, slots.device, None) * len(caches)
    store(caches, sources, scales, slots, kv_cache_dtype, names)


def _scales(kv_cache_dtype: str, device: torch.device, *scales: Scale) -> list[Tensor]:
    quantised = fp8.stored_dtype(kv_cache_dtype) is not None
    return [fp8.as_scale(scale, device) for scale in scales] if quantised else []


def swap_blocks(
    src: Tensor,
    dst: Tensor,
    block_size_in_bytes: int | Tensor | None = None,
    block_mapping: Tensor | None = None,
) -> None:
    """For each row (a, b) of the mapping, dst[b] = src[a]. The devices may differ.

    The size may be left out, and a block is then an entry of the first dimension.
    """
    if block_mapping is None and isinstance(block_size_in_bytes, Tensor):
        block_size_in_bytes, block_mapping = None, block_size_in_bytes
    if block_mapping is None:
        raise invalid("block_mapping", "is needed")
    if block_size_in_bytes is not None:
        size = block_size_in_bytes
        size = int(size) if isinstance(size, Tensor) else size
        if src.shape[1:] != dst.shape[1:] or size != math.prod(src.shape[1:]) * src.itemsize:
            src, dst = _in_blocks("src", src, size), _in_blocks("dst", dst, size)
    expect("dst", dst, (None, *src.shape[1:]), (src.dtype,))
    if src.is_meta and not dst.is_meta:
        raise invalid("src", "must be on a device that holds data")
    refuse_tangents(src=src, dst=dst)
    pages = _pages(block_mapping, src.shape[0], dst.shape[0])
    guard_shared_offsets(dst)
    copy_pages(dst, src, *pages)


def _in_blocks(name: str, x: Tensor, size: int) -> Tensor:
    if size <= 0 or size % x.itemsize or x.numel() * x.itemsize % size or not x.is_contiguous():
        raise invalid(
            "block_size_in_bytes", f"of {size} does not cut {name} into contiguous blocks"
        )
    return x.view(-1, size // x.itemsize)


def copy_blocks(
    key_caches: Sequence[Tensor], value_caches: Sequence[Tensor], block_mapping: Tensor
) -> None:
    """For each row (a, b) of the mapping, cache[b] = cache[a] in every layer."""
    if len(key_caches) != len(value_caches):
        raise invalid("value_caches", f"must hold {len(key_caches)} layers, as key_caches does")
    caches = [*key_caches, *value_caches]
    if not caches:
        return
    pages = caches[0].shape[0]
    for cache in caches:
        refuse_tangents(cache=cache)
        pages = min(pages, cache.shape[0])
    sources, targets = _pages(block_mapping, pages, pages)
    for cache in caches:
        guard_shared_offsets(cache)
        copy_pages(cache, None, sources, targets)


def _pages(mapping: Tensor, sources: int, targets: int) -> tuple[Tensor, Tensor]:
    expect("block_mapping", mapping, (None, 2), INDICES)
    name = "block_mapping"
    if mapping.is_meta:
        raise invalid(name, "must be on a device that holds data")
    return checked_index(mapping[:, 0], sources, name), checked_index(mapping[:, 1], targets, name)


def _copy_pages(dst: Tensor, src: Tensor | None, sources: Tensor, targets: Tensor) -> None:
    src = dst if src is None else src
    if dst.itemsize == 1:  # fp8 cannot be indexed
        src, dst = src.view(torch.uint8), dst.view(torch.uint8)

    def moved(x: Tensor, device: torch.device) -> Tensor:
        return x.to(device, non_blocking=device.type != "cpu")

    pages = src.index_select(0, moved(sources, src.device))
    with writing_to(dst):
        dst.index_copy_(0, moved(targets, dst.device).long(), moved(pages, dst.device))


_REST = "Tensor? src, Tensor sources, Tensor targets"
copy_pages = library.define(
    f"copy_pages(Tensor(a!) dst, {_REST}) -> ()", _copy_pages, lambda *a: None
)
when_functionalised(copy_pages, library.library)(
    define_for_views("copy_pages_in_base", _REST, _copy_pages)
)
