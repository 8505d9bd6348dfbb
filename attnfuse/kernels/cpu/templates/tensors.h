// Moving a tensor's elements to and from vectors. Only the first n lanes ever touch memory.
#pragma once

#include "floats.h"

namespace attnfuse {

using f32 = float;
using f64 = double;
enum class boolean : u8 {};
enum class e4m3 : u8 {};
enum class e5m2 : u8 {};
enum class f16 : u16 {};
enum class bf16 : u16 {};

template <int Bytes>
using Unsigned = std::conditional_t<
    Bytes == 1, u8, std::conditional_t<Bytes == 2, u16, std::conditional_t<Bytes == 4, u32, u64>>>;

// W elements as the tensor holds them.
template <class T>
struct Raw {
  using Word = Unsigned<sizeof(T)>;
  Vector<Word> words;
};

template <class T>
INLINE Raw<T> read(const T* p, int n) {
  Raw<T> x;
  if (n == W) __builtin_memcpy(&x.words, p, sizeof x.words);
  else x.words = read_part<decltype(x.words)>(p, n * sizeof(T));
  return x;
}

// Into the first-level cache, or else the second. Some CPUs pay less heed to the latter.
INLINE void prefetch_line(const void* p, bool nearest) {
  if (nearest) __builtin_prefetch(p, 0, 3);
  else __builtin_prefetch(p, 0, 2);
}
INLINE void prefetch_at(uintptr_t address, bool nearest) {
  prefetch_line(reinterpret_cast<void*>(address), nearest);
}

// Clamped or wrapped indices are mostly consecutive after all.
INLINE bool consecutive(vl offsets, int n) {
  return !any(~(offsets == ramp(offsets[0], 1)) & first_lanes(n));
}

template <class T>
OUTLINE Raw<T> gather(const T* p, Half low, Half high, int n) {
  vl offsets{low, high};
  if (consecutive(offsets, n)) return read(p + offsets[0], n);
  i64 places[W];
  __builtin_memcpy(places, &offsets, sizeof places);
  using Word = typename Raw<T>::Word;
  // Built in registers: a vector load of scalar stores would wait for them all.
  auto words = tabulate<Vector<Word>>(
      [&](int lane) INLINED { return bits<Word>(p[places[lane < n ? lane : 0]]); }, Indices<W>{});
  return {words};
}
// Far from the diagonal, a table of clamped distances gives every lane the same entry.
template <class T>
INLINE Raw<T> read(const T* p, vl offsets, int n) {
  using Word = typename Raw<T>::Word;
  if (all_equal(offsets)) return {repeat<Vector<Word>>(bits<Word>(p[offsets[0]]), Indices<W>{})};
  return gather(p, offsets.low, offsets.high, n);
}

template <int Run, int N, class T, class Offset>
INLINE auto join_runs(const T* p, int lane, int n, Offset offset) {
  using Word = typename Raw<T>::Word;
  if constexpr (N == Run) {
    Vector<Word, N> run{};
    if (n >= lane + N) __builtin_memcpy(&run, p + offset(lane), sizeof run);
    else if (n > lane) __builtin_memcpy(&run, p + offset(lane), (n - lane) * sizeof(T));
    return run;
  } else {
    return join<Word, N / 2>(join_runs<Run, N / 2>(p, lane, n, offset),
                             join_runs<Run, N / 2>(p, lane + N / 2, n, offset), Indices<N>{});
  }
}

// Elements that are consecutive in runs, as in a split head size. offset(lane) is a run's start.
template <int Run, class T, class Offset>
INLINE Raw<T> read_runs(const T* p, int n, Offset offset) {
  return {join_runs<Run, W>(p, 0, n, offset)};
}

INLINE vf widen(Raw<f32> x) { return vf(x.words); }
INLINE vf widen(Raw<f64> x) { return __builtin_convertvector(Vector<f64>(x.words), vf); }
INLINE vf widen(Raw<bf16> x) { return vf(extend(x.words) << 16); }
INLINE vf widen(Raw<f16> x) { return from_half(x.words); }
INLINE vf widen(Raw<e5m2> x) { return from_half(extend_sign(x.words) << 8); }
// As a half whose top exponent bit is clear, an e4m3 is 256 times too small. Only the NaN, all
// ones, carries into that bit when one is added; the shift left a copy of the sign there.
template <class V>
INLINE V small_half(V extended) {
  V shifted = extended << 7;
  return shifted ^ ((shifted + 0x80) & 0x4000);
}
INLINE vf widen(Raw<e4m3> x) { return from_half(small_half(extend_sign(x.words))) * 256.0f; }
INLINE vi widen(Raw<boolean> x) { return extend(x.words) != 0; }
INLINE vl widen(Raw<u8> x) { return to_long(vi(extend(x.words))); }
INLINE vl widen(Raw<i8> x) { return to_long(extend_signed(x.words)); }
INLINE vl widen(Raw<i16> x) { return to_long(vi(extend(x.words) << 16) >> 16); }
INLINE vl widen(Raw<i32> x) { return to_long(vi(x.words)); }
INLINE vl widen(Raw<i64> x) { return bits<vl>(x); }

template <class T>
INLINE vf widen_at(const T* p) {
  if constexpr (std::is_same_v<T, bf16>) return vf(as_high_words(p));
  else return widen(read(p, W));
}

INLINE vf bytes_as_floats(Raw<u8> x) { return to_float(vi(extend(x.words))); }
INLINE vf bytes_as_floats(Raw<i8> x) { return to_float(extend_signed(x.words)); }

// W features from `first` on, of 4 bits each: see ir/transforms/nibbles.py. With a Half, the second
// half of the features shares its bytes with the first.
template <int Half, bool HighFirst, int Flip, int Zero>
INLINE vf unpack(const u8* p, i64 first) {
  vu x;
  if constexpr (Half > 0) {
    bool second = first >= Half;
    x = vu(extend(read(p + (second ? first - Half : first), W).words)) >> 4 * (second != HighFirst);
  } else {
    p += size_t(first) / 2;
    const vu shifts = vu(lane_numbers() ^ int(HighFirst)) * 4;
#if ISA_BF16
    asm("vpmultishiftqb %2%{1to8%}, %1, %0" : "=v"(x) : "v"(shifts), "m"(*(const char (*)[8])p));
#else
    u32 low = 0, high;
    __builtin_memcpy(&low, p, min(W / 2, 4));
    if constexpr (W > 8) __builtin_memcpy(&high, p + 4, 4);
    x = (W > 8 ? lane_numbers() < 8 ? vu{} + low : vu{} + high : vu{} + low) >> (shifts & 31);
#endif
  }
  auto number = [](vu x) INLINED { return to_float(vi((x & 15) ^ Flip) - Zero); };
#if ISA_AVX512  // a table of 16, which heeds only the low bits of an index
  vf result;
  asm("vpermps %2, %1, %0" : "=v"(result) : "v"(x), "v"(number(vu(lane_numbers()))));
  return result;
#else
  return number(x);
#endif
}

INLINE vf read_pairs(const bf16* p) {
  vf x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}

#if ISA_BF16
// Every fp8 number with M mantissa bits, as a bf16.
template <int M>
constexpr WordTable bf16_table() {
  WordTable table{};
  for (int code = 1; code < 128; code++) {
    int exponent = max(code >> M, 1), mantissa = code < 1 << M ? code : code % (1 << M) + (1 << M);
    for (; mantissa < 1 << M; mantissa *= 2) exponent--;
    int word = (exponent + 127 - (63 >> M)) << 7 | (mantissa << (7 - M) & 0x7F);
    if (code >= (M == 3 ? 0x7F : 0x7C)) word |= 0x7F80;  // NaN, and e5m2's infinity
    table.low[code] = word, table.high[code] = word >> 8;
  }
  return table;
}
template <class T>
constexpr WordTable AS_BF16 = bf16_table<std::is_same_v<T, e4m3> ? 3 : 2>();

template <class V>
INLINE V read_whole(const void* p) {
  V x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}
template <class T>
INLINE vf read_pairs(const T* p) {
  return look_up_in_order(AS_BF16<T>, read_part<Wide>(p, 2 * W)).first;
}
template <class T>
INLINE Two read_twice_as_many_pairs(const T* p) {
  return look_up_in_order(AS_BF16<T>, read_whole<Wide>(p));
}
// Pairs of one of 2 W numbers at a, and the same one at b.
template <class T>
INLINE Two read_zipped(const T* a, const T* b) {
  if constexpr (sizeof(T) == 2) return zip(read_pairs(a), read_pairs(b));
  else return look_up_zipped(AS_BF16<T>, read_whole<Bytes>(a), read_whole<Bytes>(b));
}
#endif

// 2 W numbers of one byte, each divided by SHRINKAGE<T>, in half the instructions.
template <class T>
constexpr float SHRINKAGE = std::is_same_v<T, e4m3> ? 256 : 1;
template <class T>
INLINE Two widen_two(const T* p) {
  Bytes bytes;
  __builtin_memcpy(&bytes, p, sizeof bytes);
  Shorts x = std::is_same_v<T, e4m3> ? small_half(extend_sign(bytes)) : extend_sign(bytes) << 8;
  return {from_half(half_of<0>(x, Indices<W>{})), from_half(half_of<W>(x, Indices<W>{}))};
}

template <class T>
INLINE auto element(const T* p) {
  if constexpr (std::is_same_v<T, boolean>) return u8(*p) != 0;
  else if constexpr (std::is_integral_v<T>) return i64(*p);
  else if constexpr (std::is_floating_point_v<T>) return float(*p);
  else return widen(Raw<T>{{typename Raw<T>::Word(*p)}})[0];
}

// What Tensor.to does.
template <class T>
INLINE Raw<T> narrow(vf x) {
  using Words = decltype(Raw<T>::words);
  if constexpr (std::is_same_v<T, f32>) return {Words(x)};
  else if constexpr (std::is_same_v<T, f64>)
    return {Words(__builtin_convertvector(x, Vector<f64>))};
  else if constexpr (std::is_integral_v<T>)
    return {__builtin_convertvector(low_word(to_int(x)), Words)};
  else if constexpr (std::is_same_v<T, f16>) return {to_half(x)};
  else if constexpr (std::is_same_v<T, bf16>)
    return {__builtin_convertvector(vu(round_bf16(x)) >> 16, Words)};
  else if constexpr (std::is_same_v<T, e5m2>)
    return {__builtin_convertvector((to_small_float<5, 2>(x, 0x7C)), Words)};
  else return {__builtin_convertvector((to_small_float<4, 3>(x, E4M3_OVERFLOW)), Words)};
}

template <class T>
INLINE void write(T* p, Raw<T> x, int n) {
  if (n == W) __builtin_memcpy(p, &x.words, sizeof x.words);
  else __builtin_memcpy(p, &x.words, n * sizeof(T));
}

template <class T>
OUTLINE void write(T* p, vl offsets, Raw<T> x, int n, vi chosen = splat(true)) {
  if (all(chosen) && consecutive(offsets, n)) return write(p + offsets[0], x, n);
  for (int lane = 0; lane < n; lane++)
    if (chosen[lane]) p[offsets[lane]] = bits<T>(x.words[lane]);
}

// Adding to a gradient: at consecutive places, at any places, or all at one place.
template <class T>
INLINE void add(T* p, vf x, int n) {
  if constexpr (std::is_same_v<T, f32>) write(p, narrow<f32>(widen(read(p, n)) + x), n);
  else
    for (int lane = 0; lane < n; lane++) p[lane] += x[lane];
}
template <class T>
INLINE void add_sum(T* p, vf x, int n) {
  *p += sum_of_lanes(first_lanes(n) ? x : vf{});
}
template <class T>
OUTLINE void add(T* p, vl offsets, vf x, int n) {
  if (consecutive(offsets, n)) return add(p + offsets[0], x, n);
  if (!any(~(offsets == splat(offsets[0])) & first_lanes(n))) return add_sum(p + offsets[0], x, n);
  for (int lane = 0; lane < n; lane++) p[offsets[lane]] += x[lane];
}

}  // namespace attnfuse
