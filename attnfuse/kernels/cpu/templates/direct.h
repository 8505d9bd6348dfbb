// Products for a few rows, as in decoding. Staging would cost more than it saves, so keys and
// values go from memory straight to registers, where a group of M rows shares them.
#pragma once

#include "block.h"

namespace attnfuse {

constexpr int DIRECT_ROWS = 12, GROUP = 4;

// Whether an entry with this many rows takes this path. It rounds differently from the staged one,
// so the choice ignores how the rows are cut, and backward can repeat it.
template <class P>
constexpr bool is_direct(i64 rows) {
  return !P::INVARIANT && rows <= DIRECT_ROWS;
}

// Narrow vectors take several steps to a prefetch, or its bookkeeping would outweigh them.
constexpr int STEPS = W < 16 ? 4 : 1;
constexpr int STRETCH = 16;  // keys whose values are read through before the next ones

// Calls f(Nth<M>, first) for groups of M rows that together make [0, count).
template <class Visit>
INLINE void each_group(int count, Visit f) {
  for (int i = 0; i < count; i += GROUP) {
    if (count - i >= 4) f(Nth<4>{}, i);
    else if (count - i == 3) f(Nth<3>{}, i);
    else if (count - i == 2) f(Nth<2>{}, i);
    else f(Nth<1>{}, i);
  }
}

// Sends for the keys ahead, in order and a few lines at a time. Bursts would stall the arithmetic
// and pauses would idle the memory, so the inner loops call it, Calls times for every Keys keys.
template <int I, int Calls, int Keys, class P>
class Prefetcher {
  // A step covers one of a key's PARTS, or else KEYS whole keys.
  static constexpr int PARTS = max(Calls / Keys, 1), KEYS = ceil_div(Keys, max(Calls, 1));
  // In keys: about 128 cache lines.
  static constexpr int AHEAD = clamp(128 * P::GRAIN[I] / max(P::HEAD[I], 1), 24, 56);
  static constexpr unsigned ONE = 1 << 10;
  const Block<P>& block;
  const bool nearest;  // keys that lie far apart would evict one another from the first-level cache
  unsigned position, pace;  // in steps, times ONE

  template <int J>
  INLINE void send(size_t key, size_t part) const {
    constexpr int grain = max(P::GRAIN[J], 1),
                  features = round_up(ceil_div(P::HEAD[J], PARTS), grain);
    if constexpr (P::GRAIN[J] > 0) {
      UNROLL
      for (int k = 0; k < KEYS; k++) {
        UNROLL
        for (int d = 0; d < features; d += grain)
          if (features * PARTS == P::HEAD[J] || part * features + d < P::HEAD[J])
            block.p.prefetch(Nth<J>{}, block.e, block.places[key + k], part * features + d, W,
                             nearest);
      }
    }
  }

 public:
  // Several groups of rows each pass over the tile, and share what comes next between them.
  INLINE Prefetcher(const Block<P>& block, int first_row)
      : block(block), nearest(block.p.keys_are_adjacent()) {
    unsigned groups = ceil_div(block.active, GROUP), key = block.hull.first / W * W;
    key = groups == 1 ? key + AHEAD : TILE + first_row / GROUP * TILE / groups;
    position = key / KEYS * PARTS * ONE;
    pace = ONE * PARTS * Keys / (KEYS * max(Calls, 1)) / groups;
  }
  // After a product's keys come the next product's, and after the values the next tile.
  INLINE void operator()() {
    size_t step = position / ONE, key = step / PARTS * KEYS;
    position += pace;
    if (key < TILE) send<I>(key, step % PARTS);
    else if constexpr (I < P::PRODUCTS) send<I + 1>(key - TILE, step % PARTS);
    else send<0>(key, step % PARTS);
  }
};

// What the stored numbers of product I come out divided by.
template <int I, class P>
constexpr float shrinkage() {
  if constexpr (Features<P>::in_bytes(I)) {
    using Pointer = decltype(P{}.stored(Nth<I>{}, {}, {}));
    return SHRINKAGE<std::remove_const_t<std::remove_pointer_t<Pointer>>>;
  }
  return 1;
}

// dots[m][key] for the active rows from `first` on. Lanes run along the features, PANEL keys at a
// time, and W keys' sums are folded into one vector.
template <int I, int M, class P>
OUTLINE void dot_directly(const Block<P>& block, Matrix queries, int first,
                          float* __restrict dots) {
  constexpr bool paired = Features<P>::in_pairs(I), bytes = Features<P>::in_bytes(I);
  constexpr int STEP = paired || bytes ? 2 * W : W;
  Prefetcher<I, ceil_div(P::HEAD[I], STEPS * STEP), PANEL, P> prefetch(block, first);
  const float* query[M];
  UNROLL
  for (int m = 0; m < M; m++) query[m] = queries.row(block.picked[first + m]);
  for (int k = block.hull.first / W * W; k < block.hull.stop; k += W) {
    vf parts[M][W / PANEL];
    ROLLED
    for (int part = 0; part < W / PANEL; part++) {
      const auto* places = block.places + k + part * PANEL;

      vf sums[M][PANEL];
      UNROLL
      for (int m = 0; m < M; m++) {
        UNROLL
        for (int n = 0; n < PANEL; n++) sums[m][n] = vf{};
      }
      auto add = [&](int n, size_t d, vf key) INLINED {
        UNROLL
        for (int m = 0; m < M; m++) add_product<paired>(sums[m][n], at(query[m] + d), key);
      };
      ROLLED
      for (size_t d = 0; d < P::HEAD[I]; d += STEP) {
        if (d % (STEPS * STEP) == 0) prefetch();
        UNROLL
        for (int n = 0; n < PANEL; n++) {
          if constexpr (paired) {
            add(n, d / 2, block.template pairs<I>(places[n], d));
          } else if constexpr (bytes) {
            Two key = widen_two(block.p.stored(Nth<I>{}, block.e, places[n]) + d);
            add(n, d, key.first), add(n, d + W, key.second);
          } else {
            add(n, d, block.template key<I>(places[n], d));
          }
        }
      }
      UNROLL
      for (int m = 0; m < M; m++) parts[m][part] = fold<1, PANEL>(sums[m]);
    }
    UNROLL
    for (int m = 0; m < M; m++)
      at(dots + m * TILE + k) = fold<PANEL, W / PANEL>(parts[m]) * shrinkage<I, P>();
  }
}

// results[row] += sum over keys of weights[m][key] * value. Values in pairs take weights in pairs.
template <int M, class P>
OUTLINE void weigh_directly(const Block<P>& block, const float* weights, int first,
                            Matrix results) {
  constexpr int VALUE = P::PRODUCTS, VECTORS = ceil_div(P::HEAD[VALUE], W);
  constexpr bool paired = Features<P>::in_pairs(VALUE), bytes = Features<P>::in_bytes(VALUE);
  constexpr int STEP = paired ? 2 : 1, PASSES = ceil_div(max(VECTORS, 1), PANEL);
  Prefetcher<VALUE, PASSES, STEPS * STEP, P> prefetch(block, first);
  float* result[M];
  UNROLL
  for (int m = 0; m < M; m++) result[m] = results.row(block.picked[first + m]);
  const u64 seen = block.seen;
  for (int start = block.hull.first / W * W; start < block.hull.stop; start += STRETCH) {
    auto pass = [&](auto width, size_t d) INLINED {
      constexpr int N = width.value;
      vf sums[M][N];
      UNROLL
      for (int m = 0; m < M; m++) {
        UNROLL
        for (int n = 0; n < N; n++) sums[m][n] = vf{};
      }
      ROLLED
      for (size_t k = start, stop = min(start + STRETCH, block.hull.stop); k < stop; k += STEP) {
        if (STEPS == 1 || k % (STEPS * STEP) == 0) prefetch();
        auto add = [&](int n, vf value) INLINED {
          UNROLL
          for (int m = 0; m < M; m++)
            add_product<paired>(sums[m][n], splat(weights[m * TILE + k / STEP]), value);
        };
        // What no row looks at may be stale, and must not be multiplied even by zero.
        if constexpr (paired) {
          alignas(64) static const bf16 zeros[N * W]{};
          const bf16 *even = block.p.stored(Nth<VALUE>{}, block.e, block.places[k]) + d,
                     *odd = block.p.stored(Nth<VALUE>{}, block.e, block.places[k + 1]) + d;
          if (__builtin_expect((seen >> k & 3) != 3, 0))
            even = seen >> k & 1 ? even : zeros, odd = seen >> k & 2 ? odd : zeros;
          UNROLL
          for (int n = 0; n < N; n += 2) {
            Two value = zip(read_pairs(even + n * W), read_pairs(odd + n * W));
            add(n, value.first), add(n + 1, value.second);
          }
        } else if (__builtin_expect(seen >> k & 1, 1)) {
          if constexpr (bytes) {
            UNROLL
            for (int n = 0; n < N; n += 2) {
              Two value =
                  widen_two(block.p.stored(Nth<VALUE>{}, block.e, block.places[k]) + d + n * W);
              add(n, value.first), add(n + 1, value.second);
            }
          } else {
            UNROLL
            for (int n = 0; n < N; n++)
              add(n, block.template key<VALUE>(block.places[k], d + n * W));
          }
        }
      }
      UNROLL
      for (int m = 0; m < M; m++) {
        UNROLL
        for (int n = 0; n < N; n++) at(result[m] + d + n * W) += sums[m][n] * shrinkage<VALUE, P>();
      }
    };
    ROLLED
    for (int v = 0; v + PANEL <= VECTORS; v += PANEL) pass(Nth<PANEL>{}, v * W);
    if constexpr (VECTORS % PANEL != 0) pass(Nth<VECTORS % PANEL>{}, VECTORS / PANEL * PANEL * W);
  }
}

}  // namespace attnfuse
