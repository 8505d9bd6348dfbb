// Making a list of recorded kernel calls, with no Python between them.
#pragma once

#include "launch.h"

namespace attnfuse {

// As tape.py lays it out. The tensors' addresses follow it in memory.
struct Recorded {
  Status (*run)(const Call*, const i64*);
  const i64* numbers;
  Call call;
};

template <class = void>
i64 tape(Arguments arguments, Threads threads) {
  Recorded* const* calls = arguments.tensor<Recorded*>(0);
  for (i64 n = 0, count = arguments.numbers[0]; n < count; n++) {
    if (n + 2 < count) prefetch_line(calls[n + 2], true);  // the weights have evicted it
    calls[n]->call.threads = threads;
    if (i64 code = calls[n]->run(&calls[n]->call, calls[n]->numbers).code) return code;
  }
  return DONE;
}

}  // namespace attnfuse
