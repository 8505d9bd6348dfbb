// Arithmetic on floats, and conversions. What a GPU approximates is rounded correctly here.
#pragma once

#include "../instruction.h"

namespace simulator {

// How an exact number becomes an instruction's result.
struct FloatResult {
  Kind kind;
  Rounding rounding;
  bool to_unit_interval, to_finite, to_positive;

  explicit FloatResult(Instruction& instruction)
      : kind(instruction.type().kind),
        rounding(instruction.rounding()),
        to_unit_interval(instruction.has("sat")),
        to_finite(instruction.has("satfinite")),
        to_positive(instruction.has("relu")) {}

  u64 operator()(double x) const {
    if (to_unit_interval) x = std::fmin(std::fmax(x, 0), 1);
    return encoded(kind, to_positive && x < 0 ? 0 : x, rounding, to_finite);
  }
};

using FloatFunction = double (*)(double, double, double);

inline FloatFunction float_function(const std::string& opcode) {
  using D = double;
  static const std::map<std::string, FloatFunction> FUNCTIONS = {
      {"add", [](D x, D y, D) { return x + y; }},
      {"sub", [](D x, D y, D) { return x - y; }},
      {"mul", [](D x, D y, D) { return x * y; }},
      {"div", [](D x, D y, D) { return x / y; }},
      {"fma", [](D x, D y, D z) { return std::fma(x, y, z); }},
      {"mad", [](D x, D y, D z) { return std::fma(x, y, z); }},
      {"min", [](D x, D y, D z) { return std::fmin(std::fmin(x, y), z); }},
      {"max", [](D x, D y, D z) { return std::fmax(std::fmax(x, y), z); }},
      {"copysign", [](D x, D y, D) { return std::copysign(y, x); }},
      {"neg", [](D x, D, D) { return -x; }},
      {"abs", [](D x, D, D) { return std::fabs(x); }},
      {"rcp", [](D x, D, D) { return 1 / x; }},
      {"sqrt", [](D x, D, D) { return std::sqrt(x); }},
      {"rsqrt", [](D x, D, D) { return 1 / std::sqrt(x); }},
      {"ex2", [](D x, D, D) { return std::exp2(x); }},
      {"lg2", [](D x, D, D) { return std::log2(x); }},
      {"sin", [](D x, D, D) { return std::sin(x); }},
      {"cos", [](D x, D, D) { return std::cos(x); }},
      {"tanh", [](D x, D, D) { return std::tanh(x); }}};
  auto found = FUNCTIONS.find(opcode);
  if (found == FUNCTIONS.end()) throw Lacking("this instruction");
  return found->second;
}

// Most of a kernel's instructions are these, so they skip the way through double.
inline Action plain_float32(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode == "add")
    return computes(instruction, [](u64 x, u64 y) { return bits_of(as_float(x) + as_float(y)); });
  if (opcode == "sub")
    return computes(instruction, [](u64 x, u64 y) { return bits_of(as_float(x) - as_float(y)); });
  if (opcode == "mul")
    return computes(instruction, [](u64 x, u64 y) { return bits_of(as_float(x) * as_float(y)); });
  if (opcode != "fma") return nullptr;
  return computes(instruction, [](u64 x, u64 y, u64 z) {
    return bits_of(std::fma(as_float(x), as_float(y), as_float(z)));
  });
}

// As in `fma.f32.f16`, from sm_100 on. The last operand is float32, and the others are halves.
inline Action mixed_precision(Instruction& instruction) {
  const std::string& opcode = instruction.opcode;
  if (opcode != "add" && opcode != "sub" && opcode != "fma")
    throw Lacking("this instruction on mixed types");
  FloatResult result(instruction);
  FloatFunction function = float_function(opcode);
  Kind half = instruction.types[1].kind;
  return computes(instruction, [=, is_fma = opcode == "fma"](u64 a, u64 b, u64 c) {
    return result(function(decoded(half, a), is_fma ? decoded(half, b) : as_float(b), as_float(c)));
  });
}

inline Action float_arithmetic(Instruction& instruction) {
  if (instruction.types.size() > 1) return mixed_precision(instruction);
  Type type = instruction.type();
  FloatResult result(instruction);
  bool flushes = instruction.has("ftz") && type.kind != Kind::F64,
       spreads_nan = instruction.has("NaN");
  bool is_plain = result.rounding == Rounding::NEAREST_EVEN && !result.to_unit_interval && !flushes;
  if (type.kind == Kind::F32 && type.parts == 1 && is_plain) {
    if (Action action = plain_float32(instruction)) return action;
  }
  if (flushes && type.kind == Kind::F16) throw Lacking("flushing of float16");
  FloatFunction function = float_function(instruction.opcode);
  return computes(instruction, [=, count = instruction.operands.size() - 1](u64 a, u64 b, u64 c) {
    u64 packed = 0;
    for (int n = 0; n < type.parts; n++) {
      auto flush = [&](double x) { return flushes ? flushed(x) : x; };
      auto number = [&](u64 bits) { return flush(decoded(type.kind, type.part(bits, n))); };
      double x = number(a), y = count > 1 ? number(b) : x, z = count > 2 ? number(c) : y;
      bool is_nan = spreads_nan && (std::isnan(x) || std::isnan(y) || std::isnan(z));
      packed |= result(is_nan ? NAN : flush(function(x, y, z))) << n * type.bits;
    }
    return packed;
  });
}

inline u64 saturated_integer(Type type, double x) {
  int value_bits = type.bits - type.is_signed();
  double limit = std::ldexp(1, value_bits);
  if (std::isnan(x)) return type.bits == 64 ? 1ull << 63 : 0;
  if (x >= limit) return low_bits(~0ull, value_bits);
  return type.is_signed() ? u64(i64(std::fmax(x, -limit))) : u64(std::fmax(x, 0));
}

inline Action convert(Instruction& instruction) {
  Type to = instruction.type(), from = instruction.types.at(1);
  if (!to.is_float() && !from.is_float() && !instruction.has("sat")) {
    return computes(instruction, [=](u64 x) { return to.extended(from.extended(x)); });
  }
  FloatResult result(instruction);
  bool is_whole = !instruction.which({"rni", "rzi", "rmi", "rpi"}).empty();
  bool flushes = instruction.has("ftz") && from.kind == Kind::F32;
  auto one = [=](u64 bits) {
    bits = low_bits(bits, from.bits);
    double x = from.is_float()    ? decoded(from.kind, bits)
               : from.is_signed() ? double(from.extended(bits))
                                  : double(bits);
    if (flushes) x = flushed(x);
    if (is_whole) x = to_whole(x, result.rounding);
    return to.is_float() ? result(x) : saturated_integer(to, x);
  };
  if (to.parts == 1) return computes(instruction, one);
  if (from.parts == 1)
    return computes(instruction, [=](u64 x, u64 y) { return one(x) << to.bits | one(y); });
  return computes(instruction, [=](u64 x) { return one(x >> from.bits) << to.bits | one(x); });
}

}  // namespace simulator
