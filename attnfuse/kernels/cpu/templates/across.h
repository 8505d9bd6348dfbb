// Decoding from a cache in which keys lie side by side, and features do not: [.., features, keys].
// A vector then holds one feature of W keys.
#pragma once

#include "block.h"

namespace attnfuse {

// One tile of product I, whose features are adjacent in runs of P::FEATURE_RUN[I].
template <int I, class P>
class Across {
  static constexpr int PARTS = TILE / W, RUN = P::FEATURE_RUN[I];
  const Block<P>& block;

  INLINE auto element(int k, i64 d) const {
    return block.p.element_at(Nth<I>{}, block.e, block.places[k], d, 1);
  }
  INLINE int length(int part) const { return lanes_left(block.start + part * W, block.keys); }

  template <bool Whole>
  INLINE vf load(int part, i64 d) const {
    prefetch(d * PARTS + part);
    if constexpr (Whole) return widen(read(element(part * W, d), W));
    if (length(part) <= 0) return vf{};
    // What no row looks at may be stale, and must not be multiplied even by zero.
    vi seen = ((vi{} + i32(block.seen >> part * W)) >> lane_numbers() & 1) != 0;
    return seen ? widen(read(element(part * W, d), length(part))) : vf{};
  }

  template <int M, bool Whole>
  INLINE void dot(float* const* queries, float* dots) const {
    constexpr int N = min(PANEL, PARTS);
    ROLLED
    for (int first = 0; first < PARTS; first += N) {
      ROLLED
      for (int start = 0; start < P::HEAD[I]; start += DEPTH) {
        vf sums[M][N] = {};
        ROLLED
        for (int d = start; d < min(start + DEPTH, P::HEAD[I]); d++) {
          UNROLL
          for (int n = 0; n < N; n++) {
            vf key = load<Whole>(first + n, d);
            UNROLL
            for (int m = 0; m < M; m++) sums[m][n] = fma(splat(queries[m][d]), key, sums[m][n]);
          }
        }
        UNROLL
        for (int i = 0; i < M * N; i++) {
          vf& total = at(dots + i / N * TILE + (first + i % N) * W);
          total = start ? total + sums[i / N][i % N] : sums[i / N][i % N];
        }
      }
    }
  }

  template <int M, bool Whole>
  INLINE void weigh(const float* weights, float* const* results) const {
    ROLLED
    for (int first = 0; first < P::HEAD[I]; first += W) {
      vf sums[M][W];
      ROLLED
      for (int d = 0; d < W; d++) {
        vf sum[M] = {};
        UNROLL_BY(4)
        for (int part = 0; part < PARTS; part++) {
          vf value = load<Whole>(part, min(first + d, P::HEAD[I] - 1));
          UNROLL
          for (int m = 0; m < M; m++)
            sum[m] = fma(at(weights + m * TILE + part * W), value, sum[m]);
        }
        UNROLL
        for (int m = 0; m < M; m++) sums[m][d] = sum[m];
      }
      ROLLED
      for (int m = 0; m < M; m++) at(results[m] + first) += fold<1, W>(sums[m]);
    }
  }

 public:
  INLINE explicit Across(const Block<P>& block) : block(block) {}

  // Sends for the next tile's vector of this number, going round its parts.
  INLINE void prefetch(size_t number) const {
    size_t part = number % PARTS, vector = number / PARTS;
    auto* run = element(TILE + part * W, vector / RUN * RUN);
    prefetch_at(uintptr_t(run) + vector % RUN * W * sizeof(*run), false);
  }

  OUTLINE bool has_adjacent_keys() const {
    bool adjacent = true;
    for (int part = 0; part < PARTS; part++)
      for (int i = 1, n = length(part); i < n; i++)
        adjacent &= element(part * W + i, 0) == element(part * W, 0) + i;
    return adjacent;
  }
  template <int M>
  OUTLINE void dot(float* const* queries, float* dots) const {
    if (block.seen == ~u64(0)) dot<M, true>(queries, dots);
    else dot<M, false>(queries, dots);
  }
  template <int M>
  OUTLINE void weigh(const float* weights, float* const* results) const {
    if (block.seen == ~u64(0)) weigh<M, true>(weights, results);
    else weigh<M, false>(weights, results);
  }
};

}  // namespace attnfuse
