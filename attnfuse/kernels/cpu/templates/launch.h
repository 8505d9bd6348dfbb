// What a kernel is called with and returns, its threads and its memory.
#pragma once

#include <stdlib.h>

#include "tensors.h"

namespace attnfuse {

constexpr int TILE = 64;                          // keys; KEY_TILE in ir/program.py
constexpr int SOME_VISIBLE = 1, SOME_MASKED = 2;  // the bits of a summary's entry

struct Threads {
  // GOMP_parallel of the OpenMP runtime that PyTorch loaded, whichever compiler built this file.
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  i64 count;

  // All or one: given fewer threads, the runtime would end the other threads.
  Threads worth(double multiply_adds) const { return {parallel, multiply_adds < 1e5 ? 1 : count}; }

  // Calls task(item, thread) for every item, each going to the next free thread.
  template <class Task>
  void share(i64 items, Task task) const {
    struct Queue {
      Task& task;
      i64 items, next, joined;
    } queue{task, items, 0, 0};
    void (*work)(void*) = [](void* shared) {
      Queue& q = *static_cast<Queue*>(shared);
      i64 thread = __atomic_fetch_add(&q.joined, 1, __ATOMIC_RELAXED);
      for (i64 item; (item = __atomic_fetch_add(&q.next, 1, __ATOMIC_RELAXED)) < q.items;)
        q.task(item, thread);
    };
    if (count > 1 && items > 1) parallel(work, &queue, count, 0);
    else work(&queue);
  }
};

// The tensors' addresses follow it in memory.
struct Call {
  Threads threads;
  void* const* tensors() const { return reinterpret_cast<void* const*>(this + 1); }
};

// The base of every generated struct.
struct Arguments {
  void* const* tensors;
  const i64* numbers;  // sizes, strides and constants, so that one binary serves many shapes

  template <class T>
  INLINE T* tensor(int position) const {
    return static_cast<T*>(tensors[position]);
  }
  INLINE float real(int slot) const { return bits<float>(u32(numbers[slot])); }
};

constexpr i64 DONE = 0, OUT_OF_MEMORY = -1;
struct Status {
  i64 code;   // or one more than the position of the check that failed
  i64 index;  // the index that failed it
};

// Uninitialised and aligned. Only the pages that are touched cost anything.
template <class T>
class Buffer {
 public:
  explicit Buffer(i64 count) : block(malloc(count * sizeof(T) + 64)) {}
  Buffer(const Buffer&) = delete;
  ~Buffer() { free(block); }
  explicit operator bool() const { return block; }
  T& operator[](i64 i) const { return reinterpret_cast<T*>((uintptr_t(block) + 63) & -64)[i]; }

 private:
  void* block;
};

INLINE int lanes_left(i64 position, i64 length) { return min(length - position, i64(W)); }

template <class Check>
bool fails(Check check, i64& index) {
  for (i64 flat = 0, count = check.entries(); flat < count; flat++) {
    auto e = check.entry(flat);
    for (i64 j = 0, length = check.length(e); j < length; j += W) {
      int n = lanes_left(j, length);
      vi outside = check.outside(e, j, n) & first_lanes(n);
      if (!any(outside)) continue;
      int lane = 0;
      while (!outside[lane]) lane++;
      index = check.index(e, j, n)[lane];
      return true;
    }
  }
  return false;
}

template <class... Checks>
Status verify(Arguments arguments) {
  Status status{};
  bool failed = ((status.code++, fails(Checks{arguments}, status.index)) || ...);
  return failed ? status : Status{};
}

}  // namespace attnfuse
