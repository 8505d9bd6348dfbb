// A block of one batch entry's rows, walking over the tiles of keys that it can see.
//
// P is the generated struct. Its products are numbered, and the values count as one more: their
// "key" is the value and their "query" the result's gradient.
#pragma once

#include "gemm.h"
#include "launch.h"

namespace attnfuse {

constexpr int CHUNK = 48;      // rows whose scores are held at once
constexpr int AHEAD = 16;      // how many keys ahead to prefetch
constexpr float MARGIN = 104;  // as in ir/visibility.py

template <class F, int... I>
INLINE void each(F f, std::integer_sequence<int, I...>) {
  (f(Nth<I>{}), ...);
}
template <int N, class F>
INLINE void each(F f) {
  each(f, Indices<N>{});
}

// Where each product's features lie in a row of scratch memory.
template <class P>
struct Features {
  static constexpr int VALUE = P::PRODUCTS;
  static constexpr int width(int i) {
    return round_up(max(P::HEAD[i], 1), P::PAIRED[i] ? 2 * W : W);
  }
  static constexpr int start(int i) { return i == 0 ? 0 : start(i - 1) + width(i - 1); }
  static constexpr int QUERIES = start(VALUE), VALUES = width(VALUE), ALL = QUERIES + VALUES;
  // Enough rows to pay for staging a tile, and few enough to stay in the second-level cache.
  static constexpr int ROWS = clamp(80000 / ALL / CHUNK, 1, 8) * CHUNK;
};

// A vector of features from read(n), with zeros past the head size.
template <int Head, class Read>
INLINE vf padded(int d, Read read) {
  if (Head % (2 * W) != 0 || Head == 0)
    if (d >= Head) return vf{};
  if constexpr (Head % W == 0) return read(W);
  int n = min(W, Head - d);
  return first_lanes(n) ? read(n) : vf{};
}

template <class P>
struct Block : Features<P> {
  using F = Features<P>;
  using Key = typename P::Key;

  struct Row {
    typename P::Row at;
    i64 first, stop;    // no key outside is visible
    const u8* summary;  // one byte a tile, or null
    bool open;          // whether the open score holds, where there is no summary
  };
  // One row's part in the current tile.
  struct Span : Range {
    bool open;
  };

  P p;
  typename P::Entry e;
  i64 keys;
  int count;
  Row rows[F::ROWS];

  i64 start;   // the tile's first key
  u64 seen;    // its keys that are in some row's range
  Range hull;  // the least range that holds those
  int active;
  int picked[F::ROWS];
  Span spans[F::ROWS];
  Key places[TILE + AHEAD];

  void begin(const P& program, i64 entry, i64 first_row, i64 most_rows) {
    p = program;
    e = p.entry(entry);
    keys = p.key_count(e);
    count = clamp(p.row_count(e) - first_row, 0, most_rows);
    for (int i = 0; i < count; i++) {
      Row& row = rows[i];
      row.at = p.row(e, first_row + i);
      row.first = clamp(p.first(e, row.at), 0, keys);
      row.stop = clamp(p.stop(e, row.at), 0, keys);
      row.summary = nullptr;
      row.open = !P::SUMMARIZED;
      if constexpr (P::SUMMARIZED)
        if (p.summary()) trim(row, p.summary() + p.summary_line(e, row.at) * ceil_div(keys, TILE));
    }
  }

  // Drops the hidden tiles at both ends, so that the unfilled part of a cache costs nothing.
  static void trim(Row& row, const u8* summary) {
    row.summary = summary;
    i64 first = row.first / TILE, stop = ceil_div(row.stop, TILE);
    for (u64 eight; stop - first >= 8; stop -= 8) {
      __builtin_memcpy(&eight, summary + stop - 8, 8);
      if (eight & 0x0101010101010101 * SOME_VISIBLE) break;
    }
    while (first < stop && !(summary[stop - 1] & SOME_VISIBLE)) stop--;
    while (first < stop && !(summary[first] & SOME_VISIBLE)) first++;
    row.first = max(row.first, first * TILE);
    row.stop = min(row.stop, stop * TILE);
  }

  // Whether keys that were left out could matter to a row with this maximum.
  bool misses_keys(float top) const { return p.ceiling() > -INF && top <= p.ceiling() + MARGIN; }
  void show_all(Row& row) const { row = {row.at, 0, keys, nullptr, false}; }
  static void hide_all(Row& row) { row.stop = 0; }

  struct Tiles {
    i64 first, stop;
  };
  Tiles tiles() const {
    i64 first = keys, stop = 0;
    for (int i = 0; i < count; i++) {
      if (rows[i].first >= rows[i].stop) continue;
      first = min(first, rows[i].first);
      stop = max(stop, rows[i].stop);
    }
    return stop ? Tiles{first / TILE, ceil_div(stop, TILE)} : Tiles{};
  }

  // Lists the rows that see something of a tile, and locates its keys. False if there are none.
  OUTLINE bool enter(i64 tile) {
    i64 base = start = tile * TILE;
    u64 mask = 0;
    int found = 0;
    for (int i = 0; i < count; i++) {
      const Row& row = rows[i];
      i64 first = max(row.first - base, i64(0)), stop = min(row.stop - base, i64(TILE));
      if (first >= stop) continue;
      bool open = row.open;
      if (P::SUMMARIZED && row.summary) {
        if (!(row.summary[tile] & SOME_VISIBLE)) continue;
        open = !(row.summary[tile] & SOME_MASKED);
      }
      mask |= ~u64(0) >> (TILE - (stop - first)) << first;
      picked[found] = i;
      spans[found++] = {{int(first), int(stop)}, open};
    }
    active = found, seen = mask;
    if (!found) return false;
    hull = {__builtin_ctzll(mask), TILE - __builtin_clzll(mask)};
    // Past the last key, a place repeats it, so that any of them can be read.
    i64 last = keys - 1;
    for (int k = hull.first / W * W, stop = round_up(hull.stop, W) + AHEAD; k < stop; k++)
      places[k] = p.place(e, min(base + k, last));
    return true;
  }

  Range hull_of(int first, int stop) const {
    Range range = spans[first];
    for (int i = first + 1; i < stop; i++)
      range = {min(range.first, spans[i].first), max(range.stop, spans[i].stop)};
    return range;
  }
  // Calls f(rows, keys) for each band of a chunk's rows, with the keys that the band needs.
  template <class Visit>
  INLINE void each_band(Range chunk, Visit f) const {
    for (int i = chunk.first; i < chunk.stop; i += BAND) {
      int stop = min(i + BAND, chunk.stop);
      f(Range{i - chunk.first, stop - chunk.first}, hull_of(i, stop));
    }
  }
  INLINE vi within(Range span, int k) const {
    return (lane_numbers() >= span.first - k) & (lane_numbers() < span.stop - k);
  }

  template <int I>
  INLINE vf query(int row, int d) const {
    return padded<P::HEAD[I]>(
        d, [&](int n) INLINED { return p.query(Nth<I>{}, e, rows[row].at, d, n); });
  }
  template <int I>
  INLINE vf key(const Key& place, int d) const {
    return padded<P::HEAD[I]>(d, [&](int n) INLINED { return p.key(Nth<I>{}, e, place, d, n); });
  }
  // Zero where no row looks, whatever stale contents lie there.
  template <int I>
  INLINE vf seen_key(int k, int d) const {
    return seen >> k & 1 ? key<I>(places[k], d) : vf{};
  }
  // Asks for the features [d, d + Count) of a key that will soon be read.
  template <int I, int Count>
  INLINE void prefetch(const Key& place, int d) const {
    constexpr int grain = P::GRAIN[I];
    if constexpr (grain > 0)
      if (grain <= Count || d % grain == 0) UNROLL
    for (int x = 0; x < Count; x += grain)
      if (P::HEAD[I] % Count == 0 || d + x < P::HEAD[I]) p.prefetch(Nth<I>{}, e, place, d + x, W);
  }

  // [row][feature]
  template <int I, bool Paired>
  OUTLINE void stage_queries(Matrix to) const {
    for (int i = 0; i < count; i++) {
      float* line = to.row(i);
      for (int d = 0; d < F::width(I); d += Paired ? 2 * W : W) {
        if constexpr (Paired) at(line + d / 2) = pack_pairs(query<I>(i, d), query<I>(i, d + W));
        else at(line + d) = query<I>(i, d);
      }
    }
  }

  // [feature][key], or [pair of features][key]
  template <int I>
  OUTLINE void stage_transposed(float* to) const {
    constexpr int step = P::PAIRED[I] ? 2 : 1, lines = F::width(I) / step;
    for (int k = hull.first / W * W; k < hull.stop; k += W) {
      // Each square is filled where it belongs, and then turned in place.
      ROLLED
      for (int i = 0; i < W; i++) {
        prefetch<I, F::width(I)>(places[k + i + AHEAD], 0);
        for (int d = 0; d < lines; d += W) {
          vf x = seen_key<I>(k + i, step * d);
          if constexpr (P::PAIRED[I]) x = pack_pairs(x, seen_key<I>(k + i, 2 * d + W));
          at(to + (d + i) * TILE + k) = x;
        }
      }
      for (int d = 0; d < lines; d += W) turn(to + d * TILE + k);
    }
  }
  OUTLINE static void turn(float* corner) {
    vf square[W];
    UNROLL
    for (int i = 0; i < W; i++) square[i] = at(corner + i * TILE);
    transpose(square);
    UNROLL
    for (int i = 0; i < W; i++) at(corner + i * TILE) = square[i];
  }

  // [key][feature], or [pair of keys][feature]
  template <int I, bool Paired>
  OUTLINE void stage_upright(Matrix to) const {
    constexpr int step = Paired ? 2 : 1;
    for (int k = hull.first / step * step; k < hull.stop; k += step) {
      float* line = to.row(k / step);
      for (int i = 0; i < step; i++) prefetch<I, F::width(I)>(places[k + i + AHEAD], 0);
      for (int d = 0; d < P::HEAD[I]; d += W) {
        vf x = seen_key<I>(k, d);
        at(line + d) = Paired ? zip_pairs(x, seen_key<I>(k + 1, d)) : x;
      }
    }
  }

  // dots[row of the chunk][key] from staged queries and transposed keys.
  template <int I>
  INLINE void multiply_keys(Matrix queries, float* transposed, Range chunk, float* dots) const {
    constexpr int depth = ceil_div(max(P::HEAD[I], 1), P::PAIRED[I] ? 2 : 1);
    queries.picked = picked + chunk.first;
    each_band(chunk, [&](Range band, Range columns) {
      multiply<P::PAIRED[I] ? PAIRED : PLAIN>(queries, {transposed, TILE}, {dots, TILE}, band,
                                              columns, {0, depth}, false);
    });
  }
};

// Rows to a block, such that the blocks are nearly equal and their bands full.
template <class P>
i64 even_block(i64 rows, i64 most = Features<P>::ROWS) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), BAND);
}

}  // namespace attnfuse
