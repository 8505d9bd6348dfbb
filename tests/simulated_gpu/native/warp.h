// A warp's state, and its threads.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "device.h"
#include "numbers.h"

namespace simulator {

using Register = int;  // constants and addresses of variables have registers too
using Lanes = u32;     // a bit for each thread of a warp
constexpr Lanes ALL_LANES = ~0u;

// A `cp.async` that has not arrived yet. The bytes past `valid` become zero.
struct PendingCopy {
  u32 to;
  const u8* from;
  int size, valid;
};

struct Warp {
  int id;
  std::vector<u64> registers;  // [register, lane]
  std::vector<u8> local;       // [lane, byte]

  Lanes alive, active;  // the active lanes are all at the instruction `next`
  int next;
  std::array<int, WARP_SIZE> resumes_at;  // for the lanes that are alive and not active
  bool at_barrier, yields;

  std::vector<PendingCopy> open_copies;
  std::deque<std::vector<PendingCopy>> committed_copies;
};

struct Thread {
  Warp& warp;
  int lane;

  u64& operator[](Register r) const { return warp.registers[size_t(r) * WARP_SIZE + lane]; }
  int id() const { return warp.id * WARP_SIZE + lane; }
};

// Some of a warp's threads, for a range-based loop.
struct Threads {
  Warp& warp;
  Lanes lanes;

  Threads begin() const { return *this; }
  Lanes end() const { return 0; }
  bool operator!=(Lanes others) const { return lanes != others; }
  void operator++() { lanes &= lanes - 1; }
  Thread operator*() const { return first(); }
  Thread first() const { return {warp, std::countr_zero(lanes)}; }
};

}  // namespace simulator
