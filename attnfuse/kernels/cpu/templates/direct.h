// Products for a few rows, as in decoding. Staging would cost more than it saves, so keys and
// values go from memory straight to registers, where a group of M rows shares them.
#pragma once

#include "across.h"

namespace attnfuse {

constexpr int DIRECT_ROWS = 12;

// Whether an entry with this many rows takes this path. It rounds differently from the staged one,
// so the choice ignores how the rows are cut, and backward can repeat it.
template <class P>
constexpr bool is_direct(i64 rows) {
  return !P::ALWAYS_STAGED && rows <= DIRECT_ROWS;
}

constexpr int MOST_MEMBERS = 16;
constexpr int TURN = 16;  // keys whose values are read through before the next ones

// Blocks that are in the same tile, with the same hull and number of active rows. They take turns
// every few keys, so that heads which lie together in each token are read nearly in memory order.
template <class P>
struct Bundle {
  int size;
  Block<P>* blocks[MOST_MEMBERS];
};

// Up to GROUP rows of one block. The groups of a bundle take turns, and all have as many rows.
template <class P>
struct Group {
  const Block<P>* block;
  float* lines;        // TILE dots or weights to a row
  float* rows[GROUP];  // the queries, or the results
};
constexpr int MOST_GROUPS = MOST_MEMBERS * DIRECT_ROWS / GROUP;

template <class P>
struct Groups {
  int count, members;
  int first_place;  // of the tile, in a block's `places`
  Group<P> each[MOST_GROUPS];

  // While a key of product I is read, the one this many places further on is sent for.
  template <int I>
  INLINE int lead() const {
    return min(STREAMS * int(ceil_div(AHEAD, max(members * P::BYTES[I], 1))), TILE);
  }
};

// The features of one key of product I, from the dth on.
template <int I, class P>
class Cursor {
  using F = Features<P>;
  static constexpr bool STORED = P::STORED_BYTES[I] > 0;
  const Block<P>* block;
  const typename P::Key* place;
  size_t d;
  const void* first;

  INLINE auto stored() const {
    if constexpr (STORED) return block->p.stored(Nth<I>{}, block->e, *place);
  }

 public:
  // A read takes STEP features, and gives PARTS vectors.
  static constexpr int PER_VECTOR = F::in_pairs(I) ? 2 * W : W;
  static constexpr int PARTS =
      P::STORED_BYTES[I] == 1 && P::HEAD[I] % (2 * PER_VECTOR) == 0 ? 2 : 1;
  static constexpr int STEP = PARTS * PER_VECTOR;

  Cursor() = default;
  INLINE Cursor(const Block<P>& block, const typename P::Key& place, size_t d)
      : block(&block), place(&place), d(d) {
    if constexpr (STORED) first = in_register(stored() + d);
  }
  INLINE Two read(size_t offset) const {
    if constexpr (!STORED) {
      return {block->template key<I>(*place, d + offset), vf{}};
    } else {
      const auto* p = static_cast<decltype(stored())>(first) + offset;
      if constexpr (F::in_pairs(I) && PARTS == 2) return read_twice_as_many_pairs(p);
      else if constexpr (F::in_pairs(I)) return {read_pairs(p), vf{}};
      else if constexpr (F::in_bytes(I)) return widen_two(p);
      else return {widen_at(p), vf{}};
    }
  }
};

// The bytes that this many features of product I take, or zero if that is not known.
template <int I, class P>
constexpr i64 bytes_of(i64 features) {
  constexpr i64 head = max(P::HEAD[I], 1), bytes = P::BYTES[I];
  return bytes % head ? size_t(features * bytes) / head : features * (bytes / head);
}

// What the stored numbers of product I come out divided by.
template <int I, class P>
constexpr float shrinkage() {
  if constexpr (Features<P>::in_bytes(I)) {
    using Pointer = decltype(P{}.stored(Nth<I>{}, {}, {}));
    return SHRINKAGE<std::remove_const_t<std::remove_pointer_t<Pointer>>>;
  }
  return 1;
}

// The groups' dots. Lanes run along the features, PANEL keys at a time, and W keys' sums are folded
// into one vector. A dot's bits depend on neither M nor the other groups.
template <int I, int M, class P>
OUTLINE void dot_directly(const Groups<P>& groups) {
  using Reading = Cursor<I, P>;
  constexpr bool paired = Features<P>::in_pairs(I);
  constexpr int STEP = Reading::STEP;
  constexpr int SPAN = round_up(P::BYTES[I] ? LINE * P::HEAD[I] / P::BYTES[I] : 1, STEP);
  const Block<P>& leader = *groups.each[0].block;
  if constexpr (P::FEATURE_RUN[I] == 1)
    if (Across<I, P> tile(leader); tile.has_adjacent_keys()) {
      for (int g = 0; g < groups.count; g++)
        tile.template dot<M>(groups.each[g].rows, groups.each[g].lines);
      return;
    }
  const size_t lead = groups.template lead<I>();
  const P p = leader.p;
  const Group<P>*const begin = groups.each, *const end = begin + groups.count;
  for (int k = leader.hull.first / W * W; k < leader.hull.stop; k += W) {
    vf parts[MOST_GROUPS][M][W / PANEL], (*own)[M][W / PANEL] = parts;
    const Group<P>* group = begin;
    // One loop over the panels and the groups: with two, a compiler spills what it hoists.
    ROLLED
    for (size_t part = 0, first = groups.first_place + k; part < W / PANEL;) {
      const Block<P>& block = *group->block;
      const auto* places = in_register(block.places + first);
      Reading keys[PANEL];
      uintptr_t ahead[PANEL];
      vf sums[M][PANEL] = {};
      UNROLL
      for (int n = 0; n < PANEL; n++) {
        keys[n] = {block, places[n], 0};
        ahead[n] = uintptr_t(p.address(Nth<I>{}, block.e, (places + lead)[n]));
      }
      auto step = [&](size_t d) INLINED {
        Two x[PANEL];
        UNROLL
        for (int n = 0; n < PANEL; n++) {
          if constexpr (P::FEATURE_RUN[I] > 1)
            Across<I, P>(block).prefetch(first / PANEL * (P::HEAD[I] / W * PANEL) + d / W * PANEL +
                                         n);
          x[n] = keys[n].read(d);
        }
        UNROLL
        for (int i = 0; i < Reading::PARTS * M; i++) {
          const int half = i / M, m = i % M;
          const float* features = (float*)((char*)group->rows[m] + d * (paired ? 2 : 4));
          const vf query = in_register(at(features + half * W));
          UNROLL
          for (int n = 0; n < PANEL; n++)
            add_product<paired>(sums[m][n], query, half ? x[n].second : x[n].first);
        }
      };
      ROLLED
      for (size_t span = 0; span < P::HEAD[I]; span += SPAN) {
        UNROLL
        for (int n = 0; n < PANEL; n++)
          send_for<bytes_of<I, P>(SPAN)>(ahead[n] + bytes_of<I, P>(span));
        UNROLL_BY(4)
        for (size_t d = 0; d < SPAN; d += STEP)
          if (P::HEAD[I] % SPAN == 0 || span + d < P::HEAD[I]) step(span + d);
      }
      UNROLL
      for (int m = 0; m < M; m++) (*own)[m][part] = fold<1, PANEL>(sums[m]);
      if (own++; ++group == end) group = begin, own = parts, part++, first += PANEL;
    }
    ROLLED
    for (int g = 0; g < groups.count; g++) {
      UNROLL
      for (int m = 0; m < M; m++)
        at(groups.each[g].lines + m * TILE + k) =
            fold<PANEL, W / PANEL>(parts[g][m]) * shrinkage<I, P>();
    }
  }
}

// Adds weights[m][key] * value over a few keys to N vectors of each result, from feature d on.
// Values in pairs take weights in pairs.
template <int M, int N, class P>
INLINE void weigh_panel(const Group<P>& group, int first_place, Range keys, size_t d, size_t lead) {
  constexpr int VALUE = P::PRODUCTS;
  using Reading = Cursor<VALUE, P>;
  constexpr bool paired = Features<P>::in_pairs(VALUE);
  constexpr int AT_ONCE = paired ? 2 : 1;
  const Block<P>& block = *group.block;
  const auto *place = block.places + first_place + keys.first,
             *stop = place + (keys.stop - keys.first);
  const float* weights = group.lines + keys.first / AT_ONCE;
  const size_t offset = bytes_of<VALUE, P>(d);
  const bool has_unseen = ~block.seen;
  // Floats are summed in two levels, to be as exact as eager. bf16 has no use for those digits.
  vf sums[M][N];
  UNROLL
  for (int m = 0; m < M; m++) {
    UNROLL
    for (int n = 0; n < N; n++) sums[m][n] = paired ? at(group.rows[m] + d + n * W) : vf{};
  }
  do {
    UNROLL
    for (int n = 0; n < AT_ONCE; n++)
      send_for<bytes_of<VALUE, P>(N * W)>(
          uintptr_t(block.p.address(Nth<VALUE>{}, block.e, (place + lead)[n])) + offset);
    vf values[N];
    if constexpr (paired) {
      auto *even = block.p.stored(Nth<VALUE>{}, block.e, place[0]) + d,
           *odd = block.p.stored(Nth<VALUE>{}, block.e, place[1]) + d;
      alignas(64) static std::remove_pointer_t<decltype(even)> zeros[N * W]{};
      if (__builtin_expect(has_unseen, 0)) {
        const u64 seen = block.seen >> (in_register(place) - block.places) % TILE;
        even = seen & 1 ? even : zeros, odd = seen & 2 ? odd : zeros;
      }
      UNROLL
      for (int n = 0; n < N; n += 2) {
        Two zipped = read_zipped(even + n * W, odd + n * W);
        values[n] = zipped.first, values[n + 1] = zipped.second;
      }
    } else {
      const Reading value(block, *place, d);
      UNROLL
      for (int n = 0; n < N; n += Reading::PARTS) {
        Two x = value.read(n * W);
        values[n + Reading::PARTS - 1] = x.second, values[n] = x.first;
      }
    }
    UNROLL
    for (int m = 0; m < M; m++) {
      UNROLL
      for (int n = 0; n < N; n++)
        add_product<paired>(sums[m][n], splat(weights[m * TILE]), values[n]);
    }
  } while (weights++, (place += AT_ONCE) < stop);
  UNROLL
  for (int m = 0; m < M; m++) {
    float* result = group.rows[m] + d;
    UNROLL
    for (int n = 0; n < N; n++)
      at(result + n * W) =
          paired ? sums[m][n] : at(result + n * W) + sums[m][n] * shrinkage<VALUE, P>();
  }
}

// Adds the tile's weighted values to the groups' results.
template <int M, class P>
OUTLINE void weigh_directly(const Groups<P>& groups) {
  constexpr int VALUE = P::PRODUCTS, VECTORS = ceil_div(P::HEAD[VALUE], W);
  constexpr int N = M <= 2 || PANEL == 4 ? 4 : 2, REST = VECTORS % N;
  const Block<P>& leader = *groups.each[0].block;
  if constexpr (P::FEATURE_RUN[VALUE] == 1)
    if (Across<VALUE, P> tile(leader); tile.has_adjacent_keys()) {
      for (int g = 0; g < groups.count; g++)
        tile.template weigh<M>(groups.each[g].lines, groups.each[g].rows);
      return;
    }
  const Range hull = leader.hull;
  const int turn = groups.members > 1 ? STREAMS : TURN;
  const int lead = max(groups.template lead<VALUE>(), turn);
  for (int start = hull.first / W * W; start < hull.stop; start += turn) {
    ROLLED
    for (int g = 0; g < groups.count; g++) {
      const Group<P>& group = groups.each[g];
      // What no row looks at may be stale, and must not be multiplied even by zero.
      u64 left = group.block->seen & ~u64(0) >> (TILE - turn) << start;
      if constexpr (Features<P>::in_pairs(VALUE)) {
        left = (left | left >> 1) & 0x5555555555555555;
        left |= left << 1;
      }
      while (left) {
        const u64 rest = left & (left + (left & -left));  // without its first run of keys
        const Range keys{__builtin_ctzll(left), TILE - __builtin_clzll(left ^ rest)};
        ROLLED
        for (int v = 0; v + N <= VECTORS; v += N)
          weigh_panel<M, N>(group, groups.first_place, keys, v * W, lead);
        if constexpr (REST > 0)
          weigh_panel<M, REST>(group, groups.first_place, keys, (VECTORS - REST) * W, lead);
        left = rest;
      }
    }
  }
}

}  // namespace attnfuse
