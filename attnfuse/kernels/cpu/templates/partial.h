// What one row has gathered from one split of its keys. The formulas are generated from
// ir/reductions.py.
#pragma once

#include "block.h"

namespace attnfuse {

template <class P>
struct Partial {
  vf top, totals[P::TOTALS];  // lane by lane
  // What the totals are measured from. It moves only when a score passes it by P::SLACK, so most
  // tiles need no reduction across lanes.
  float base;
  alignas(64) float result[Features<P>::VALUES];

  void clear() {
    top = splat(-INF), base = -INF;
    for (int t = 0; t < P::TOTALS; t++) totals[t] = splat(P::START[t]);
    for (int d = 0; d < Features<P>::VALUES; d += W) at(result + d) = vf{};
  }
  // Measures the totals from `higher`, and returns the factor that the result still needs.
  INLINE static vf move(vf (&totals)[P::TOTALS], float base, float higher) {
    vf moved[P::TOTALS + 1];
    P::move(totals, splat(base), splat(higher), moved);
    for (int t = 0; t < P::TOTALS; t++) totals[t] = moved[t];
    return moved[P::TOTALS];
  }
  INLINE void rebase(float higher) {
    if (base > -INF) {
      vf factor = move(totals, base, higher);
      for (int d = 0; d < Features<P>::VALUES; d += W) at(result + d) *= factor;
    }
    base = higher;
  }
  void absorb(const Partial& other) {
    if (other.base > base) rebase(other.base);
    vf theirs[P::TOTALS];
    __builtin_memcpy(theirs, other.totals, sizeof theirs);
    vf factor = other.base > -INF ? move(theirs, other.base, base) : splat(1.0f);
    top = greater(top, other.top);
    each<P::TOTALS>(
        [&](auto t) { totals[t.value] = P::merged(t, totals[t.value], theirs[t.value]); });
    for (int d = 0; d < Features<P>::VALUES; d += W)
      at(result + d) = fma(at(other.result + d), factor, at(result + d));
  }

  template <int T, int S = W / 2>
  INLINE static vf across_lanes(vf x) {
    if constexpr (S == 0) return splat(x[0]);
    else return across_lanes<T, S / 2>(P::merged(Nth<T>{}, x, shuffle<Odd<S>>(x, x)));
  }
  // Gives the stats and then the divisor. Returns the factor that the result still needs.
  INLINE float finish(float largest, float sink, vf (&finished)[P::STATS + 1]) const {
    vf whole[P::TOTALS];
    each<P::TOTALS>([&](auto t) { whole[t.value] = across_lanes<t.value>(totals[t.value]); });
    float factor = 1;
    if constexpr (P::HAS_TOP && (P::HAS_STATS || P::HAS_SINK)) {
      const float level = largest == -INF ? 0 : largest;
      factor = move(whole, base, level)[0];
      if constexpr (P::HAS_SINK) {  // one more key, with no value
        vf scores[4] = {splat(sink)}, terms[P::TOTALS][4];
        P::terms(scores, scores, vf{}, splat(level), terms);
        each<P::TOTALS>(
            [&](auto t) { whole[t.value] = P::merged(t, whole[t.value], terms[t.value][0]); });
      }
    }
    P::finish(whole, splat(largest), finished);
    return factor;
  }
};

}  // namespace attnfuse
