// Products for a few rows, as in decoding. Staging would cost more than it saves, so keys and
// values go from memory straight to registers, where a group of M rows shares them.
#pragma once

#include "block.h"

namespace attnfuse {

constexpr int DIRECT_ROWS = 12;  // a block of no more rows takes this path
constexpr int GROUP = 4;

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

// dots[m][key] for the active rows from `first` on. Lanes run along the features, PANEL keys at a
// time, and W keys' sums are folded into one vector.
template <int I, int M, class P>
OUTLINE void dot_directly(const Block<P>& block, Matrix queries, int first, float* dots) {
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
      for (int m = 0; m < M; m++) UNROLL
      for (int n = 0; n < PANEL; n++) sums[m][n] = vf{};
      ROLLED
      for (int d = 0; d < P::HEAD[I]; d += W) {
        UNROLL
        for (int n = 0; n < PANEL; n++) block.template prefetch<I, W>(places[n + AHEAD], d);
        UNROLL
        for (int n = 0; n < PANEL; n++) {
          vf key = block.template key<I>(places[n], d);
          UNROLL
          for (int m = 0; m < M; m++) sums[m][n] = fma(at(query[m] + d), key, sums[m][n]);
        }
      }
      UNROLL
      for (int m = 0; m < M; m++) parts[m][part] = fold<1, PANEL>(sums[m]);
    }
    UNROLL
    for (int m = 0; m < M; m++) at(dots + m * TILE + k) = fold<PANEL, W / PANEL>(parts[m]);
  }
}

// results[row] += sum over keys of weights[m][key] * value
template <int M, class P>
OUTLINE void weigh_directly(const Block<P>& block, const float* weights, int first,
                            Matrix results) {
  constexpr int VALUE = P::PRODUCTS, VECTORS = ceil_div(P::HEAD[VALUE], W);
  auto panel = [&](auto width, int d) INLINED {
    constexpr int N = width.value;
    vf sums[M][N];
    UNROLL
    for (int m = 0; m < M; m++) UNROLL
    for (int n = 0; n < N; n++) sums[m][n] = vf{};
    for (u64 left = block.seen; left; left &= left - 1) {
      int k = __builtin_ctzll(left);
      block.template prefetch<VALUE, N * W>(block.places[k + AHEAD], d);
      UNROLL
      for (int n = 0; n < N; n++) {
        vf value = block.template key<VALUE>(block.places[k], d + n * W);
        UNROLL
        for (int m = 0; m < M; m++)
          sums[m][n] = fma(splat(weights[m * TILE + k]), value, sums[m][n]);
      }
    }
    UNROLL
    for (int m = 0; m < M; m++) {
      float* result = results.row(block.picked[first + m]) + d;
      UNROLL
      for (int n = 0; n < N; n++) at(result + n * W) += sums[m][n];
    }
  };
  ROLLED
  for (int v = 0; v + PANEL <= VECTORS; v += PANEL) panel(Nth<PANEL>{}, v * W);
  if constexpr (VECTORS % PANEL != 0) panel(Nth<VECTORS % PANEL>{}, VECTORS / PANEL * PANEL * W);
}

}  // namespace attnfuse
