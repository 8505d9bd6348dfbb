// Vectors of the machine's width. Only this file knows about instruction sets.
//
// Vector extensions and a few lines of assembly stand in for <immintrin.h>, which alone would
// take longer to parse than a kernel takes to build.
#pragma once

#include <stdint.h>

#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define OUTLINE __attribute__((noinline))
#define INLINED __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(count) PRAGMA(GCC unroll count)
#define UNROLL UNROLL_BY(16)
#define ROLLED UNROLL_BY(1)
#define X86 (ISA_AVX512 || ISA_AVX2)
#ifndef __has_builtin
#define __has_builtin(name) 0
#endif
#if ISA_NEON
#include <arm_neon.h>
#endif

namespace attnfuse {

using i8 = int8_t;
using i16 = int16_t;
using i32 = int32_t;
using i64 = int64_t;
using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

// W lanes to a vector; PANEL vectors across a block of accumulators, as the registers allow.
#if ISA_AVX512
constexpr int W = 16, PANEL = 4;
#elif ISA_AVX2
constexpr int W = 8, PANEL = 2;
#elif ISA_NEON
constexpr int W = 4, PANEL = 4;
#else
constexpr int W = 4, PANEL = 2;
#endif

constexpr float INF = __builtin_inff(), NOT_A_NUMBER = __builtin_nanf("");

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};
template <class T, int N = W>
using Vector = typename VectorOf<T, N>::type;
using vf = Vector<float>;
using vi = Vector<i32>;  // also a condition: all ones or all zeros in each lane
using vu = Vector<u32>;
using Shorts = Vector<u16, 2 * W>;
using Bytes = Vector<u8, 2 * W>;

struct Two {
  vf first, second;
};

template <int N>
struct Nth {
  static constexpr int value = N;
};
template <int N>
using Indices = std::make_integer_sequence<int, N>;

template <class F, int... I>
INLINE void each(F f, std::integer_sequence<int, I...>) {
  (f(Nth<I>{}), ...);
}
template <int N, class F>
INLINE void each(F f) {
  each(f, Indices<N>{});
}

template <class To, class From>
INLINE To bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

template <class V, class F, int... I>
INLINE V tabulate(F lane, std::integer_sequence<int, I...>) {
  return V{lane(I)...};
}
template <class V, class T, int... I>
INLINE V repeat(T x, std::integer_sequence<int, I...>) {
  return V{((void)I, x)...};
}
INLINE vf splat(float x) { return repeat<vf>(x, Indices<W>{}); }
INLINE vi splat(bool x) { return vi{} - i32(x); }
INLINE vi lane_numbers() {
  return tabulate<vi>([](int lane) INLINED { return lane; }, Indices<W>{});
}
INLINE vi first_lanes(int n) { return lane_numbers() < n; }

// Scratch memory is aligned, and is always floats.
INLINE vf& at(float* p) { return *reinterpret_cast<vf*>(p); }
INLINE vf at(const float* p) { return *reinterpret_cast<const vf*>(p); }

// Lane i of the result is lane Pick::from(i) of a and b laid end to end.
template <class Pick, class V, int... I>
INLINE V shuffle(V a, V b, std::integer_sequence<int, I...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, Pick::from(I)...);
#else
  return __builtin_shuffle(a, b, vi{Pick::from(I)...});
#endif
}
template <class Pick, class V>
INLINE V shuffle(V a, V b) {
  return shuffle<Pick>(a, b, Indices<W>{});
}

template <class T, int N, int... I>
INLINE Vector<T, 2 * N> join(Vector<T, N> a, Vector<T, N> b, std::integer_sequence<int, I...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(a, b, I...);
#else
  return Vector<T, 2 * N>{(I < N ? a[I % N] : b[I % N])...};
#endif
}

template <int Start, int... I>
INLINE Vector<u16> half_of(Shorts x, std::integer_sequence<int, I...>) {
#if __has_builtin(__builtin_shufflevector)
  return __builtin_shufflevector(x, x, (Start + I)...);
#else
  return Vector<u16>{x[Start + I]...};
#endif
}

// Two ways to keep a compiler from running out of registers. It would load an operand again for
// each use, or keep one that is cheaper to load again.
INLINE vf in_register(vf x) {
#if X86
  asm("" : "+v"(x));
#endif
  return x;
}
template <class T>
INLINE const T* in_register(const T* p) {
  asm("" : "+r"(p));
  return p;
}
INLINE void forget_loads() { asm volatile("" ::: "memory"); }

// a * b + c. The compiler may fuse nothing by itself: a score must round as it is written.
INLINE vf fma(vf a, vf b, vf c) {
#if X86 && __has_builtin(__builtin_elementwise_fma)
  return __builtin_elementwise_fma(a, b, c);
#elif ISA_AVX512
  return __builtin_ia32_vfmaddps512_mask(a, b, c, -1, 4);
#elif ISA_AVX2
  return __builtin_ia32_vfmaddps256(a, b, c);
#elif ISA_NEON
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The greater and the lesser of the two. A NaN in b comes through.
INLINE vf greater(vf a, vf b) {
#if X86
  vf result;
  asm("vmaxps %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
  return result;
#else
  return a > b ? a : b;
#endif
}

INLINE vf lesser(vf a, vf b) {
#if X86
  vf result;
  asm("vminps %2, %1, %0" : "=v"(result) : "v"(a), "v"(b));
  return result;
#else
  return a < b ? a : b;
#endif
}

INLINE bool any(vi condition) {
#if ISA_AVX512
  u16 mask;
  asm("vpmovd2m %1, %0" : "=k"(mask) : "v"(condition));
  return mask;
#elif ISA_AVX2
  return __builtin_ia32_movmskps256(vf(condition));
#else
  auto halves = bits<Vector<u64, 2>>(condition);
  return halves[0] | halves[1];
#endif
}
INLINE bool all(vi condition) { return !any(~condition); }

INLINE bool any_above(vf a, vf b) {
#if ISA_AVX512
  u16 mask;
  asm("vcmpltps %1, %2, %0" : "=k"(mask) : "v"(a), "v"(b));
  return mask;
#else
  return any(a > b);
#endif
}

// The first `bytes` bytes at p, then zeros. Touches nothing beyond them.
template <class V>
INLINE V read_part(const void* p, int bytes) {
  V result{};
#if ISA_AVX512 && !defined(__SANITIZE_ADDRESS__)
  if constexpr (sizeof(V) >= 16 && sizeof(V) <= 64) {
    u64 mask = (u64(1) << bytes) - 1;
    asm("vmovdqu8 %1, %0%{%2%}%{z%}"
        : "=v"(result)
        : "m"(*(const char (*)[sizeof(V)])p), "Yk"(mask));
    return result;
  }
#endif
  __builtin_memcpy(&result, p, bytes);
  return result;
}

#if X86
#ifdef __clang__
#define FOLDED "v"  // given the choice, clang would spill a register to make a memory operand
#else
#define FOLDED "vm"
#endif
#define CONVERSION(To, name, From, instruction)            \
  INLINE To name(From x) {                                 \
    To result;                                             \
    asm(instruction " %1, %0" : "=v"(result) : FOLDED(x)); \
    return result;                                         \
  }
CONVERSION(vu, extend, Vector<u8>, "vpmovzxbd")
CONVERSION(vu, extend, Vector<u16>, "vpmovzxwd")
CONVERSION(vi, extend_signed, Vector<u8>, "vpmovsxbd")
CONVERSION(Vector<u16>, extend_sign, Vector<u8>, "vpmovsxbw")
CONVERSION(Shorts, extend_sign, Bytes, "vpmovsxbw")
CONVERSION(vf, from_half, Vector<u16>, "vcvtph2ps")
#else
INLINE vu extend(Vector<u16> x) { return __builtin_convertvector(x, vu); }
INLINE vu extend(Vector<u8> x) { return extend(__builtin_convertvector(x, Vector<u16>)); }
INLINE vi extend_signed(Vector<u8> x) { return vi(extend(x) << 24) >> 24; }
INLINE Vector<u16> extend_sign(Vector<u8> x) {
  return __builtin_convertvector(Vector<i8>(x), Vector<u16>);
}
INLINE Shorts extend_sign(Bytes x) { return __builtin_convertvector(Vector<i8, 2 * W>(x), Shorts); }
#if ISA_NEON
INLINE vf from_half(Vector<u16> x) { return vcvt_f32_f16(bits<float16x4_t>(x)); }
#else
INLINE vf from_half(Vector<u16> x) {
  vu size = (extend(x) & 0x7FFF) << 13;
  vu finite = vu(vf(size) * 0x1p112f);
  return vf((size >= 0x0F800000 ? size | 0x7F800000 : finite) | (extend(x) >> 15 << 31));
}
#endif
#endif

// The W words at p, each as the high half of a lane.
INLINE vu as_high_words(const void* p) {
#if ISA_AVX2  // loading both halves of a register is free, which leaves one instruction of two
  using Wide = Vector<i8, 4 * W>;
  auto source = [](int i) INLINED { return i8(i % 4 < 2 ? -1 : i / 4 * 2 + i % 2); };
  Wide x, order = tabulate<Wide>(source, Indices<4 * W>{});
  asm("vbroadcasti128 %1, %0" : "=v"(x) : "m"(*(const char (*)[2 * W]) p));
  asm("vpshufb %2, %1, %0" : "=v"(x) : "v"(x), FOLDED(order));
  return vu(x);
#else
  Vector<u16> x;
  __builtin_memcpy(&x, p, sizeof x);
  return extend(x) << 16;
#endif
}

// A lane can hold two bf16 numbers in the place of one float, and multiply both at once.
#if ISA_BF16
constexpr bool MULTIPLIES_BF16 = true;
INLINE void add_pairs(vf& sum, vf a, vf b) {
#if __clang__  // its builtin's types change with every few releases
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else  // around assembly, GCC spills the sums
#if __GNUC__ >= 13
  typedef __bf16 Pairs __attribute__((vector_size(64)));
#else
  using Pairs = Vector<i16, 2 * W>;
#endif
  sum = __builtin_ia32_dpbf16ps_v16sf(sum, Pairs(a), Pairs(b));
#endif
}
// Pairs of one number of a and the same number of b, where both hold 2 W of them.
INLINE Two zip(vf a, vf b) {
  Shorts order =
      tabulate<Shorts>([](int i) INLINED { return u16(i / 2 + i % 2 * 2 * W); }, Indices<2 * W>{});
  auto pick = [&](vf x, Shorts chosen) INLINED {
    asm("vpermt2w %2, %1, %0" : "+v"(x) : "v"(chosen), "v"(b));
    return x;
  };
  return {pick(a, order), pick(a, order + W)};
}
// Pairs of neighbours among the lanes of a, then of b.
INLINE vf pack_pairs(vf a, vf b) {
  vf result;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(result) : "v"(a), "v"(b));
  return result;
}
// A table of 128 words, as their low bytes and their high bytes.
struct alignas(64) WordTable {
  u8 low[128], high[128];
};
using Wide = Vector<u8, 4 * W>;
// For each of 4 W bytes, the word of its low seven bits, with its sign. Word n of the result comes
// from the byte i that has word_of(i) == n.
constexpr int word_of(int i) { return i / 16 * 8 + i % 8 + i / 8 % 2 * 2 * W; }
INLINE Two look_up(const WordTable& table, Wide bytes) {
  auto entries = [&](const u8* column) INLINED {
    const Wide* halves = reinterpret_cast<const Wide*>(column);
    Wide found = bytes;
    asm("vpermi2b %2, %1, %0" : "+v"(found) : "v"(halves[0]), FOLDED(halves[1]));
    return found;
  };
  const Wide low = entries(table.low),
             high = Wide(vu(entries(table.high)) | (vu(bytes) & 0x80808080));
  Two words;
  asm("vpunpcklbw %2, %1, %0" : "=v"(words.first) : "v"(low), "v"(high));
  asm("vpunpckhbw %2, %1, %0" : "=v"(words.second) : "v"(low), "v"(high));
  return words;
}
// The same for bytes in order, and for pairs of one byte of a and the same byte of b.
INLINE Two look_up_in_order(const WordTable& table, Wide bytes) {
  Wide order = tabulate<Wide>([](int i) INLINED { return u8(word_of(i)); }, Indices<4 * W>{});
  asm("vpermb %1, %2, %0" : "=v"(bytes) : FOLDED(bytes), "v"(order));
  return look_up(table, bytes);
}
INLINE Two look_up_zipped(const WordTable& table, Bytes a, Bytes b) {
  auto source = [](int i) INLINED { return u8(word_of(i) / 2 + word_of(i) % 2 * 4 * W); };
  Wide order = tabulate<Wide>(source, Indices<4 * W>{});
  asm("vpermi2b %g2, %g1, %0" : "+v"(order) : "v"(a), "v"(b));
  return look_up(table, order);
}
#else
constexpr bool MULTIPLIES_BF16 = false;
void add_pairs(vf& sum, vf a, vf b);  // never called
Two zip(vf a, vf b);
vf pack_pairs(vf a, vf b);
#endif

template <bool Paired>
INLINE void add_product(vf& sum, vf a, vf b) {
  if constexpr (Paired) add_pairs(sum, a, b);
  else sum = fma(a, b, sum);
}

// Cut two vectors into blocks of S lanes: Even takes each one's even blocks in turn, Odd the rest.
template <int S>
struct Even {
  static constexpr int from(int i) { return i & S ? W + i - S : i; }
};
template <int S>
struct Odd {
  static constexpr int from(int i) { return i & S ? W + i : i + S; }
};

template <int S = 1>
INLINE void transpose(vf (&rows)[W]) {
  if constexpr (S < W) {
    UNROLL
    for (int i = 0; i < W; i++) {
      if (i & S) continue;
      vf a = rows[i], b = rows[i + S];
      rows[i] = shuffle<Even<S>>(a, b);
      rows[i + S] = shuffle<Odd<S>>(a, b);
    }
    transpose<2 * S>(rows);
  }
}

// Within each four lanes: every other lane of a, from lane Start on, and then of b.
template <int Start>
struct Alternate {
  static constexpr int from(int i) { return (i & ~3) + (i & 2 ? W : 0) + i % 2 * 2 + Start; }
};

// Sums of lanes for N vectors at once. With S = 1 and N = W, lane i is the sum of parts[i]; the
// work can be staged by folding N results of one call in another, with S multiplied by N.
template <int S, int N>
INLINE vf fold(const vf* parts) {
  if constexpr (N == 1) {
    return parts[0];
  } else {
    vf a = fold<S, N / 2>(parts), b = fold<S, N / 2>(parts + N / 2);
    if constexpr (S * N <= 4) return shuffle<Alternate<0>>(a, b) + shuffle<Alternate<1>>(a, b);
    else return shuffle<Even<S * N / 2>>(a, b) + shuffle<Odd<S * N / 2>>(a, b);
  }
}

// For each of the first N lanes, the sum of it and of every Nth lane after it.
template <int S, int N>
INLINE vf sum_of_lanes(vf x) {
  if constexpr (S < N) return x;
  else return sum_of_lanes<S / 2, N>(x + shuffle<Odd<S>>(x, x));
}
INLINE float sum_of_lanes(vf x) { return sum_of_lanes<W / 2, 1>(x)[0]; }
template <int S = W / 2>
INLINE float greatest_lane(vf x) {
  if constexpr (S == 0) return x[0];
  else return greatest_lane<S / 2>(greater(x, shuffle<Odd<S>>(x, x)));
}

}  // namespace attnfuse
