// Cache writes.
#pragma once

#include "launch.h"

namespace attnfuse {

// A store of fewer elements stays on one thread, where the last of two writes to a place wins.
constexpr i64 SERIAL_ELEMENTS = 1 << 17;

template <class Store>
void perform(Store store, Threads threads) {
  i64 entries = store.entries(), length = store.length();
  if (length == 0) return;
  i64 group =
      ceil_div(entries * length < SERIAL_ELEMENTS ? SERIAL_ELEMENTS : SERIAL_ELEMENTS / 8, length);
  threads.share(ceil_div(entries, group), [&](i64 item, i64) {
    for (i64 flat = item * group; flat < min((item + 1) * group, entries); flat++) {
      auto e = store.entry(flat);
      i64 j = 0;
      for (; j + W <= length; j += W) store.store(e, j, W);
      if (j < length) store.store(e, j, length - j);
    }
  });
}

template <class... Stores>
i64 update(Arguments arguments, Threads threads) {
  (perform(Stores{arguments}, threads), ...);
  return DONE;
}

}  // namespace attnfuse
