// The copy engine (TMA), and the barriers in shared memory by which threads wait for it.
// A copy arrives as late as it may: when a thread waits for a barrier that is not complete.
#pragma once

#include "../instruction.h"

namespace simulator {

// What cuTensorMapEncodeTiled keeps in a CUtensorMap.
struct TensorMap {
  u64 base;
  u64 unused;                // Triton changes a bit here, to avoid a fault of some drivers
  u64 sizes[5], strides[5];  // the innermost dimension is first, and strides count bytes
  u16 box[5];
  u8 rank, element_bytes, swizzle_bytes;

  int box_elements() const {
    int count = 1;
    for (int dim = 0; dim < rank; dim++) count *= box[dim];
    return count;
  }
};

struct MemoryBarrier {
  int expected, missing;  // arrivals
  i64 missing_bytes = 0;
  bool parity = false;

  void complete_if_due() {
    if (missing || missing_bytes) return;
    parity = !parity;
    missing = expected;
  }
};

inline std::map<u32, MemoryBarrier> memory_barriers;  // by their addresses

struct TensorCopy {
  TensorMap map;
  std::vector<i64> origin;
  u32 to, barrier;

  void arrive() const {
    int size = map.element_bytes;
    for (int i = 0; i < map.box_elements(); i++) {
      u64 from = map.base;
      bool is_inside = true;
      for (int dim = 0, rest = i; dim < map.rank; rest /= map.box[dim++]) {
        i64 index = origin[dim] + rest % map.box[dim];
        is_inside &= index >= 0 && u64(index) < map.sizes[dim];
        from += index * map.strides[dim];
      }
      u8* place = shared_memory.unchecked(swizzled(to + i * size, map.swizzle_bytes));
      if (is_inside) {
        std::memcpy(place, global_memory.bounded(from, size), size);
      } else {
        std::memset(place, 0, size);
      }
    }
    memory_barriers.at(barrier).missing_bytes -= map.box_elements() * size;
    memory_barriers.at(barrier).complete_if_due();
  }
};

inline std::deque<TensorCopy> tensor_copies;  // those under way

inline Action copy_tensor(Instruction& instruction) {
  bool is_load = instruction.has("bulk") && instruction.is_in_shared_memory() &&
                 instruction.has("mbarrier::complete_tx::bytes");
  if (!is_load) throw Lacking("stores by TMA");
  instruction.which({"1d", "2d", "3d", "4d", "5d"});  // the coordinates say it too
  Address to = instruction.operands.at(0), map = instruction.operands.at(1),
          barrier = instruction.operands.at(2);
  auto& inside = instruction.operands[1].registers;
  return for_each_thread(
      [=, coordinates = std::vector(inside.begin() + 1, inside.end())](Thread t) {
        TensorCopy copy{
            *reinterpret_cast<TensorMap*>(map.in(t)), {}, u32(to.in(t)), u32(barrier.in(t))};
        for (Register coordinate : coordinates) copy.origin.push_back(int(t[coordinate]));
        if (copy.origin.size() != copy.map.rank)
          throw Fault("coordinates of the wrong rank for TMA");
        if (copy.origin[0] * copy.map.element_bytes % 16) throw Fault("a misaligned box for TMA");
        shared_memory.reserve(copy.to, copy.map.box_elements() * copy.map.element_bytes, 128,
                              t.warp.id);
        tensor_copies.push_back(copy);
      });
}

inline Action memory_barrier(Instruction& instruction) {
  if (!instruction.is_in_shared_memory()) throw Lacking("barriers at generic addresses");
  if (instruction.has("inval")) return do_nothing;
  if (instruction.has("init")) {
    return for_each_thread(
        [address = Address(instruction.operands.at(0)), count = instruction[1]](Thread t) {
          memory_barriers[address.in(t)] = {int(t[count]), int(t[count])};
        });
  }
  Address address = instruction.operands.at(1);
  Register result = instruction[0], value = instruction[2];
  if (instruction.has("arrive")) {
    bool is_bytes = instruction.has("expect_tx"),
         is_count = !is_bytes && instruction.operands.size() > 2;
    return for_each_thread([=](Thread t) {
      MemoryBarrier& barrier = memory_barriers.at(address.in(t));
      barrier.missing_bytes += is_bytes ? u32(t[value]) : 0;
      barrier.missing -= is_count ? t[value] : 1;
      barrier.complete_if_due();
    });
  }
  if (instruction.which({"try_wait", "test_wait"}).empty() || !instruction.has("parity"))
    throw Lacking("this use of a barrier");
  return for_each_thread([=](Thread t) {
    auto is_complete = [&] { return memory_barriers.at(address.in(t)).parity != (t[value] & 1); };
    for (; !is_complete() && !tensor_copies.empty(); tensor_copies.pop_front())
      tensor_copies.front().arrive();
    t[result] = is_complete();
    t.warp.yields |= !t[result];
  });
}

}  // namespace simulator
