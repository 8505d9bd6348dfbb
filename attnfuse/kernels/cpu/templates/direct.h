// Products for a few rows, as in decoding. Staging would cost more than it saves, so keys and
// values go from memory straight to registers, where a group of M rows shares them.
#pragma once

#include "across.h"
#include "prefetch.h"

namespace attnfuse {

constexpr int DIRECT_ROWS = 12;

// Whether an entry with this many rows takes this path. It rounds differently from the staged one,
// so the choice ignores how the rows are cut, and backward can repeat it.
template <class P>
constexpr bool is_direct(i64 rows) {
  return !P::ALWAYS_STAGED && rows <= DIRECT_ROWS;
}

constexpr int MOST_MEMBERS = 16;
constexpr int STRETCH = 16;  // keys whose values are read through before the next ones
constexpr int TURN = 4;      // the same in a bundle, where each key is a stream of its own

// Blocks that are in the same tile, with the same hull and number of active rows. They take turns
// every few keys, so that heads which lie together in each token are read nearly in memory order.
template <class P>
struct Bundle {
  int size;
  Block<P>* blocks[MOST_MEMBERS];
};

// One group's rows in each member of a bundle.
struct Group {
  int number, count;                 // among the groups that pass over the tile
  float* lines[MOST_MEMBERS];        // TILE dots or weights to a row
  float* rows[MOST_MEMBERS][GROUP];  // the queries, or the results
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

// A group's dots. Lanes run along the features, PANEL keys at a time, and W keys' sums are folded
// into one vector. A dot's bits depend on neither M nor the bundle.
template <int I, int M, class P>
OUTLINE void dot_directly(const Bundle<P>& bundle, const Group& group) {
  constexpr bool paired = Features<P>::in_pairs(I), bytes = Features<P>::in_bytes(I);
  constexpr int STEP = paired || bytes ? 2 * W : W;
  // Features to a prefetch.
  constexpr int SPAN = max(STEP, P::BYTES[I] ? LINE * P::HEAD[I] / P::BYTES[I] : 0);
  if constexpr (P::FEATURE_RUN[I] == 1)
    if (Across<I, P> tile(*bundle.blocks[0]); tile.has_adjacent_keys())
      return tile.template dot<M>(group.rows[0], group.lines[0]);
  const Range hull = bundle.blocks[0]->hull;
  const Prefetcher<I, P> prefetcher(*bundle.blocks[0], bundle.size, group.number, group.count);
  for (int k = hull.first / W * W; k < hull.stop; k += W) {
    vf parts[MOST_MEMBERS][M][W / PANEL];
    ROLLED
    for (int part = 0; part < W / PANEL; part++) {
      ROLLED
      for (int member = 0; member < bundle.size; member++) {
        const Block<P>& block = *bundle.blocks[member];
        const auto* places = block.places + k + part * PANEL;
        vf sums[M][PANEL];
        UNROLL
        for (int m = 0; m < M; m++) {
          UNROLL
          for (int n = 0; n < PANEL; n++) sums[m][n] = vf{};
        }
        auto add = [&](int n, size_t d, vf key) INLINED {
          UNROLL
          for (int m = 0; m < M; m++)
            add_product<paired>(sums[m][n], at(group.rows[member][m] + d), key);
        };
        ROLLED
        for (size_t d = 0; d < P::HEAD[I]; d += STEP) {
          if (d % SPAN == 0)
            prefetcher.template send<SPAN, PANEL>(member, k + part * PANEL, d / SPAN * PANEL);
          UNROLL
          for (int n = 0; n < PANEL; n++) {
            if constexpr (P::FEATURE_RUN[I] > 1)
              Across<I, P>(block).prefetch((k / PANEL + part) * (P::HEAD[I] / W * PANEL) +
                                           d / W * PANEL + n);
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
        for (int m = 0; m < M; m++) parts[member][m][part] = fold<1, PANEL>(sums[m]);
      }
    }
    ROLLED
    for (int member = 0; member < bundle.size; member++) {
      UNROLL
      for (int m = 0; m < M; m++)
        at(group.lines[member] + m * TILE + k) =
            fold<PANEL, W / PANEL>(parts[member][m]) * shrinkage<I, P>();
    }
  }
}

// Adds weights[m][key] * value over a few keys to N vectors of each result, from feature d on.
// Values in pairs take weights in pairs.
template <int M, int N, class P, class Prefetch>
INLINE void weigh_panel(const Block<P>& block, const Group& group, int member, Range keys, size_t d,
                        Prefetch prefetch) {
  constexpr int VALUE = P::PRODUCTS;
  constexpr bool paired = Features<P>::in_pairs(VALUE), bytes = Features<P>::in_bytes(VALUE);
  constexpr int STEP = paired ? 2 : 1;
  const float* weights = group.lines[member];
  const u64 seen = block.seen;
  vf sums[M][N];
  UNROLL
  for (int m = 0; m < M; m++) {
    UNROLL
    for (int n = 0; n < N; n++) sums[m][n] = vf{};
  }
  ROLLED
  for (size_t k = keys.first; k < size_t(keys.stop); k += STEP) {
    prefetch(Nth<STEP>{});
    auto add = [&](int n, vf value) INLINED {
      UNROLL
      for (int m = 0; m < M; m++)
        add_product<paired>(sums[m][n], splat(weights[m * TILE + k / STEP]), value);
    };
    // What no row looks at may be stale, and must not be multiplied even by zero.
    if constexpr (paired) {
      auto *even = block.p.stored(Nth<VALUE>{}, block.e, block.places[k]) + d,
           *odd = block.p.stored(Nth<VALUE>{}, block.e, block.places[k + 1]) + d;
      alignas(64) static std::remove_pointer_t<decltype(even)> zeros[N * W]{};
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
          Two value = widen_two(block.p.stored(Nth<VALUE>{}, block.e, block.places[k]) + d + n * W);
          add(n, value.first), add(n + 1, value.second);
        }
      } else {
        UNROLL
        for (int n = 0; n < N; n++) add(n, block.template key<VALUE>(block.places[k], d + n * W));
      }
    }
  }
  UNROLL
  for (int m = 0; m < M; m++) {
    float* result = group.rows[member][m] + d;
    UNROLL
    for (int n = 0; n < N; n++) at(result + n * W) += sums[m][n] * shrinkage<VALUE, P>();
  }
}

// Adds the tile's weighted values to a group's results.
template <int M, class P>
OUTLINE void weigh_directly(const Bundle<P>& bundle, const Group& group) {
  constexpr int VECTORS = ceil_div(P::HEAD[P::PRODUCTS], W), REST = VECTORS % PANEL;
  if constexpr (P::FEATURE_RUN[P::PRODUCTS] == 1)
    if (Across<P::PRODUCTS, P> tile(*bundle.blocks[0]); tile.has_adjacent_keys())
      return tile.template weigh<M>(group.lines[0], group.rows[0]);
  const Range hull = bundle.blocks[0]->hull;
  const Prefetcher<P::PRODUCTS, P> prefetcher(*bundle.blocks[0], bundle.size, group.number,
                                              group.count);
  constexpr int bytes = P::STORED_BYTES[P::PRODUCTS];  // narrow values go twice as far
  const int turn = bundle.size > 1 ? TURN << (bytes == 1 || bytes == 2) : STRETCH << (bytes == 1);
  for (int start = hull.first / W * W; start < hull.stop; start += turn) {
    Range keys{start, min(start + turn, hull.stop + hull.stop % 2)};
    ROLLED
    for (int member = 0; member < bundle.size; member++) {
      const Block<P>& block = *bundle.blocks[member];
      size_t piece = 0;
      auto prefetch = [&](auto count) INLINED {
        prefetcher.template send<PANEL * W, count.value>(member, start, piece);
        piece += count.value;
      };
      ROLLED
      for (int v = 0; v + PANEL <= VECTORS; v += PANEL)
        weigh_panel<M, PANEL>(block, group, member, keys, v * W, prefetch);
      if constexpr (REST > 0)
        weigh_panel<M, REST>(block, group, member, keys, (VECTORS - REST) * W, prefetch);
    }
  }
}

}  // namespace attnfuse
