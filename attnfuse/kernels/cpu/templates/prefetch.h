// Prefetching for decoding. The inner loops send for as many bytes as they read, a few keys
// further on: bursts would stall the arithmetic, and pauses would idle the memory.
#pragma once

#include "block.h"

namespace attnfuse {

// The hardware reads ahead within a page of memory, and in several pages at once. So keys are sent
// for a window at a time, in an order that goes round the window's pages.
constexpr int MEMORY_PAGE = 4096, STREAMS = 4;
struct Window {
  int size;
  u8 order[TILE];

  constexpr Window(int keys_to_a_page) : size(min(STREAMS * keys_to_a_page, TILE)), order{} {
    for (int k = 0, pages = size / keys_to_a_page; k < TILE; k++)
      order[k] = k / size * size + k % pages * keys_to_a_page + k % size / pages;
  }
};
constexpr Window WINDOWS[] = {1, 2, 4, 8, 16, 32, 64};

// Which cache to send to. Zen 4 keeps a third more bytes in flight to the second level, and Zen 5
// does not care. Ice Lake and Zen 3, which lack bf16, were tuned with the first.
#ifdef ISA_BF16
constexpr bool TO_NEAREST = false;
#else
constexpr bool TO_NEAREST = true;
#endif

// After a tile's keys of product I come the next product's, and after the values the next tile.
template <int I, class P>
class Prefetcher {
  static constexpr int NEXT = I < P::PRODUCTS ? I + 1 : 0;
  uintptr_t ahead[TILE];  // for each key, what to send for while it is read

 public:
  // In memory, each of the block's keys is followed by those of `members` - 1 other blocks.
  // Several groups of rows each pass over the tile, and share what comes next between them.
  OUTLINE Prefetcher(const Block<P>& block, int members, int group, int groups) {
    if constexpr (P::BYTES[I] == 0) return;
    const size_t first = block.hull.first / W * W, stop = round_up(block.hull.stop, W);
    const int keys_to_a_page = clamp(MEMORY_PAGE / max(members * P::BYTES[I], 1), 1, TILE);
    const Window& window = WINDOWS[31 - __builtin_clz(keys_to_a_page)];
    const u8* order = (stop - first == TILE ? window : WINDOWS[0]).order;  // or in turn
    auto next = [&](size_t key) INLINED {
      return block.template address<NEXT>(order[key % TILE] + (NEXT ? first : TILE));
    };
    size_t key = first;
    if (groups > 1) {
      constexpr size_t ONE = 256;  // a fixed point, to spare a division
      for (size_t pace = ONE / groups; key < stop; key++)
        ahead[key] = next((group * stop + key) * pace / ONE);
      return;
    }
    const size_t gap = min(window.size, int(stop));
    UNROLL_BY(4)
    for (; key + gap < stop; key++) ahead[key] = block.template address<I>(order[key + gap]);
    UNROLL_BY(4)
    for (; key < stop; key++) ahead[key] = next(key + gap - stop);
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
        uintptr_t first = ahead[key + (piece + n) / pieces] + offset;
        UNROLL
        for (int i = 0; i < length; i += LINE) prefetch_at(first + i, TO_NEAREST);
      }
    }
  }
};

}  // namespace attnfuse
