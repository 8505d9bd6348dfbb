// The floating-point primitives. A scalar goes through the vector code, so both round alike.
#pragma once

#include "integers.h"

namespace attnfuse {

INLINE vf to_float(vi x) { return __builtin_convertvector(x, vf); }
INLINE float to_float(i64 x) { return float(x); }
INLINE vf to_float(vl x) {
#if ISA_AVX512
  using Floats = Vector<float, W / 2>;
  return join<float, W / 2>(__builtin_convertvector(x.low, Floats),
                            __builtin_convertvector(x.high, Floats), Indices<W>{});
#else
  if (fits<31>(x)) return to_float(vi(low_word(x)));
  vf result{};
  ROLLED
  for (int lane = 0; lane < W; lane++) result[lane] = float(x[lane]);
  return result;
#endif
}

// A distance, as in ALiBi, without the 64-bit lanes.
INLINE vf float_ramp(i64 first, i64 slope) {
  if (__builtin_expect(u64(first + (1 << 30)) >> 31 | u64(slope + (1 << 24)) >> 25, 0))
    return to_float(ramp(first, slope));
  return to_float(lane_numbers() * i32(slope) + i32(first));
}

INLINE vf abs(vf x) { return vf(vu(x) & 0x7FFFFFFF); }
INLINE vf with_sign(vf size, vf sign) { return vf(vu(size) | (vu(sign) & 0x80000000)); }
INLINE vf max(vf a, vf b) { return a != a ? a : greater(a, b); }
INLINE vf min(vf a, vf b) { return a != a ? a : lesser(a, b); }
INLINE float max(float a, float b) { return a != a || a > b ? a : b; }
INLINE float min(float a, float b) { return a != a || a < b ? a : b; }

INLINE i64 to_int(float x) {
#ifdef __aarch64__  // out of range, PyTorch gives whatever the machine does
  if (!(__builtin_fabsf(x) < 0x1p63f)) return x != x ? 0 : x > 0 ? INT64_MAX : INT64_MIN;
#endif
  return __builtin_fabsf(x) < 0x1p63f ? i64(x) : INT64_MIN;
}
INLINE vl to_int(vf x) {
  if (all(abs(x) < 0x1p31f)) return to_long(__builtin_convertvector(x, vi));
  vl result{};
  ROLLED
  for (int lane = 0; lane < W / 2; lane++) {
    result.low[lane] = to_int(x[lane]);
    result.high[lane] = to_int(x[W / 2 + lane]);
  }
  return result;
}

INLINE vf floor(vf x) {
  vi small = abs(x) < 0x1p23f;
  vi whole = __builtin_convertvector(small ? x : vf{}, vi);
  return small ? with_sign(to_float(whole + (to_float(whole) > x)), x) : x;
}

INLINE vf sqrt(vf x) {
  return tabulate<vf>([&](int lane) INLINED { return __builtin_sqrtf(x[lane]); }, Indices<W>{});
}

constexpr float LOG2E = 1.44269502f, LOG2E_REST = 1.92596299e-8f;
// Adding this rounds to an integer, and leaves it in the low bits as a biased exponent.
constexpr float ROUNDER = 0x1.8p23f + 127;

// x * log2(e) - whole
INLINE vf remainder_of(vf x, vf whole) {
#if X86 || ISA_NEON
  return fma(x, splat(LOG2E), -whole);
#else  // with no fused multiply-add, take off ln 2 in two parts, of which the first is exact
  return (x - whole * 0.693359375f + whole * 2.12194440e-4f) * LOG2E;
#endif
}

// (2^r - 1) / r on [-1/2, 1/2], fitted at Chebyshev nodes. The highest power comes first.
constexpr float SLOPE[] = {1.54614478e-4f, 1.33908668e-3f, 9.61805694e-3f,
                           5.55035695e-2f, 0.240226507f,   0.693147182f};

// N vectors take each step together, since one alone would wait on its own last step.
template <int N, class F>
INLINE void in_step(F step) {
  UNROLL
  for (int n = 0; n < N; n++) step(n);
}
template <int N>
INLINE void exp2_slopes(const vf (&r)[N], vf (&y)[N]) {
  in_step<N>([&](int n) INLINED { y[n] = splat(SLOPE[0]); });
  UNROLL
  for (int power = 1; power < 6; power++)
    in_step<N>([&](int n) INLINED { y[n] = fma(y[n], r[n], splat(SLOPE[power])); });
}
INLINE vf exp2_slope(vf r) {
  vf y[1];
  return exp2_slopes<1>({r}, y), y[0];
}

// exp(x) for x <= 88, as a softmax needs it: what would be subnormal is zero.
template <int N>
INLINE void exp_weights(vf (&x)[N]) {
  vf rounded[N], r[N];
  in_step<N>([&](int n) INLINED { x[n] = greater(splat(-88.0f), x[n]); });
  in_step<N>([&](int n) INLINED { rounded[n] = fma(x[n], splat(LOG2E), splat(ROUNDER)); });
  in_step<N>([&](int n) INLINED { r[n] = remainder_of(x[n], rounded[n] - ROUNDER); });
  exp2_slopes(r, x);
  in_step<N>([&](int n) INLINED { x[n] = fma(x[n], r[n], splat(1.0f)); });
  in_step<N>([&](int n) INLINED { x[n] *= vf(vu(rounded[n]) << 23); });
}
INLINE vf exp_weight(vf x) {
  vf one[] = {x};
  return exp_weights(one), one[0];
}
INLINE float exp_weight(float x) { return exp_weight(splat(x))[0]; }

INLINE vf exp(vf x) {
  x = lesser(splat(90.0f), greater(splat(-110.0f), x));
  vf rounded = fma(x, splat(LOG2E), splat(ROUNDER));
  vf r = remainder_of(x, rounded - ROUNDER);
#if X86 || ISA_NEON
  r = fma(x, splat(LOG2E_REST), r);
#endif
  vf y = fma(exp2_slope(r), r, splat(1.0f));
#if ISA_AVX512
  asm("vscalefps %2, %1, %0" : "=v"(y) : "v"(y), "v"(rounded - ROUNDER));
  return y;
#else  // the power of two comes as two factors, to reach both the subnormals and infinity
  vi power = vi(rounded) - vi(splat(ROUNDER)), half = power >> 1;
  return y * vf(vu(half + 127) << 23) * vf(vu(power - half + 127) << 23);
#endif
}

// m / (m + 2) with m = exp(2 |x|) - 1, which is formed without cancellation.
INLINE vf tanh(vf x) {
  vf twice = lesser(splat(20.0f), abs(x) * 2.0f);
  vf rounded = fma(twice, splat(LOG2E), splat(ROUNDER)), power = vf(vu(rounded) << 23);
  vf r = remainder_of(twice, rounded - ROUNDER);
  vf m = fma(exp2_slope(r) * r, power, power - 1.0f);
  return with_sign(m / (m + 2.0f), x);
}

// In double precision, because position buckets truncate a logarithm and feel its last bit.
OUTLINE inline vf log(vf x) {
  using vd = Vector<double>;
  vi subnormal = x < 0x1p-126f;
  vi normal = vi(subnormal ? x * 0x1p24f : x);
  vi power = (normal - 0x3F3504F3) >> 23;  // leaves m between sqrt(1/2) and sqrt(2)
  vd m = __builtin_convertvector(vf(vu(normal) - (vu(power) << 23)), vd);
  vd z = (m - 1) / (m + 1), square = z * z, series = square * (2.0 / 15);
  UNROLL
  for (int odd = 13; odd > 1; odd -= 2) series = (series + 2.0 / odd) * square;
  vd whole = __builtin_convertvector(power - (subnormal & 24), vd);
  vf result = __builtin_convertvector(whole * 0.6931471805599453 + (series + 2) * z, vf);
  return x > 0 ? (x < INF ? result : x) : x == 0 ? splat(-INF) : splat(NOT_A_NUMBER);
}

// The same series in single precision, within two ulps.
INLINE vf quick_log(vf x) {
  vi subnormal = x < 0x1p-126f;
  vi normal = vi(subnormal ? x * 0x1p24f : x), power = (normal - 0x3F3504F3) >> 23;
  vf m = vf(vu(normal) - (vu(power) << 23)), z = (m - 1) / (m + 1), square = z * z;
  vf series = splat(2.0f / 9);
  UNROLL
  for (int odd = 7; odd > 0; odd -= 2) series = fma(series, square, splat(2.0f / odd));
  vf result = fma(to_float(power - (subnormal & 24)), splat(0.693147182f), series * z);
  return x > 0 ? (x < INF ? result : x) : x == 0 ? splat(-INF) : splat(NOT_A_NUMBER);
}

INLINE vf round_bf16(vf x) {
  vu nearest = (vu(x) + 0x7FFF + (vu(x) >> 16 & 1)) & 0xFFFF0000;
  return x != x ? splat(NOT_A_NUMBER) : vf(nearest);
}

// The bits of the nearest number with E exponent and M mantissa bits; at most `largest`.
template <int E, int M>
INLINE vu to_small_float(vf x, u32 largest) {
  constexpr u32 bias = (1 << (E - 1)) - 1, dropped = 23 - M;
  vu size = vu(abs(x));
  vu normal =
      (size - ((127 - bias) << 23) + ((1 << (dropped - 1)) - 1) + (size >> dropped & 1)) >> dropped;
  vu ruler = vu{} + ((127 - bias + dropped + 1) << 23);  // its last bit is the smallest subnormal
  vu result = size < ((128 - bias) << 23) ? vu(vf(size) + vf(ruler)) - ruler : normal;
  result = result > largest ? vu{} + largest : result;
  result = x != x ? vu{} + ((1 << (E + M)) - 1) : result;
  return result | (vu(x) >> 31 << (E + M));
}

INLINE Vector<u16> to_half(vf x) {
#if X86
  Vector<u16> result;
  asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(x));
  return result;
#elif ISA_NEON
  return bits<Vector<u16> >(vcvt_f16_f32(x));
#else
  return __builtin_convertvector((to_small_float<5, 10>(x, 0x7C00)), Vector<u16>);
#endif
}
INLINE vf round_f16(vf x) { return from_half(to_half(x)); }

#define ON_A_SCALAR(name) \
  INLINE float name(float x) { return name(splat(x))[0]; }
ON_A_SCALAR(abs)
ON_A_SCALAR(floor)
ON_A_SCALAR(sqrt)
ON_A_SCALAR(exp)
ON_A_SCALAR(tanh)
ON_A_SCALAR(log)
ON_A_SCALAR(round_bf16)
ON_A_SCALAR(round_f16)

template <class Word>
INLINE Word mix(Word x) {
  x = (x ^ (x >> 16)) * 0x21F0AAADu;
  x = (x ^ (x >> 15)) * 0x735A2D97u;
  return x ^ (x >> 15);
}
INLINE float to_unit(u32 x) { return float(x >> 8) * 0x1p-24f; }
INLINE vf to_unit(vu x) { return to_float(vi(x >> 8)) * 0x1p-24f; }

// Each argument may be a scalar or a vector.
template <class Seed, class Row, class Column>
INLINE auto random(Seed seed, Row row, Column column) {
  auto first = mix(mix(low_word(seed) ^ low_word(row)) ^ high_word(seed) ^ high_word(row));
  auto second = mix(first ^ (low_word(seed) >> 16 | high_word(seed) << 16));
  return to_unit(mix(mix(first + low_word(column)) ^ second));
}

}  // namespace attnfuse
