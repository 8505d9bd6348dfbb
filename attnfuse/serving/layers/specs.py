"""What a layer is told about its cache, and what it says that it needs."""

import math
from dataclasses import dataclass

import torch


class AttentionType:
    DECODER = "decoder"
    ENCODER = "encoder"
    ENCODER_ONLY = "encoder_only"
    ENCODER_DECODER = "encoder_decoder"


@dataclass
class CacheConfig:
    """Any object with some of these of vLLM's field names will do in its place."""

    block_size: int = 16
    cache_dtype: str = "auto"
    calculate_kv_scales: bool = False
    sliding_window: int | None = None


@dataclass(frozen=True)
class KVCacheSpec:
    block_size: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: torch.dtype

    def shape(self, num_blocks: int) -> tuple[int, ...]:
        """Of the tensor to assign to the layer's `kv_cache`."""
        pages = num_blocks, self.block_size, self.num_kv_heads
        if self.head_size_v == self.head_size:
            return 2, *pages, self.head_size
        return *pages, self.head_size + self.head_size_v

    @property
    def page_size_bytes(self) -> int:
        return math.prod(self.shape(1)) * self.dtype.itemsize


@dataclass(frozen=True)
class FullAttentionSpec(KVCacheSpec):
    """Every token stays in the cache."""


@dataclass(frozen=True)
class SlidingWindowSpec(KVCacheSpec):
    """Pages that have left the window may be reused."""

    sliding_window: int


@dataclass(frozen=True)
class MLAAttentionSpec(FullAttentionSpec):
    """One vector for each token, whose leading features are also its value."""

    def shape(self, num_blocks: int) -> tuple[int, ...]:
        return num_blocks, self.block_size, self.head_size
