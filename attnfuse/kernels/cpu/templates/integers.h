// The integer primitives, on one int64 and on a vector of them. Arithmetic wraps round.
#pragma once

#include "vector.h"

namespace attnfuse {

// Two registers. Compilers take a vector wider than the machine's apart lane by lane.
using Half = Vector<i64, W / 2>;
struct vl {
  Half low, high;
  INLINE i64 operator[](int lane) const { return lane < W / 2 ? low[lane] : high[lane - W / 2]; }
};

template <int Word>
struct Words {
  static constexpr int from(int i) { return 2 * i + Word; }
};
template <int Start>
struct Interleaved {
  static constexpr int from(int i) { return Start + i / 2 + i % 2 * W; }
};
INLINE vu low_word(vl x) { return shuffle<Words<0>>(vu(x.low), vu(x.high)); }
INLINE vu high_word(vl x) { return shuffle<Words<1>>(vu(x.low), vu(x.high)); }
INLINE u32 low_word(i64 x) { return u32(x); }
INLINE u32 high_word(i64 x) { return u32(x >> 32); }
INLINE vl to_long(vi x) {
  return {Half(shuffle<Interleaved<0>>(x, x >> 31)), Half(shuffle<Interleaved<W / 2>>(x, x >> 31))};
}

INLINE vl splat(i64 x) { return {Half{} + x, Half{} + x}; }
INLINE vl ramp(i64 first, i64 slope) {
  Half steps = tabulate<Half>([](int lane) INLINED { return i64(lane); }, Indices<W / 2>{}) * slope;
  return {steps + first, steps + (first + W / 2 * slope)};
}

INLINE vl operator+(vl a, vl b) { return {a.low + b.low, a.high + b.high}; }
INLINE vl operator-(vl a, vl b) { return {a.low - b.low, a.high - b.high}; }
INLINE vl operator*(vl a, vl b) { return {a.low * b.low, a.high * b.high}; }
INLINE vl operator-(vl a) { return {-a.low, -a.high}; }
INLINE vi operator<(vl a, vl b) {
  return vi(low_word({Half(a.low < b.low), Half(a.high < b.high)}));
}
INLINE vi operator<=(vl a, vl b) { return ~(b < a); }
INLINE vi operator==(vl a, vl b) {
  return vi(low_word({Half(a.low == b.low), Half(a.high == b.high)}));
}

INLINE bool all_equal(vl x) {
  Half first = Half{} + x.low[0];
  return !any(vi((x.low ^ first) | (x.high ^ first)) != 0);
}

INLINE bool negate(bool x) { return !x; }
INLINE vi negate(vi x) { return ~x; }

template <class T>
INLINE T where(bool condition, T a, T b) {
  return condition ? a : b;
}
template <class V>
INLINE V where(vi condition, V a, V b) {
  return condition ? a : b;
}
INLINE vl where(vi condition, vl a, vl b) {
  vl mask = to_long(condition);
  return {mask.low ? a.low : b.low, mask.high ? a.high : b.high};
}

constexpr int min(int a, int b) { return a < b ? a : b; }
constexpr int max(int a, int b) { return a < b ? b : a; }
constexpr i64 min(i64 a, i64 b) { return a < b ? a : b; }
constexpr i64 max(i64 a, i64 b) { return a < b ? b : a; }
INLINE vl min(vl a, vl b) {
  return {a.low < b.low ? a.low : b.low, a.high < b.high ? a.high : b.high};
}
INLINE vl max(vl a, vl b) {
  return {a.low < b.low ? b.low : a.low, a.high < b.high ? b.high : a.high};
}
INLINE i64 abs(i64 x) { return max(x, -x); }
INLINE vl abs(vl x) { return max(x, -x); }
INLINE i64 checked(i64 index, i64 size) { return max(min(index, size - 1), i64(0)); }
INLINE vl checked(vl index, vl size) { return max(min(index, size - splat(i64(1))), vl{}); }

constexpr i64 clamp(i64 x, i64 low, i64 high) { return max(low, min(x, high)); }
constexpr i64 ceil_div(i64 x, i64 y) { return (x + y - 1) / y; }
constexpr i64 round_up(i64 x, i64 y) { return ceil_div(x, y) * y; }

// The last n in [0, count) whose start(n), which rises, is at most x.
template <class Start>
i64 last_at_most(i64 x, i64 count, Start start) {
  i64 low = 0;
  for (i64 high = count - 1; low < high;) {
    i64 middle = (low + high + 1) / 2;
    if (start(middle) <= x) low = middle;
    else high = middle - 1;
  }
  return low;
}

INLINE bool is_power_of_two(i64 x) { return x > 0 && !(x & (x - 1)); }
// Whether every lane is in [-2^Bits, 2^Bits).
template <int Bits>
INLINE bool fits(vl x) {
  vi low = vi(low_word(x)), high = vi(high_word(x));
  return all((high == low >> Bits) & (high == low >> 31));
}

INLINE i64 floordiv(i64 x, i64 y) {
  if (is_power_of_two(y)) return x >> __builtin_ctzll(y);
  if (y == 0 || y == -1) return y ? -x : x;
  return x / y - (x % y != 0 && (x < 0) != (y < 0));
}
INLINE i64 mod(i64 x, i64 y) {
  return is_power_of_two(y) ? x & (y - 1) : y ? x - floordiv(x, y) * y : 0;
}

OUTLINE inline vl floordiv(vl x, vl y) {
  y = where(y == vl{}, splat(i64(1)), y);
  if (fits<23>(x) && fits<23>(y)) {  // then rounding cannot carry a quotient across an integer
    vf quotient =
        __builtin_convertvector(vi(low_word(x)), vf) / __builtin_convertvector(vi(low_word(y)), vf);
    vi whole = __builtin_convertvector(quotient, vi);
    return to_long(whole + (__builtin_convertvector(whole, vf) > quotient));
  }
  i64 result[W];
  ROLLED
  for (int lane = 0; lane < W; lane++) result[lane] = floordiv(x[lane], y[lane]);
  vl packed;
  __builtin_memcpy(&packed, result, sizeof packed);
  return packed;
}
INLINE vl floordiv(vl x, i64 y) {
  if (!is_power_of_two(y)) return floordiv(x, splat(y));
  return {x.low >> __builtin_ctzll(y), x.high >> __builtin_ctzll(y)};
}
INLINE vl mod(vl x, vl y) { return where(y == vl{}, vl{}, x - floordiv(x, y) * y); }
INLINE vl mod(vl x, i64 y) {
  return is_power_of_two(y) ? vl{x.low & (y - 1), x.high & (y - 1)} : mod(x, splat(y));
}

// Takes the innermost axis, of this size, off a row-major position.
INLINE i64 peel(i64& position, i64 size) {
  i64 coordinate = position % size;
  position /= size;
  return coordinate;
}

}  // namespace attnfuse
