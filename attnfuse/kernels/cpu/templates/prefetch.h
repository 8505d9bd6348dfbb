// Prefetching for decoding. The inner loops send for as many bytes as they read, a few keys
// further on: bursts would stall the arithmetic, and pauses would idle the memory.
#pragma once

#include "block.h"

namespace attnfuse {

// After a tile's keys of product I come the next product's, and after the values the next tile.
template <int I, class P>
class Prefetcher {
  static constexpr int NEXT = I < P::PRODUCTS ? I + 1 : 0;
  static constexpr int ONE = 256;
  const Block<P>& block;
  size_t stop, restart;  // in keys
  size_t gap, pace;      // in keys, times ONE

  INLINE uintptr_t ahead(size_t key) const {
    key = (key * pace + gap) / ONE;
    return key < stop ? block.template address<I>(key)
                      : block.template address<NEXT>(key - stop + restart);
  }

 public:
  // In memory, each of the block's keys is followed by those of `members` - 1 other blocks.
  // Several groups of rows each pass over the tile, and share what comes next between them.
  INLINE Prefetcher(const Block<P>& block, int members, int group, int groups)
      : block(block),
        stop(round_up(block.hull.stop, W)),
        restart(NEXT ? block.hull.first / W * W : TILE),
        pace(ONE / groups) {
    int bytes = members > 1 ? 12288 : 8192;
    int near = clamp(round_up(bytes / max(members * P::BYTES[I], 1), 4), 4, 48);
    gap = groups == 1 ? near * ONE : stop * (ONE + group * pace);
  }

  // With each key cut into pieces of N features, sends for Count pieces from `piece` on, counted
  // from those of `key`.
  template <int N, int Count>
  INLINE void send(size_t member, size_t key, size_t piece) const {
    if constexpr (P::BYTES[I] > 0) {
      constexpr int BYTES = P::BYTES[I], size = N * BYTES / P::HEAD[I];
      constexpr int pieces = ceil_div(BYTES, size), run = pieces % Count ? 1 : Count;
      constexpr int length = min(run * size, BYTES);
      UNROLL
      for (int n = 0; n < Count; n += run) {
        size_t offset = member * BYTES + (piece + n) % pieces * size;
        uintptr_t first = ahead(key + (piece + n) / pieces) + offset;
        UNROLL
        for (int i = 0; i < length; i += LINE) prefetch_at(first + i);
      }
    }
  }
};

}  // namespace attnfuse
