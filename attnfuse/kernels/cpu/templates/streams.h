// Reading memory as fast as it comes, for products with a few rows: decoding, and linear layers.
//
// A core needs several streams that lie far apart, each in memory order. The inner loops send for
// as many bytes as they read, a fixed way ahead: bursts would stall the arithmetic, and pauses
// would idle the memory.
#pragma once

#include <initializer_list>

#include "launch.h"

namespace attnfuse {

constexpr int LINE = 64;  // bytes to a cache line
constexpr i64 AHEAD = 1024;
constexpr int STREAMS = 4;
constexpr int GROUP = 4;  // rows that share what has been loaded into registers

template <int Bytes>
INLINE void send_for(uintptr_t first) {
  UNROLL
  for (int i = 0; i < Bytes; i += LINE) prefetch_at(first + i, true);
}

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

INLINE Two interleaved(vf even, vf odd) {
  return {shuffle<Interleaved<0>>(even, odd), shuffle<Interleaved<W / 2>>(even, odd)};
}

// 2 W stored numbers as vectors to multiply, in the order that takes the fewest instructions. That
// is one vector of pairs, or two of floats. For bf16, those are the even numbers and the odd ones.
template <class T, bool Paired = MULTIPLIES_BF16 && std::is_same_v<T, bf16>>
struct Step {
  static constexpr bool PAIRED = Paired, INTERLEAVED = !Paired && std::is_same_v<T, bf16>;
  static constexpr int SIZE = 2 * W, PARTS = Paired ? 1 : 2;

  template <int Part>
  INLINE static vf read(Nth<Part>, const T* p) {
    if constexpr (Paired) return read_pairs(p);
    else if constexpr (!INTERLEAVED) return widen(attnfuse::read(p + Part * W, W));
    else return vf(Part ? vu(read_pairs(p)) & 0xFFFF0000 : vu(read_pairs(p)) << 16);
  }
  INLINE static Two in_order(Two x) { return INTERLEAVED ? interleaved(x.first, x.second) : x; }
};

// A copy of one step, with zeros past the end of its line.
template <class T>
struct Padded {
  T elements[2 * W];

  Padded() = default;
  INLINE Padded(const T* p, i64 left) : elements{} {
    if (left >= 2 * W) __builtin_memcpy(elements, p, sizeof elements);
    else __builtin_memcpy(elements, p, left * sizeof(T));
  }
};

}  // namespace attnfuse
