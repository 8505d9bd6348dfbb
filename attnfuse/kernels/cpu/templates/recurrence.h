// A state that is carried along the tokens: see ir/recurrence.py.
//
// A strip of the state fits the first-level cache, so a token costs three operations for each of
// its elements. On a CPU that is no more than products over chunks of tokens would take.
#pragma once

#include "launch.h"

namespace attnfuse {

constexpr int SNAPSHOT_EVERY = 64, STRIP = 4;  // tokens; vectors of the values' features
// One long sum would gather more rounding error than eager's. So in a long sequence, the state is
// moved to a second one every so many tokens, and starts again from zero.
constexpr int SETTLE_EVERY = 128, LONGEST_SUM = 1024;
constexpr float FADES = -0.25f;  // if the gates of so many tokens sum to less, no sum is long
enum Gating { NO_GATE, ON_KEYS, ON_VALUES };

struct Recurrence {
  const float *q, *k, *v, *gate, *initial;
  float *out, *final, *snapshots;
  i64 batch, tokens, keys, values, gates, snapshot_count;
  bool reverse, strict, solves, gates_values;

  explicit Recurrence(Arguments a)
      : q(a.tensor<float>(0)),
        k(a.tensor<float>(1)),
        v(a.tensor<float>(2)),
        gate(a.tensor<float>(3)),
        initial(a.tensor<float>(4)),
        out(a.tensor<float>(5)),
        final(a.tensor<float>(6)),
        snapshots(a.tensor<float>(7)),
        batch(a.numbers[0]),
        tokens(a.numbers[1]),
        keys(a.numbers[2]),
        values(a.numbers[3]),
        gates(a.numbers[4]),
        snapshot_count(a.numbers[5]),
        reverse(a.numbers[6]),
        strict(a.numbers[7]),
        solves(a.numbers[8]),
        gates_values(a.numbers[9]) {}
};

INLINE vf floats_at(const float* line, i64 first, i64 length) {
  return first < length
             ? widen(read(reinterpret_cast<const f32*>(line + first), lanes_left(first, length)))
             : vf{};
}
INLINE void put_floats(float* line, i64 first, i64 length, vf x) {
  if (first < length)
    write(reinterpret_cast<f32*>(line + first), narrow<f32>(x), lanes_left(first, length));
}

// exp(gate). Near 1, thousands of such factors would add up their rounding errors, so each passes
// its error on to the next in `lost`.
INLINE vf decay(vf gate, vf& lost) {
  const vf x = gate + lost;
  vf series = splat(1.0f);
  UNROLL
  for (int n = 6; n > 1; n--) series = fma(series * (1.0f / n), x, splat(1.0f));
  const vf step = x * series, near = step + 1.0f;
  const vi is_near = abs(x) < 0.125f;
  lost = is_near ? step - (near - 1.0f) : vf{};
  return is_near ? near : exp(x);
}

// N vectors of the values' features, from `first` on, of one batch entry.
template <int N, Gating G>
class Strip {
  const Recurrence r;
  const i64 entry, first;
  float *state, *settled;
  bool has_settled = false;
  // For each feature. `faded` is the factor on `settled`, and `level` its logarithm.
  float *decays, *faded, *lost, *level, *zeros;

  i64 place(i64 token) const { return entry * r.tokens + token; }

  INLINE vf whole(i64 d, int n) const {
    const i64 cell = (d * N + n) * W;
    if (!has_settled) return at(state + cell);
    return fma(at(settled + cell), G == ON_KEYS ? splat(faded[d]) : at(faded + n * W),
               at(state + cell));
  }
  void settle() {
    bool lasts = false;
    for (i64 d = 0; d < (r.gates <= 1   ? 1
                         : G == ON_KEYS ? r.keys
                                        : min(r.values - first, i64(N * W)));
         d++)
      lasts |= level[d] > FADES;
    for (i64 d = 0; d < r.keys; d++)
      for (int n = 0; n < N; n++) {
        const vf sum = whole(d, n);
        at(settled + (d * N + n) * W) = sum, at(state + (d * N + n) * W) = lasts ? vf{} : sum;
      }
    for (i64 d = 0; d < features(r); d += W) {
      vf rest{};
      if (has_settled) decay(at(level + d), rest);
      at(level + d) = rest, at(faded + d) = splat(1.0f);
    }
    has_settled = lasts;
  }
  INLINE void read_settled(const float* query, vf (&seen)[N]) const {
    vf sums[N] = {};
    UNROLL_BY(2)
    for (i64 d = 0; d < r.keys; d++) {
      const vf q = splat(G == ON_KEYS ? query[d] * faded[d] : query[d]);
      UNROLL
      for (int n = 0; n < N; n++) sums[n] = fma(q, at(settled + (d * N + n) * W), sums[n]);
    }
    UNROLL
    for (int n = 0; n < N; n++) seen[n] += G == ON_VALUES ? sums[n] * at(faded + n * W) : sums[n];
  }

  // With the term of a token that has not been added yet.
  void copy_to(float* to, const float* key, const vf (&value)[N]) const {
    for (i64 d = 0; d < r.keys; d++)
      for (int n = 0; n < N; n++)
        put_floats(to + d * r.values, first + n * W, r.values,
                   fma(splat(key[d]), value[n], whole(d, n)));
  }
  void snapshot(i64 token, const float* key, const vf (&value)[N]) const {
    if (r.snapshot_count == 0 || token % SNAPSHOT_EVERY) return;
    i64 number = entry * r.snapshot_count + token / SNAPSHOT_EVERY;
    copy_to(r.snapshots + number * r.keys * r.values, key, value);
  }

  // Of gate[token]. Outside the tokens there is none.
  INLINE void find_decays(i64 token) const {
    const i64 count = G == ON_KEYS ? r.keys : N * W;
    const float* gate = r.gate + place(token) * r.gates;
    for (i64 d = 0; d < count; d += W) {
      if (d && r.gates == 1) {
        at(decays + d) = at(decays), at(faded + d) = at(faded);
        continue;
      }
      vf own{};
      if (token < r.tokens)
        own = r.gates == 1 ? splat(*gate) : floats_at(gate, G == ON_KEYS ? d : first + d, r.gates);
      at(decays + d) = decay(own, at(lost + d));
      // A running product of factors near 1 would round the same way each time.
      vf unused{};
      at(level + d) += own;
      if (has_settled) at(faded + d) = decay(at(level + d), unused);
    }
  }

  // One pass adds the token before, applies the gate, and reads the state for this token.
  INLINE void advance(const float* key, const vf (&value)[N], const float* query,
                      vf (&seen)[N]) const {
    vf by_value[N];
    UNROLL
    for (int n = 0; n < N; n++)
      seen[n] = vf{}, by_value[n] = G == ON_VALUES ? at(decays + n * W) : vf{};
    float* __restrict line = state;
    const float* __restrict by_key = decays;
    UNROLL_BY(2)
    for (i64 d = 0, count = r.keys; d < count; d++, line += N * W) {
      const vf k = splat(key[d]), q = splat(query[d]),
               factor = splat(G == ON_KEYS ? by_key[d] : 0.0f);
      UNROLL
      for (int n = 0; n < N; n++) {
        vf x = fma(k, value[n], at(line + n * W));
        if constexpr (G != NO_GATE) x *= G == ON_KEYS ? factor : by_value[n];
        at(line + n * W) = x;
        seen[n] = fma(q, x, seen[n]);
      }
    }
    if (has_settled) read_settled(query, seen);
  }

  INLINE vf own_score(const float* query, const float* key) const {
    vf sums{};
    for (i64 d = 0; d < r.keys; d += W)
      sums = fma(floats_at(query, d, r.keys), floats_at(key, d, r.keys), sums);
    return splat(sum_of_lanes(sums));
  }

  INLINE void send_for_token(i64 token) const {
    for (i64 d = 0; d < r.keys; d += 16)
      prefetch_line(r.q + place(token) * r.keys + d, true),
          prefetch_line(r.k + place(token) * r.keys + d, true);
    for (int e = 0; e < N * W; e += 16)
      prefetch_line(r.v + place(token) * r.values + first + e, true);
  }

 public:
  static i64 features(const Recurrence& r) { return round_up(max(r.keys, i64(STRIP * W)), W); }
  static i64 scratch(const Recurrence& r) { return 2 * r.keys * STRIP * W + 5 * features(r); }

  Strip(const Recurrence& r, i64 entry, i64 first, float* scratch)
      : r(r),
        entry(entry),
        first(first),
        state(scratch),
        settled(state + r.keys * STRIP * W),
        decays(settled + r.keys * STRIP * W),
        faded(decays + features(r)),
        lost(faded + features(r)),
        level(lost + features(r)),
        zeros(level + features(r)) {}

  OUTLINE void run() {
    const i64 state_size = r.keys * r.values, ahead = r.reverse ? -4 : 4;
    for (i64 d = 0; d < 3 * features(r); d++) lost[d] = 0;
    for (i64 d = 0; d < features(r); d++) faded[d] = 1;
    for (i64 d = 0; d < r.keys; d++)
      for (int n = 0; n < N; n++)
        at(state + (d * N + n) * W) =
            r.initial
                ? floats_at(r.initial + entry * state_size + d * r.values, first + n * W, r.values)
                : vf{};
    const float* key = zeros;
    vf value[N] = {}, seen[N];
    for (i64 step = 0; step < r.tokens; step++) {
      const i64 token = r.reverse ? r.tokens - 1 - step : step;
      const float* query = r.q + place(token) * r.keys;
      send_for_token(token + ahead);
      if (r.tokens > LONGEST_SUM && step && step % SETTLE_EVERY == 0) settle();
      if constexpr (G != NO_GATE) find_decays(token + r.reverse);
      advance(key, value, query, seen);
      if (!r.reverse) snapshot(token, zeros, {});
      key = r.k + place(token) * r.keys;
      const vf own = r.strict ? vf{} : own_score(query, key);
      UNROLL
      for (int n = 0; n < N; n++) {
        value[n] = floats_at(r.v + place(token) * r.values, first + n * W, r.values);
        if (r.solves) value[n] -= seen[n];
        vf result = r.solves ? value[n] : r.strict ? seen[n] : fma(own, value[n], seen[n]);
        put_floats(r.out + place(token) * r.values, first + n * W, r.values, result);
      }
      if (r.reverse) snapshot(token, key, value);
    }
    if constexpr (G != NO_GATE) find_decays(r.reverse ? 0 : r.tokens);
    advance(key, value, zeros, seen);
    copy_to(r.final + entry * state_size, zeros, {});
  }
};

template <Gating G>
i64 in_strips(const Recurrence& r, Threads threads) {
  const i64 strips = ceil_div(r.values, STRIP * W), size = Strip<1, G>::scratch(r);
  Buffer<float> scratch(size * threads.count);
  if (!scratch) return OUT_OF_MEMORY;
  threads.worth(3.0 * r.batch * r.tokens * r.keys * r.values)
      .share(r.batch * strips, [&](i64 item, i64 thread) {
        const i64 entry = item / strips, first = item % strips * STRIP * W, left = r.values - first;
        float* own = &scratch[thread * size];
        if (left <= 2 * W) Strip<2, G>(r, entry, first, own).run();
        else Strip<STRIP, G>(r, entry, first, own).run();
      });
  return DONE;
}

template <class = void>
i64 recurrence(Arguments arguments, Threads threads) {
  const Recurrence r(arguments);
  if (r.gates == 0) return in_strips<NO_GATE>(r, threads);
  return r.gates_values || r.gates == 1 ? in_strips<ON_VALUES>(r, threads)
                                        : in_strips<ON_KEYS>(r, threads);
}

}  // namespace attnfuse
