// Arithmetic on integers, predicates and bits.
#pragma once

#include "../instruction.h"

namespace simulator {

// `mul` is `mad` with an addend of zero.
inline Action multiply_integers(Instruction& instruction) {
  Type type = instruction.type();
  if (instruction.has("lo"))
    return computes(instruction, [](u64 x, u64 y, u64 z) { return x * y + z; });
  int dropped = instruction.has("hi") ? type.bits : 0;
  if (!dropped && !instruction.has("wide")) throw Lacking("this product");
  return computes(instruction, [=](u64 x, u64 y, u64 z) {
    auto wide = [&](u64 v) -> __uint128_t {
      return type.is_signed() ? __int128(type.extended(v)) : __int128(low_bits(v, type.bits));
    };
    return u64(wide(x) * wide(y) >> dropped) + z;
  });
}

// Dividing by zero does not fail on a GPU.
inline Action divide_integers(Instruction& instruction) {
  return computes(
      instruction,
      [type = instruction.type(), rest = instruction.opcode == "rem"](u64 x, u64 y) -> u64 {
        i64 dividend = type.extended(x), divisor = type.extended(y);
        if (divisor == 0) return ~0ull;
        if (!type.is_signed())
          return rest ? u64(dividend) % u64(divisor) : u64(dividend) / u64(divisor);
        if (divisor == -1) return rest ? 0 : -x;  // the host would trap on the least number
        return rest ? dividend % divisor : dividend / divisor;
      });
}

inline Action extreme_integer(Instruction& instruction) {
  Type type = instruction.type();
  bool is_min = instruction.opcode == "min", to_positive = instruction.has("relu");
  return computes(instruction, [=](u64 a, u64 b) {
    u64 packed = 0;
    for (int n = 0; n < type.parts; n++) {
      u64 x = type.part(a, n), y = type.part(b, n), chosen = type.is_less(x, y) == is_min ? x : y;
      packed |= (to_positive && type.is_less(chosen, 0) ? 0 : chosen) << n * type.bits;
    }
    return packed;
  });
}

inline Action funnel_shift(Instruction& instruction) {
  bool left = instruction.which({"l", "r"}) == "l",
       wraps = instruction.which({"wrap", "clamp"}) == "wrap";
  return computes(instruction, [=](u64 low, u64 high, u64 amount) {
    u64 both = high << 32 | u32(low), by = wraps ? amount & 31 : std::min<u32>(amount, 32);
    return left ? both << by >> 32 : both >> by;
  });
}

inline u64 inserted_field(u64 field, u64 into, u64 start, u64 length) {
  u64 mask = low_bits(~0ull, length & 255) << (start & 255);
  return (into & ~mask) | (field << (start & 255) & mask);
}

inline u64 by_truth_table(u64 x, u64 y, u64 z, u64 table) {
  u64 result = 0;
  for (int row = 0; row < 8; row++) {
    if (table >> row & 1) result |= (row & 4 ? x : ~x) & (row & 2 ? y : ~y) & (row & 1 ? z : ~z);
  }
  return result;
}

// Each four bits of `choices` pick a byte. The highest of them asks for its sign instead.
inline u64 permuted_bytes(u64 low, u64 high, u64 choices) {
  u64 both = high << 32 | u32(low), result = 0;
  for (int n = 0; n < 4; n++, choices >>= 4) {
    u64 byte = both >> 8 * (choices & 7) & 255;
    result |= (choices & 8 ? (byte >> 7) * 255 : byte) << 8 * n;
  }
  return result;
}

inline Action integer_arithmetic(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  Type type = instruction.type();
  u32 bits = type.bits;
  u64 all = low_bits(~0ull, bits);
  auto is = [&](auto function) { return computes(instruction, function); };

  if (opcode == "min" || opcode == "max") return extreme_integer(instruction);
  if (type.parts > 1) {
    if (opcode != "add") throw Lacking("this instruction on packed integers");
    return is([](u64 x, u64 y) { return u16(x + y) | u64(u16((x >> 16) + (y >> 16))) << 16; });
  }
  if (opcode == "mul" || opcode == "mad") return multiply_integers(instruction);
  if (opcode == "div" || opcode == "rem") return divide_integers(instruction);
  if (opcode == "shf") return funnel_shift(instruction);
  if (opcode == "add") return is([](u64 x, u64 y) { return x + y; });
  if (opcode == "sub") return is([](u64 x, u64 y) { return x - y; });
  if (opcode == "neg") return is([](u64 x) { return -x; });
  if (opcode == "abs") return is([=](u64 x) { return type.extended(x) < 0 ? -x : x; });
  if (opcode == "and") return is([=](u64 x, u64 y) { return x & y & all; });
  if (opcode == "or") return is([=](u64 x, u64 y) { return (x | y) & all; });
  if (opcode == "xor") return is([=](u64 x, u64 y) { return (x ^ y) & all; });
  if (opcode == "not") return is([=](u64 x) { return ~x & all; });
  if (opcode == "shl") return is([=](u64 x, u64 by) { return u32(by) >= bits ? 0 : x << u32(by); });
  if (opcode == "shr" && type.is_signed())
    return is([=](u64 x, u64 by) { return type.extended(x) >> std::min<u32>(by, 63); });
  if (opcode == "shr")
    return is([=](u64 x, u64 by) { return u32(by) >= bits ? 0 : (x & all) >> u32(by); });
  if (opcode == "popc") return is([=](u64 x) { return std::popcount(x & all); });
  if (opcode == "clz") return is([=](u64 x) { return std::countl_zero(x & all) - (64 - bits); });
  if (opcode == "bfi") return is(inserted_field);
  if (opcode == "lop3") return is(by_truth_table);
  if (opcode == "prmt") return is(permuted_bytes);
  if (opcode != "bfe") throw Lacking("this instruction");
  return is([=](u64 x, u64 start, u64 length) {
    Type field{type.kind, std::min<int>(length & 255, 64)};
    return field.bits ? field.extended(type.extended(x) >> std::min<u64>(start & 255, 63)) : 0;
  });
}

}  // namespace simulator
