// Scanning a mask into one byte for each block of rows and tile of keys.
#pragma once

#include "launch.h"

namespace attnfuse {

template <class P>
INLINE u8 scan_tile(const P& p, const typename P::Entry& e, const typename P::Row& r, i64 start,
                    i64 stop) {
  vi visible{}, masked{};
  auto scan = [&](i64 j, int n) INLINED {
    visible |= p.visible(e, r, j, n) & first_lanes(n);
    masked |= ~p.unmasked(e, r, j, n) & first_lanes(n);
  };
  i64 j = start;
  if (j + W <= stop) {  // the first vector settles a tile of a bias, or of scattered padding
    scan(j, W), j += W;
    if (any(masked) && any(visible)) return SOME_VISIBLE | SOME_MASKED;
  }
  for (; j + W <= stop; j += W) scan(j, W);
  if (j < stop) scan(j, stop - j);
  return any(visible) * SOME_VISIBLE | any(masked) * SOME_MASKED;
}

template <class P>
i64 summary(Arguments arguments, Threads threads) {
  P p{arguments};
  i64 rows = p.rows(), keys = p.keys(), tiles = ceil_div(keys, TILE);
  if (rows == 0) return DONE;
  i64 blocks = min(rows, P::MOST_BLOCKS), block_rows = ceil_div(rows, blocks);
  i64 lines = p.entries() * blocks, group = ceil_div(1 << 14, block_rows * keys + 1);
  threads.worth(4.0 * p.entries() * rows * keys).share(ceil_div(lines, group), [&](i64 item, i64) {
    for (i64 line = item * group; line < min((item + 1) * group, lines); line++) {
      auto e = p.entry(line / blocks);
      u8* result = p.result() + line * tiles;
      for (i64 tile = 0; tile < tiles; tile++) result[tile] = 0;
      i64 first = line % blocks * block_rows;
      for (i64 row = first; row < min(first + block_rows, rows); row++) {
        auto r = p.row(e, row);
        for (i64 tile = 0; tile < tiles; tile++)
          if (result[tile] != (SOME_VISIBLE | SOME_MASKED))
            result[tile] |= scan_tile(p, e, r, tile * TILE, min((tile + 1) * TILE, keys));
      }
    }
  });
  return DONE;
}

}  // namespace attnfuse
