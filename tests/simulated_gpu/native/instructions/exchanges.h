// Instructions by which a warp's threads see each other's registers.
#pragma once

#include "../instruction.h"

namespace simulator {

inline std::array<u64, WARP_SIZE> in_all_lanes(Warp& warp, Register r) {
  std::array<u64, WARP_SIZE> values;
  for (Thread t : Threads{warp, ALL_LANES}) values[t.lane] = t[r];
  return values;
}

inline Action elect(Instruction& instruction) {
  return [leader = instruction[0], is_leader = instruction.second_result()](Threads threads) {
    for (Thread t : threads) {
      t[leader] = threads.first().lane;
      t[is_leader] = t.lane == threads.first().lane;
    }
  };
}

inline Action shuffle(Instruction& instruction) {
  bool up = instruction.has("up"), down = instruction.has("down"),
       butterfly = instruction.has("bfly");
  if (!up && !down && !butterfly && !instruction.has("idx")) throw Lacking("this shuffle");
  Register result = instruction[0], in_range = instruction.second_result();
  Register source = instruction[1], distance = instruction[2], limits = instruction[3];
  return [=](Threads threads) {
    auto values = in_all_lanes(threads.warp, source);
    for (Thread t : threads) {
      int by = t[distance] & 31, segment = t[limits] >> 8 & 31;
      int first = t.lane & segment, limit = first | (t[limits] & 31 & ~segment);
      int other = up          ? t.lane - by
                  : down      ? t.lane + by
                  : butterfly ? t.lane ^ by
                              : first | (by & ~segment);
      bool exists = up ? other >= limit : other <= limit;
      t[result] = values[exists ? other : t.lane];
      t[in_range] = exists;
    }
  };
}

inline Action vote(Instruction& instruction) {
  bool all = instruction.has("all"), any = instruction.has("any"),
       negated = instruction.operands.at(1).negated;
  if (!all && !any && !instruction.has("ballot")) throw Lacking("this vote");
  return [=, result = instruction[0], source = instruction[1]](Threads threads) {
    Lanes ayes = 0;
    for (Thread t : threads) ayes |= Lanes(bool(t[source]) != negated) << t.lane;
    for (Thread t : threads) t[result] = all ? ayes == threads.lanes : any ? ayes != 0 : ayes;
  };
}

inline Action reduce(Instruction& instruction) {
  static const std::map<std::string, std::function<i64(i64, i64)>> OPERATIONS = {
      {"add", std::plus<i64>()},
      {"and", std::bit_and<i64>()},
      {"or", std::bit_or<i64>()},
      {"xor", std::bit_xor<i64>()},
      {"min", [](i64 x, i64 y) { return std::min(x, y); }},
      {"max", [](i64 x, i64 y) { return std::max(x, y); }}};
  Type type = instruction.type();
  if (type.is_float()) throw Lacking("a warp's reduction of floats");
  auto join = OPERATIONS.at(instruction.which({"add", "and", "or", "xor", "min", "max"}));
  return [=, result = instruction[0], source = instruction[1],
          members = instruction[2]](Threads threads) {
    auto values = in_all_lanes(threads.warp, source);
    for (Thread t : threads) {
      std::optional<i64> total;
      for (Thread member : Threads{t.warp, Lanes(t[members]) & threads.lanes}) {
        i64 value = type.extended(values[member.lane]);
        total = total ? join(*total, value) : value;
      }
      t[result] = total.value();
    }
  };
}

}  // namespace simulator
