// A block of one batch entry's rows, walking over the tiles of keys that it can see.
//
// P is the generated struct. Its products are numbered, and the values count as one more: their
// "key" is the value and their "query" the result's gradient.
#pragma once

#include "gemm.h"
#include "streams.h"

namespace attnfuse {

constexpr int CHUNK = 48;                // rows whose scores are held at once
constexpr int DEPTH = 128;               // terms of a dot product that are summed in turn
constexpr int SEGMENT = TILE / STREAMS;  // keys that a tile takes from each stream
constexpr int STRETCH = 8;               // such tiles whose keys are all read before their values
constexpr float MARGIN = 104;            // as in ir/transforms/visibility.py

// Where each product's features lie in a row of scratch memory.
template <class P>
struct Features {
  static constexpr int VALUE = P::PRODUCTS;
  static constexpr int width(int i) {
    return round_up(max(P::HEAD[i], 1), P::PAIRED[i] ? 2 * W : W);
  }
  static constexpr int start(int i) { return i == 0 ? 0 : start(i - 1) + width(i - 1); }
  static constexpr int QUERIES = start(VALUE), VALUES = width(VALUE), ALL = QUERIES + VALUES;
  // For features that lie side by side, with nothing to apply to them: whether they are read as
  // bf16, or else from fp8 to floats.
  static constexpr bool in_pairs(int i) { return P::PAIRED[i] && P::STORED_BYTES[i] > 0; }
  static constexpr bool in_bytes(int i) { return !P::PAIRED[i] && P::STORED_BYTES[i] == 1; }
  static constexpr bool has_keys_innermost() {
    for (int run : P::FEATURE_RUN)
      if (run) return true;
    return false;
  }
  // Enough rows to pay for staging a tile, and few enough to stay in the second-level cache.
  static constexpr int ROWS = clamp(150000 / ALL / CHUNK, 1, 12) * CHUNK;
};

// A vector of features from read(n), with zeros past the head size.
template <int Head, class Read>
INLINE vf padded(i64 d, Read read) {
  if (Head % (2 * W) != 0 || Head == 0)
    if (d >= Head) return vf{};
  if constexpr (Head % W == 0) return read(W);
  int n = lanes_left(d, Head);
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
    bool full;          // whether the unmasked score holds, where there is no summary
  };
  // One row's part in the current tile.
  struct Span : Range {
    bool full;
  };

  P p;
  typename P::Entry e;
  i64 keys;
  int count;
  Row rows[F::ROWS];

  i64 start;   // the tile's first key
  i64 gap;     // from the first key of one of its segments to that of the next
  u64 seen;    // its keys that are in some row's range
  Range hull;  // the least range that holds those
  bool whole;  // whether every active row's range holds all its keys
  int active;
  struct {
    i64 first, stop;
  } steady;  // keys that every row sees whole, so that their tiles need no new list
  int picked[F::ROWS];
  Span spans[F::ROWS];
  Key places[(STRETCH + 1) * TILE];  // of its keys, then of the next tiles'
  i64 located;                       // the number of that next tile

  void begin(const P& program, i64 entry, i64 first_row, i64 most_rows) {
    p = program;
    e = p.entry(entry);
    keys = p.key_count(e);
    count = clamp(p.row_count(e) - first_row, 0, most_rows);
    located = -1, steady = {};
    Row shared{};  // what a line of the summary leaves, for all the rows that have it
    for (int i = 0; i < count; i++) {
      Row& row = rows[i];
      row.at = p.row(e, first_row + i);
      row.first = clamp(p.first(e, row.at), 0, keys);
      row.stop = clamp(p.stop(e, row.at), 0, keys);
      row.summary = nullptr;
      row.full = !P::SUMMARIZED;
      if constexpr (P::SUMMARIZED)
        if (p.summary()) {
          const u8* line = p.summary() + p.summary_line(e, row.at) * ceil_div(keys, TILE);
          if (line != shared.summary && count > CHUNK)
            shared.first = 0, shared.stop = keys, trim(shared, line);
          if (line == shared.summary)
            row.first = max(row.first, shared.first), row.stop = min(row.stop, shared.stop);
          trim(row, line);
        }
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
    for (u64 eight; stop - first >= 8; first += 8) {
      __builtin_memcpy(&eight, summary + first, 8);
      if (eight & 0x0101010101010101 * SOME_VISIBLE) break;
    }
    while (first < stop && !(summary[stop - 1] & SOME_VISIBLE)) stop--;
    while (first < stop && !(summary[first] & SOME_VISIBLE)) first++;
    row.first = max(row.first, first * TILE);
    row.stop = min(row.stop, stop * TILE);
  }

  // Whether keys that were left out could matter to a row with this maximum.
  bool misses_keys(float top) const { return p.ceiling() > -INF && top <= p.ceiling() + MARGIN; }
  void show_all(Row& row) { row = {row.at, 0, keys, nullptr, false}, steady = {}; }
  void start_at(i64 key) {
    for (int i = 0; i < count; i++) rows[i].first = max(rows[i].first, key);
  }
  void hide_all(Row& row) { row.stop = 0, steady = {}; }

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
  // `before` is null, or the previous head's block, which has entered the same tile.
  OUTLINE bool enter(i64 tile, const Block* before = nullptr) {
    if (!list_rows(tile)) return false;
    if constexpr (P::STEPS_BY_HEAD)
      if (before) return follow(*before, 2), true;
    if (located == tile) __builtin_memcpy(places, places + TILE, TILE * sizeof(Key));
    else locate<TILE, 1>(start, places);
    located = tile + 1;
    locate<TILE, 1>(start + TILE, places + TILE);
    return true;
  }

  // How many tiles from `tile` on every row sees whole, and just as it sees the first.
  i64 whole_tiles(i64 tile, i64 stop) const {
    for (int i = 0; i < count && stop > tile; i++) {
      const Row& row = rows[i];
      stop = row.first > tile * TILE ? tile : min(stop, row.stop / TILE);
      if (P::SUMMARIZED && row.summary && stop > tile) {
        i64 alike = tile;
        while (alike < stop && row.summary[alike] == (row.summary[tile] | SOME_VISIBLE)) alike++;
        stop = alike;
      }
    }
    return max(stop - tile, i64(0));
  }
  // Locates tiles that take a segment from each of the streams, which begin at `first` and lie
  // `gap` apart. In `places` the streams take turns key by key, which is the order of reading.
  OUTLINE void locate_in_streams(i64 first, int tiles, const Block* before) {
    if constexpr (P::STEPS_BY_HEAD)
      if (before) return follow(*before, tiles);
    for (int tile = 0; tile < tiles; tile++)
      for (int stream = 0; stream < STREAMS; stream++)
        locate<SEGMENT, STREAMS>(first + stream * gap + tile * SEGMENT,
                                 places + tile * TILE + stream);
    located = -1;
  }
  INLINE vf indices_at(int k) const { return to_float(lane_numbers() + i32(key_at(k))); }
  INLINE i64 key_at(int k) const { return start + k / SEGMENT * gap + k % SEGMENT; }

  INLINE bool list_rows(i64 tile) {
    start = tile * TILE, gap = SEGMENT;
    return (start >= steady.first && start + TILE <= steady.stop) || pick(tile);
  }
  INLINE bool pick(i64 tile) {
    const i64 base = tile * TILE;
    i64 until = INT64_MAX;
    u64 mask = 0;
    int found = 0, cut = 0;
    for (int i = 0, end = count; i < end; i++) {
      const Row& row = rows[i];
      Span span{{0, TILE}, row.full};
      if (P::SUMMARIZED && row.summary && row.stop > base) {
        if (!(row.summary[tile] & SOME_VISIBLE)) continue;
        span.full = !(row.summary[tile] & SOME_MASKED);
      }
      if (__builtin_expect(row.first > base || row.stop < base + TILE, 0)) {
        i64 first = max(row.first - base, i64(0)), stop = min(row.stop - base, i64(TILE));
        if (first >= stop) continue;
        mask |= ~u64(0) >> (TILE - (stop - first)) << first;
        span.first = first, span.stop = stop, cut++;
      }
      until = min(until, row.stop);
      picked[found] = i;
      spans[found++] = span;
    }
    steady = {base, !P::SUMMARIZED && found == count && !cut ? until : 0};
    if (!found) return false;
    active = found, whole = !cut, seen = cut < found ? ~u64(0) : mask;
    hull = {__builtin_ctzll(seen), TILE - __builtin_clzll(seen)};
    return true;
  }
  INLINE void follow(const Block& before, int tiles) {
    const Key step = p.head_step(e);
    UNROLL_BY(4)
    for (int k = 0; k < tiles * TILE; k++) places[k] = p.moved(before.places[k], step);
    located = before.located;
  }
  // Past the last key, a place repeats it, so that any of them can be read.
  template <int Count, int Stride>
  OUTLINE void locate(i64 first, Key* __restrict to) const {
    const P p = this->p;
    const auto e = this->e;
    int length = clamp(keys - first, 1, Count), k = 0;
    if constexpr (P::RUN > 2)
      for (; k + P::RUN <= length; k += P::RUN) {
        Key one = p.place(e, first + k), next = p.place(e, first + k + 1);
        UNROLL
        for (int i = 0; i < P::RUN; i++) to[(k + i) * Stride] = p.along(one, next, i);
      }
    for (; k < length; k++) to[k * Stride] = p.place(e, min(first + k, keys - 1));
    for (Key last = to[(length - 1) * Stride]; k < Count; k++) to[k * Stride] = last;
  }

  Range hull_of(int first, int stop) const {
    if (whole) return {0, TILE};
    Range range = spans[first];
    for (int i = first + 1; i < stop; i++)
      range = {min(range.first, spans[i].first), max(range.stop, spans[i].stop)};
    return range;
  }
  // Calls f(rows, keys, meanwhile) for each band of a chunk's rows, with the keys that the band
  // needs. The next tile's keys of product I are sent for, so that staging finds them cached.
  // Scattered pages come slowly, and would stall the arithmetic if they were sent for all at once.
  template <int I, class Visit>
  INLINE void each_band(Range chunk, Visit f) const {
    const int bands = ceil_div(active, BAND), share = ceil_div(TILE, bands + !P::SHARES_PAGES);
    for (int i = chunk.first; i < chunk.stop; i += BAND) {
      const int end = TILE - (bands - 1 - i / BAND) * share, stop = min(i + BAND, chunk.stop);
      const Range band{i - chunk.first, stop - chunk.first};
      int next = max(end - share, 0);
      auto send_one = [&]() INLINED {
        if (next < end) prefetch<I>(TILE + next++);
        return next < end;
      };
      if constexpr (P::SHARES_PAGES) f(band, hull_of(i, stop), send_one);
      while (next < end) send_one();
      if constexpr (!P::SHARES_PAGES) f(band, hull_of(i, stop), nullptr);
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
  INLINE vf key(const Key& place, i64 d) const {
    if constexpr (P::STORED_BYTES[I] > 0) return widen_at(p.stored(Nth<I>{}, e, place) + d);
    else
      return padded<P::HEAD[I]>(d, [&](int n) INLINED { return p.key(Nth<I>{}, e, place, d, n); });
  }
  // 2 W features as W pairs.
  template <int I>
  INLINE vf pairs(const Key& place, i64 d) const {
    if constexpr (F::in_pairs(I)) return read_pairs(p.stored(Nth<I>{}, e, place) + d);
    else return pack_pairs(key<I>(place, d), key<I>(place, d + W));
  }
  // Zero where no row looks, whatever stale contents lie there.
  template <int I, bool Paired>
  INLINE vf seen_key(int k, int d) const {
    if (__builtin_expect(!(seen >> k & 1), 0)) return vf{};
    if constexpr (Paired) return pairs<I>(places[k], d);
    else return key<I>(places[k], d);
  }
  template <int I>
  INLINE uintptr_t address(size_t k) const {
    return uintptr_t(p.address(Nth<I>{}, e, places[k]));
  }
  template <int I>
  INLINE void prefetch(int k) const {
    UNROLL
    for (int i = 0; i < P::BYTES[I]; i += LINE) prefetch_at(address<I>(k) + i, false);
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
      if constexpr (P::STORED_BYTES[I] > 0)
        if (seen == ~u64(0)) {
          ROLLED
          for (int d = 0; d < lines; d += W)
            put_turned(to + d * TILE + k, [&](int i) INLINED {
              if constexpr (P::PAIRED[I]) return pairs<I>(places[k + i], 2 * d);
              else return key<I>(places[k + i], d);
            });
          continue;
        }
      // To unroll any other key would take long to compile, so its squares are turned in place.
      ROLLED
      for (int i = 0; i < W; i++)
        for (int d = 0; d < lines; d += W)
          at(to + (d + i) * TILE + k) = seen_key<I, P::PAIRED[I]>(k + i, step * d);
      for (int d = 0; d < lines; d += W) turn(to + d * TILE + k);
    }
  }
  template <class Read>
  INLINE static void put_turned(float* corner, Read line) {
    vf square[W];
    UNROLL
    for (int i = 0; i < W; i++) square[i] = line(i);
    transpose(square);
    UNROLL
    for (int i = 0; i < W; i++) at(corner + i * TILE) = square[i];
  }
  OUTLINE static void turn(float* corner) {
    put_turned(corner, [&](int i) INLINED { return at(corner + i * TILE); });
  }

  // [key][feature], or [pair of keys][feature]
  template <int I, bool Paired>
  OUTLINE void stage_upright(Matrix to) const {
    constexpr int step = Paired ? 2 : 1;
    for (int k = hull.first / step * step; k < hull.stop; k += step) {
      float* line = to.row(k / step);
      for (int d = 0; d < P::HEAD[I]; d += step * W) {
        vf x = seen_key<I, Paired>(k, d);
        if constexpr (Paired) {
          Two zipped = zip(x, seen_key<I, true>(k + 1, d));
          at(line + d) = zipped.first, at(line + d + W) = zipped.second;
        } else {
          at(line + d) = x;
        }
      }
    }
  }

  // dots[row of the chunk][key] from staged queries and transposed keys.
  template <int I>
  INLINE void multiply_keys(Matrix queries, float* transposed, Range chunk, float* dots) const {
    constexpr int depth = ceil_div(max(P::HEAD[I], 1), P::PAIRED[I] ? 2 : 1);
    queries.picked = picked + chunk.first;
    each_band<I>(chunk, [&](Range band, Range columns, auto meanwhile) INLINED {
      // In stretches, because one long sum would gather more rounding error than eager's.
      ROLLED
      for (int d = 0; d < depth; d += DEPTH)
        multiply_band<P::PAIRED[I] ? PAIRED : PLAIN>(queries, {transposed, TILE}, {dots, TILE},
                                                     band, columns, {d, min(d + DEPTH, depth)},
                                                     d > 0, meanwhile);
    });
  }
};

// Rows to a block, such that the blocks are nearly equal and their bands full.
template <class P>
i64 even_block(i64 rows, i64 most = Features<P>::ROWS) {
  return round_up(ceil_div(rows, ceil_div(rows, most)), BAND);
}

}  // namespace attnfuse
