// PTX's types, and their bits as numbers.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

namespace simulator {

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

enum class Kind { PREDICATE, UNSIGNED, SIGNED, E4M3, E5M2, F16, BF16, TF32, F32, F64 };
enum class Rounding { NEAREST_EVEN, NEAREST_AWAY, TO_ZERO, DOWN, UP };

inline u64 low_bits(u64 bits, int count) {
  return count >= 64 ? bits : bits & ((1ull << count) - 1);
}

struct Type {
  Kind kind = Kind::UNSIGNED;
  int bits = 0;
  int parts = 1;  // a register of type f16x2 holds two numbers

  bool is_float() const { return kind >= Kind::E4M3; }
  bool is_signed() const { return kind == Kind::SIGNED; }
  int bytes() const { return bits * parts / 8; }
  u64 part(u64 packed, int n) const { return low_bits(packed >> n * bits, bits); }

  // A register may hold anything above its type's bits, so every reader cuts or extends it.
  i64 extended(u64 value) const {
    int unused = 64 - bits;
    return is_signed() ? i64(value << unused) >> unused : i64(value << unused >> unused);
  }
  bool is_less(u64 x, u64 y) const {
    return is_signed() ? extended(x) < extended(y) : low_bits(x, bits) < low_bits(y, bits);
  }
};

inline std::optional<Type> type_named(const std::string& name) {
  using enum Kind;
  static const std::map<std::string, Type> TYPES = {
      {"pred", {PREDICATE, 1}}, {"b8", {UNSIGNED, 8}},        {"b16", {UNSIGNED, 16}},
      {"b32", {UNSIGNED, 32}},  {"b64", {UNSIGNED, 64}},      {"u8", {UNSIGNED, 8}},
      {"u16", {UNSIGNED, 16}},  {"u32", {UNSIGNED, 32}},      {"u64", {UNSIGNED, 64}},
      {"s8", {SIGNED, 8}},      {"s16", {SIGNED, 16}},        {"s32", {SIGNED, 32}},
      {"s64", {SIGNED, 64}},    {"u16x2", {UNSIGNED, 16, 2}}, {"s16x2", {SIGNED, 16, 2}},
      {"e4m3", {E4M3, 8}},      {"e5m2", {E5M2, 8}},          {"e4m3x2", {E4M3, 8, 2}},
      {"e5m2x2", {E5M2, 8, 2}}, {"f16", {F16, 16}},           {"f16x2", {F16, 16, 2}},
      {"bf16", {BF16, 16}},     {"bf16x2", {BF16, 16, 2}},    {"tf32", {TF32, 32}},
      {"f32", {F32, 32}},       {"f32x2", {F32, 32, 2}},      {"f64", {F64, 64}}};
  auto found = TYPES.find(name);
  return found == TYPES.end() ? std::nullopt : std::optional(found->second);
}

inline float as_float(u64 bits) { return std::bit_cast<float>(u32(bits)); }
inline u32 bits_of(float x) { return std::bit_cast<u32>(x); }

inline double from_e4m3(u64 bits) {
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  double size = exponent ? std::ldexp(8 + fraction, exponent - 10) : std::ldexp(fraction, -9);
  return bits & 128 ? -size : size;
}

inline double decoded(Kind kind, u64 bits) {
  switch (kind) {
    case Kind::E4M3:
      return from_e4m3(bits);
    case Kind::E5M2:
      return float(std::bit_cast<_Float16>(u16(bits << 8)));
    case Kind::F16:
      return float(std::bit_cast<_Float16>(u16(bits)));
    case Kind::BF16:
      return as_float(bits << 16);
    case Kind::TF32:
      return as_float(bits & 0xffffe000);
    case Kind::F32:
      return as_float(bits);
    default:
      return std::bit_cast<double>(bits);
  }
}

inline double to_whole(double x, Rounding rounding) {
  switch (rounding) {
    case Rounding::NEAREST_AWAY:
      return std::round(x);
    case Rounding::TO_ZERO:
      return std::trunc(x);
    case Rounding::DOWN:
      return std::floor(x);
    case Rounding::UP:
      return std::ceil(x);
    default:
      return std::nearbyint(x);
  }
}

struct FloatFormat {
  int exponent_bits, fraction_bits;
  bool has_infinity = true;

  u64 encode(double x, Rounding rounding, bool saturates) const {
    u64 sign = u64(std::signbit(x)) << (exponent_bits + fraction_bits);
    u64 nan = low_bits(~0ull, exponent_bits + fraction_bits);
    u64 infinity = has_infinity ? low_bits(~0ull, exponent_bits) << fraction_bits : nan;
    u64 largest = infinity - 1;
    if (std::isnan(x)) return nan;
    if (std::isinf(x)) return sign | (saturates ? largest : infinity);
    int bias = (1 << (exponent_bits - 1)) - 1;
    int exponent = x == 0 ? 1 - bias : std::max(std::ilogb(x), 1 - bias);
    // The significand's leading one adds to the exponent, and so does a carry from rounding.
    u64 significand = std::fabs(to_whole(std::ldexp(x, fraction_bits - exponent), rounding));
    u64 size = (u64(exponent + bias - 1) << fraction_bits) + significand;
    if (size <= largest) return sign | size;
    bool inwards =
        rounding == Rounding::TO_ZERO || rounding == (sign ? Rounding::UP : Rounding::DOWN);
    return sign | (saturates || inwards ? largest : infinity);
  }
};

inline u64 encoded(Kind kind, double x, Rounding rounding = {}, bool saturates = false) {
  switch (kind) {
    case Kind::E4M3:
      return FloatFormat{4, 3, false}.encode(x, rounding, saturates);
    case Kind::E5M2:
      return FloatFormat{5, 2}.encode(x, rounding, saturates);
    case Kind::F16:
      return FloatFormat{5, 10}.encode(x, rounding, saturates);
    case Kind::BF16:
      return FloatFormat{8, 7}.encode(x, rounding, saturates);
    case Kind::TF32:
      return FloatFormat{8, 10}.encode(x, rounding, saturates) << 13;
    case Kind::F32:
      if (rounding == Rounding::NEAREST_EVEN && !std::isnan(x)) return bits_of(float(x));
      return FloatFormat{8, 23}.encode(x, rounding, saturates);
    default:
      return std::bit_cast<u64>(x);
  }
}

// What `.ftz` does: a number that is subnormal in float32 becomes zero.
inline double flushed(double x) { return std::fabs(x) < 0x1p-126 ? std::copysign(0.0, x) : x; }

}  // namespace simulator
