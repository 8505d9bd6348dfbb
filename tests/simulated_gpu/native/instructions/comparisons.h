// Comparing, classifying and selecting.
#pragma once

#include "../instruction.h"

namespace simulator {

enum Order { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };

// The orders for which a comparison holds.
inline int accepted_orders(Instruction& instruction) {
  static const std::map<std::string, int> ORDERS = {{"eq", EQUAL},
                                                    {"ne", LESS | GREATER},
                                                    {"lt", LESS},
                                                    {"le", LESS | EQUAL},
                                                    {"gt", GREATER},
                                                    {"ge", GREATER | EQUAL},
                                                    {"lo", LESS},
                                                    {"ls", LESS | EQUAL},
                                                    {"hi", GREATER},
                                                    {"hs", GREATER | EQUAL},
                                                    {"num", LESS | EQUAL | GREATER},
                                                    {"nan", UNORDERED}};
  for (auto& [name, orders] : ORDERS) {
    if (instruction.has(name)) return orders;
    if (instruction.has(name + "u")) return orders | UNORDERED;
  }
  throw Lacking("this comparison");
}

inline Order order_of(Type type, u64 x, u64 y, bool flushes) {
  if (!type.is_float()) return x == y ? EQUAL : type.is_less(x, y) ? LESS : GREATER;
  double p = decoded(type.kind, x), q = decoded(type.kind, y);
  if (flushes) p = flushed(p), q = flushed(q);
  return p < q ? LESS : p == q ? EQUAL : p > q ? GREATER : UNORDERED;
}

// `setp` gives predicates, and `set` gives numbers. Both may join a further predicate.
inline Action compare(Instruction& instruction) {
  Type type = instruction.types.back(), target = instruction.type();
  int accepted = accepted_orders(instruction);
  bool flushes = instruction.has("ftz"), gives_number = instruction.opcode == "set";
  bool both = instruction.has("and"), either = instruction.has("or"),
       differ = instruction.has("xor");
  bool negated = (both || either || differ) && instruction.operands.at(3).negated;
  u64 truth = !gives_number       ? 1
              : target.is_float() ? encoded(target.kind, 1)
                                  : low_bits(~0ull, target.bits / type.parts);
  Register first = instruction[0], second = instruction.second_result(), a = instruction[1],
           b = instruction[2], c = instruction[3];
  return for_each_thread([=](Thread t) {
    auto holds = [&](int n) -> bool {
      return accepted & order_of(type, type.part(t[a], n), type.part(t[b], n), flushes);
    };
    auto joined = [&, other = bool(t[c] & 1) != negated](bool x) {
      return both ? x && other : either ? x || other : differ ? x != other : x;
    };
    bool low = holds(0), high = type.parts > 1 ? holds(1) : !low;
    t[second] = joined(high);
    t[first] =
        joined(low) * truth | (gives_number && type.parts > 1 ? joined(high) * truth << 16 : 0);
  });
}

inline Action classify(Instruction& instruction) {
  Kind kind = instruction.type().kind;
  if (instruction.has("finite"))
    return computes(instruction, [=](u64 x) { return std::isfinite(decoded(kind, x)); });
  if (instruction.has("infinite"))
    return computes(instruction, [=](u64 x) { return std::isinf(decoded(kind, x)); });
  bool wanted = instruction.has("notanumber");
  if (!wanted && !instruction.has("number")) throw Lacking("this class of floats");
  return computes(instruction, [=](u64 x) { return std::isnan(decoded(kind, x)) == wanted; });
}

inline Action select(Instruction& instruction) {
  return computes(instruction, [](u64 x, u64 y, u64 condition) { return condition & 1 ? x : y; });
}

}  // namespace simulator
