"""Caches whose memory interleaves or overlaps, such as the pair `pool.unbind(1)`.

AOTAutograd merges such inputs of a graph into their common base, and fails if it cannot tell
which tensor that is. So they are made anew, as views of one tensor over the same memory. It cannot
merge two dtypes at all, so such caches go to the ops as `_cache_bytes`.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnfuse.compat.autograd import have_one_base
from attnfuse.compat.dispatch import storage_id
from attnfuse.compat.dynamo import mark_static
from attnfuse.compat.faults.shared_inputs import lie_apart


def give_one_base(bound: Any, holders: Sequence[Any]) -> None:
    """`bound` has just become the `kv_cache` of one of the holders."""
    for storage in {storage_id(tensor) for tensor in _tensors(bound)}:
        caches = [(holder, vars(holder).get("kv_cache")) for holder in holders]
        held = {id(x): x for _, cache in caches for x in _tensors(cache)}
        sharing = [x for x in held.values() if storage_id(x) == storage]
        _fix_sizes(sharing)
        is_mixed = len({x.dtype for x in sharing}) > 1
        if lie_apart(sharing) or (have_one_base(sharing) and not is_mixed):
            continue
        with torch.inference_mode(False):
            sources = {id(x): x.view(torch.uint8) if is_mixed else x for x in sharing}
            base = sharing[0].new_empty(0, dtype=torch.uint8 if is_mixed else sharing[0].dtype)
            base.set_(sharing[0].untyped_storage())
            views = {
                key: base.as_strided(x.shape, x.stride(), x.storage_offset())
                for key, x in sources.items()
            }
        _fix_sizes(list(views.values()))
        for holder, cache in caches:
            if any(id(x) in views for x in _tensors(cache)):
                vars(holder)["_cache_bytes" if is_mixed else "kv_cache"] = _replaced(cache, views)


def _fix_sizes(sharing: list[Tensor]) -> None:
    """AOTAutograd compares every two inputs that share a storage, which is slow on symbols."""
    for tensor in sharing if len(sharing) > 2 else ():
        mark_static(tensor)


def _tensors(cache: Any) -> list[Tensor]:
    if isinstance(cache, list | tuple):
        return [tensor for part in cache for tensor in _tensors(part)]
    return [cache] if type(cache) is Tensor and not cache.is_meta else []


def _replaced(cache: Any, views: dict[int, Tensor]) -> Any:
    if isinstance(cache, list | tuple):
        parts = [_replaced(part, views) for part in cache]
        return parts if isinstance(cache, list) else tuple(parts)
    return views.get(id(cache), cache)
