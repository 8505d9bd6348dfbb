// Gradients, recomputing each tile's probabilities from the rows' stats.
//
// The values being one more product, their dots are dp, and the gradient of their "key" is that
// of the values. The cotangents are those of ir/transforms/derivative.py.
//
// Scores repeat forward's bit for bit: in the millions, one rounding is a large factor on a weight.
#pragma once

#include "direct.h"

namespace attnfuse {

template <class P>
struct Backward : Block<P> {
  using B = Block<P>;
  using F = Features<P>;
  using B::p, B::e, B::rows, B::count, B::picked, B::spans, B::active, B::start, B::keys;
  static constexpr int VALUE = F::VALUE, SIDES = VALUE + 1;
  static constexpr Nth<0> ORDINARY{};
  static constexpr Nth<1> CAREFUL{};

  struct Stats {
    float values[P::ROW_VALUES];  // the first is the largest score: see ir/reducer.py
    bool is_ordinary;
  } stats[F::ROWS];
  bool direct;
  alignas(64) float dots[SIDES][CHUNK * TILE];  // become their cotangents; the last, the weights
  alignas(64) float transposed[F::ALL * TILE];
  alignas(64) float upright[TILE * F::QUERIES];
  alignas(64) float d_keys[TILE * F::ALL];
  alignas(64) float queries[F::ROWS * F::ALL];
  alignas(64) float paired_queries[F::ROWS * F::ALL];
  alignas(64) float d_queries[F::ROWS * F::QUERIES];

  // Each product has a matrix of its own within these arrays.
  static Matrix part(float* data, int height, int i) {
    return {data + height * F::start(i), F::width(i)};
  }

  void run(const P& program, i64 entry, i64 first_row, i64 most_rows) {
    B::begin(program, entry, first_row, most_rows);
    direct = is_direct<P>(p.row_count(e));
    for (int i = 0; i < count; i++) begin_row(i);
    each<SIDES>([&](auto i) {
      constexpr int I = i.value;
      this->template stage_queries<I, false>(part(queries, F::ROWS, I));
      if constexpr (P::PAIRED[I])
        this->template stage_queries<I, true>(part(paired_queries, F::ROWS, I));
      if constexpr (P::WANTS_QUERY[I]) clear(part(d_queries, F::ROWS, I), B::count);
    });
    auto [first, stop] = B::tiles();
    for (i64 tile = first; tile < stop; tile++)
      if (B::enter(tile)) visit_tile();
    each<VALUE>([&](auto i) {
      constexpr int I = i.value;
      if constexpr (P::WANTS_QUERY[I])
        for (int row = 0; row < B::count; row++)
          each_vector<I>(part(d_queries, F::ROWS, I).row(row), [&](int d, int n, vf x) {
            B::p.add_to_query(Nth<I>{}, B::e, B::rows[row].at, d, n, x);
          });
    });
  }

  void begin_row(int i) {
    auto& row = rows[i];
    Stats& stat = stats[i];
    float seeds[P::SEEDS];
    p.read_seeds(e, row.at, seeds);
    vf values[P::ROW_VALUES];
    P::row_values(seeds, values);
    for (int n = 0; n < P::ROW_VALUES; n++) stat.values[n] = values[n][0];
    vi kinds[2];  // whether it is ordinary, and whether it adds nothing
    P::row_kinds(stat.values, kinds);
    stat.is_ordinary = kinds[0][0];
    if (kinds[1][0]) return B::hide_all(row);
    if (B::misses_keys(stat.values[0])) B::show_all(row);
    if constexpr (P::HAS_SINK) {  // one more key, with no value
      vf found[2];
      P::slopes(CAREFUL, stat.values, splat(p.sink(e, row.at)), vf{}, vf{}, found);
      p.add_to_sink(e, row.at, 0, 1, found[1]);
    }
  }

  static void clear(Matrix m, int height) {
    __builtin_memset(m.data, 0, sizeof(float) * height * m.stride);
  }

  template <int I, class Visit>
  INLINE static void each_vector(const float* line, Visit f) {
    for (int d = 0; d < P::HEAD[I]; d += W)
      f(d, P::HEAD[I] % W ? min(W, P::HEAD[I] - d) : W, at(line + d));
  }

  void visit_tile() {
    each<SIDES>([&](auto i) {
      constexpr int I = i.value;
      if (I == VALUE || !direct)
        this->template stage_transposed<I>(transposed + F::start(I) * TILE);
      if constexpr (P::WANTS_QUERY[I])
        this->template stage_upright<I, false>(part(upright, TILE, I));
      if constexpr (P::WANTS_KEY[I]) clear(part(d_keys, TILE, I), B::hull.stop);
    });
    for (int first = 0; first < active; first += CHUNK)
      visit_chunk({first, min(first + CHUNK, active)});
    each<SIDES>([&](auto i) {
      constexpr int I = i.value;
      if constexpr (P::WANTS_KEY[I])
        for (u64 left = B::seen; left; left &= left - 1) {
          int k = __builtin_ctzll(left);
          each_vector<I>(part(d_keys, TILE, I).row(k), [&](int d, int n, vf x) {
            B::p.add_to_key(Nth<I>{}, B::e, B::places[k], d, n, x);
          });
        }
    });
  }

  template <int I>
  INLINE void find_dots(Range chunk) {
    if constexpr (I < VALUE && !P::ALWAYS_STAGED)
      if (direct) {
        Matrix staged = part(F::in_pairs(I) ? paired_queries : queries, F::ROWS, I);
        Groups<P> groups;
        groups.count = active, groups.members = 1, groups.first_place = 0;
        for (int i = 0; i < active; i++)
          groups.each[i] = {this, dots[I] + i * TILE, {staged.row(picked[i])}};
        dot_directly<I, 1>(groups);
        return;
      }
    Matrix staged = part(P::PAIRED[I] ? paired_queries : queries, F::ROWS, I);
    this->template multiply_keys<I>(staged, transposed + F::start(I) * TILE, chunk, dots[I]);
  }

  void visit_chunk(Range chunk) {
    each<SIDES>([&](auto i) {
      constexpr int I = i.value;
      this->template find_dots<I>(chunk);
    });
    differentiate(chunk);
    each<SIDES>([&](auto i) {
      constexpr int I = i.value;
      Matrix d_dots{dots[I], TILE};
      Range features{0, P::HEAD[I]};
      if constexpr (P::WANTS_KEY[I]) {
        Matrix staged = part(queries, F::ROWS, I);
        staged.picked = B::picked + chunk.first;
        Range depth{0, chunk.stop - chunk.first}, needed = B::hull_of(chunk.first, chunk.stop);
        multiply<TRANSPOSED>(d_dots, staged, part(d_keys, TILE, I), needed, features, depth, true);
      }
      if constexpr (P::WANTS_QUERY[I]) {
        Matrix sums = part(d_queries, F::ROWS, I);
        sums.picked = B::picked + chunk.first;
        this->template each_band<I>(chunk, [&](Range band, Range depth, auto) {
          multiply<PLAIN>(d_dots, part(upright, TILE, I), sums, band, features, depth, true);
        });
      }
    });
  }

  OUTLINE void differentiate(Range chunk) {
    for (int i = chunk.first; i < chunk.stop; i++) {
      const auto& row = rows[picked[i]].at;
      auto span = spans[i];
      Stats stat = stats[picked[i]];
      int line = (i - chunk.first) * TILE;
      auto step = [&](int k, int n, bool full, auto care, auto keep) INLINED {
        i64 j = start + k;
        vf x[SIDES], d_dots[SIDES];
        UNROLL
        for (int side = 0; side < SIDES; side++) x[side] = at(dots[side] + line + k);
        vf score = full ? p.unmasked_score(e, row, j, n, x) : p.score(e, row, j, n, x);
        vf weight = P::WEIGHTED ? p.weight(e, row, j, n) : splat(1.0f), found[2];
        P::slopes(care, stat.values, score, B::indices_at(k), weight * x[VALUE], found);
        const vf probability = keep(found[0]), d_score = keep(found[1]);
        p.add_to_score(e, row, j, n, x, d_score, keep(probability * x[VALUE]));
        if (full) p.unmasked_d_dots(e, row, j, n, x, d_score, d_dots);
        else p.d_dots(e, row, j, n, x, d_score, d_dots);
        d_dots[VALUE] = probability * weight;
        UNROLL
        for (int side = 0; side < SIDES; side++) at(dots[side] + line + k) = keep(d_dots[side]);
      };
      if (span.full && span.stop - span.first == TILE && stat.is_ordinary) {
        UNROLL_BY(2)
        for (int k = 0; k < TILE; k += W)
          step(k, W, true, ORDINARY, [](vf x) INLINED { return x; });
        continue;
      }
      ROLLED
      for (int k = 0; k < TILE; k += W) {
        if (k < span.stop && k + W > span.first) {
          vi inside = B::within(span, k);
          step(k, lanes_left(start + k, keys), span.full, CAREFUL,
               [&](vf x) INLINED { return inside ? x : vf{}; });
        } else {
          UNROLL
          for (int side = 0; side < SIDES; side++) at(dots[side] + line + k) = vf{};
        }
      }
    }
  }
};

// The work is cut into parts that add to no common memory, each done in a fixed order by one
// thread. See partition.py.
template <class P>
i64 backward(Arguments arguments, Threads threads) {
  P p{arguments};
  i64 entries = p.entries(), rows = p.rows(), parts = p.parts();
  if (entries == 0 || rows == 0) return DONE;
  i64 wanted = p.splits_rows() ? rows / (2 * parts) : Features<P>::ROWS;
  i64 size = even_block<P>(rows, clamp(wanted, CHUNK, Features<P>::ROWS));
  Buffer<Backward<P>> scratch(threads.count);
  if (!scratch) return OUT_OF_MEMORY;
  threads.share(parts, [&](i64 part, i64 thread) {
    P own{{arguments.tensors + part * p.table_step(), arguments.numbers}};
    for (i64 entry = 0; entry < entries; entry++) {
      auto e = p.entry(entry);
      for (i64 block = 0; block * size < p.row_count(e); block++) {
        // Blocks are dealt back and forth, which evens out a causal mask.
        i64 turn = block / parts % 2 ? parts - 1 - block % parts : block % parts;
        if ((p.unit(e) + turn * p.splits_rows()) % parts == part)
          scratch[thread].run(own, entry, block * size, size);
      }
    }
  });
  return DONE;
}

}  // namespace attnfuse
