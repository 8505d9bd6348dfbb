"""The one cache of prepared calls. Checks and planning run once for each layout of the tensors.

    entry = call_cache.entry("write", settings, *call_cache.layouts(tensors))
    if entry.prepared is None:
        entry.prepared = prepare(tensors, settings)

A key starts with the kind of call, and holds everything that `prepare` depends on.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch import Tensor

# A growing KV cache has new shapes at every step. The entries that were used longest ago go first.
CAPACITY = 2048


@dataclass(slots=True)
class CacheEntry:
    prepared: Any = None


@lru_cache(maxsize=CAPACITY)
def entry(*key: Hashable) -> CacheEntry:
    """The caller fills it, so that the cache holds no tensor of the call."""
    return CacheEntry()


def layouts(tensors: Iterable[Tensor]) -> list[Hashable]:
    return [(t.shape, t.stride(), t.dtype, t.device) for t in tensors]


def clear() -> None:
    entry.cache_clear()
