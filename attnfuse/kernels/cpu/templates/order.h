// A tile that is read as streams holds its keys in two orders. Scores need them stream by stream,
// and they are read in turns: a key of each stream, and then the next of each.
#pragma once

#include "block.h"

namespace attnfuse {

static_assert(STREAMS == 4 && SEGMENT % W == 0);

INLINE void by_stream(float* line) {
  constexpr int N = SEGMENT / W;
  vf x[N][STREAMS];
  __builtin_memcpy(x, line, sizeof x);
  auto parted = [](vf a, vf b)
                    INLINED { return Two{shuffle<Words<0>>(a, b), shuffle<Words<1>>(a, b)}; };
  UNROLL
  for (int n = 0; n < N; n++) {
    Two a = parted(x[n][0], x[n][1]), b = parted(x[n][2], x[n][3]);
    Two even = parted(a.first, b.first), odd = parted(a.second, b.second);
    at(line + n * W) = even.first, at(line + SEGMENT + n * W) = odd.first;
    at(line + 2 * SEGMENT + n * W) = even.second, at(line + 3 * SEGMENT + n * W) = odd.second;
  }
}

template <bool Paired>
INLINE void in_turns(float* line) {
  constexpr int N = SEGMENT / W;
  vf x[STREAMS][N];
  __builtin_memcpy(x, line, sizeof x);
  UNROLL
  for (int n = 0; n < N; n++) {
    Two even = interleaved(x[0][n], x[2][n]), odd = interleaved(x[1][n], x[3][n]);
    for (Two half : {interleaved(even.first, odd.first), interleaved(even.second, odd.second)}) {
      if constexpr (Paired) at(line) = pack_pairs(half.first, half.second), line += W;
      else at(line) = half.first, at(line + W) = half.second, line += 2 * W;
    }
  }
}

}  // namespace attnfuse
