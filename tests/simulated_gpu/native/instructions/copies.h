// Asynchronous copies to shared memory. Each arrives as late as it may: when its warp waits for it.
#pragma once

#include "tensor_copies.h"

namespace simulator {

inline void commit_copies(Threads threads) {
  threads.warp.committed_copies.push_back(std::move(threads.warp.open_copies));
  threads.warp.open_copies.clear();
}

inline void await_copies(Warp& warp, u32 groups_left) {
  for (auto& groups = warp.committed_copies; groups.size() > groups_left; groups.pop_front()) {
    for (const PendingCopy& copy : groups.front()) {
      u8 bytes[16] = {};
      std::copy_n(copy.from, copy.valid, bytes);
      shared_memory.write(copy.to, bytes, copy.size, warp.id);
    }
  }
}

// Its fourth operand, if any, is how many bytes to read, or a predicate that says to read none.
inline Action start_copy(Instruction& instruction) {
  auto& operands = instruction.operands;
  bool is_limited = operands.size() > 3u + instruction.has("L2::cache_hint");
  bool by_predicate = is_limited && operands[3].text.starts_with("%p");
  Address to = operands.at(0), from = operands.at(1);
  Register size = instruction[2], limit = is_limited ? instruction[3] : size;
  return for_each_thread([=](Thread t) {
    int bytes = t[size], valid = !by_predicate ? int(t[limit]) : t[limit] ? 0 : bytes;
    shared_memory.reserve(to.in(t), bytes, bytes, t.warp.id);
    const u8* source = valid ? global_memory.read(from.in(t), valid, bytes, t.id()) : nullptr;
    t.warp.open_copies.push_back({u32(to.in(t)), source, bytes, valid});
  });
}

inline Action copy(Instruction& instruction) {
  if (!instruction.has("async")) throw Lacking("this copy");
  if (instruction.has("commit_group")) return commit_copies;
  if (instruction.has("wait_group")) {
    return [left = instruction[0]](Threads threads) {
      await_copies(threads.warp, threads.first()[left]);
    };
  }
  if (instruction.has("wait_all")) {
    return [](Threads threads) {
      commit_copies(threads);
      await_copies(threads.warp, 0);
    };
  }
  if (!instruction.has("global") || !instruction.is_in_shared_memory()) throw Lacking("this copy");
  return instruction.has("tensor") ? copy_tensor(instruction) : start_copy(instruction);
}

}  // namespace simulator
