// Moves, loads, stores and atomics.
#pragma once

#include "../instruction.h"

namespace simulator {

// With a list on either side, it packs or unpacks.
inline Action move_bits(Instruction& instruction) {
  auto to = instruction.operands.at(0).registers, from = instruction.operands.at(1).registers;
  if (to.size() == 1 && from.size() == 1) {
    if (instruction.type().kind == Kind::PREDICATE)
      return computes(instruction, [](u64 x) { return x != 0; });
    return computes(instruction, [](u64 x) { return x; });
  }
  Type source{.bits = instruction.type().bits / int(from.size())};
  Type target{.bits = instruction.type().bits / int(to.size())};
  return for_each_thread([=](Thread t) {
    u64 whole = 0;
    for (size_t i = 0; i < from.size(); i++) whole |= source.part(t[from[i]], 0) << i * source.bits;
    for (size_t i = 0; i < to.size(); i++) t[to[i]] = target.part(whole, i);
  });
}

inline Action convert_address(Instruction& instruction) {
  bool from_generic = instruction.has("to");
  if (instruction.has("param")) {  // such an address may have been cut to 32 bits
    u64 start = instruction.names.parameters_start();
    return computes(instruction, [=](u64 x) { return start + u32(x - start); });
  }
  if (instruction.has("global")) return computes(instruction, [](u64 x) { return x; });
  if (!instruction.is_in_shared_memory()) throw Lacking("generic addresses of this memory");
  u64 start = shared_memory.generic_start();
  return computes(instruction, [=](u64 x) { return from_generic ? x - start : start + u32(x); });
}

// The memory that a load or a store names.
class Space {
 public:
  explicit Space(Instruction& instruction)
      : names_(instruction.names),
        is_parameter_(!instruction.starting_with("param").empty()),
        is_read_only_(instruction.has("const") || instruction.has("nc")),
        is_local_(instruction.has("local")),
        is_shared_(instruction.is_in_shared_memory()),
        is_global_(instruction.has("global")) {}

  const u8* read(Thread t, u64 address, int size) const {
    if (is_parameter_ || (is_read_only_ && names_.is_in_an_array(address)))
      return reinterpret_cast<u8*>(address);
    if (is_local_) return local(t, address, size);
    if (auto at = in_shared(address)) return shared_memory.read(*at, size, t.warp.id);
    return global_memory.read(address, size, size, t.id());
  }

  void write(Thread t, u64 address, const u8* value, int size) const {
    if (is_local_) {
      std::memcpy(local(t, address, size), value, size);
    } else if (auto at = in_shared(address)) {
      shared_memory.write(*at, value, size, t.warp.id);
    } else {
      global_memory.write(address, value, size, t.id());
    }
  }

 private:
  static u8* local(Thread t, u32 address, int size) {
    size_t each = t.warp.local.size() / WARP_SIZE;
    if (u64(address) + size > each) throw Fault("a local address out of range");
    return &t.warp.local[t.lane * each + address];
  }

  std::optional<u32> in_shared(u64 address) const {
    if (is_shared_) return address;
    if (!is_global_ && shared_memory.holds(address)) return address - shared_memory.generic_start();
    return std::nullopt;
  }

  const Names& names_;
  bool is_parameter_, is_read_only_, is_local_, is_shared_, is_global_;
};

inline Action load(Instruction& instruction) {
  Space space(instruction);
  Address address = instruction.operands.at(1);
  auto targets = instruction.operands[0].registers;
  Type type = instruction.type();
  return for_each_thread([=, size = type.bytes()](Thread t) {
    const u8* bytes = space.read(t, address.in(t), size * targets.size());
    for (size_t i = 0; i < targets.size(); i++) {
      u64 value = 0;
      std::memcpy(&value, bytes + i * size, size);
      t[targets[i]] = type.is_signed() ? type.extended(value) : value;
    }
  });
}

inline Action store(Instruction& instruction) {
  // An argument of a call is kept in a register.
  if (!instruction.starting_with("param").empty())
    return computes(instruction, [](u64 x) { return x; });
  Space space(instruction);
  Address address = instruction.operands.at(0);
  auto sources = instruction.operands.at(1).registers;
  return for_each_thread([=, size = instruction.type().bytes()](Thread t) {
    u8 bytes[64];
    for (size_t i = 0; i < sources.size(); i++) std::memcpy(bytes + i * size, &t[sources[i]], size);
    space.write(t, address.in(t), bytes, size * sources.size());
  });
}

inline std::function<u64(u64, u64)> atomic_operation(Instruction& instruction) {
  Type type = instruction.type();
  Kind kind = type.kind;
  if (instruction.has("exch")) return [](u64, u64 y) { return y; };
  if (instruction.has("or")) return std::bit_or<u64>();
  if (instruction.has("min")) return [=](u64 x, u64 y) { return type.is_less(x, y) ? x : y; };
  if (instruction.has("max")) return [=](u64 x, u64 y) { return type.is_less(x, y) ? y : x; };
  if (!instruction.has("add")) throw Lacking("this atomic operation");
  if (!type.is_float()) return std::plus<u64>();
  if (kind != Kind::F32)
    return [=](u64 x, u64 y) { return encoded(kind, decoded(kind, x) + decoded(kind, y)); };
  return [=](u64 x, u64 y) {
    return encoded(kind, flushed(flushed(as_float(x)) + flushed(as_float(y))));
  };
}

// `atom` returns what was there before, and `red` does not.
inline Action atomic(Instruction& instruction) {
  if (!instruction.has("global")) throw Lacking("atomics outside global memory");
  bool returns = instruction.opcode == "atom";
  Address address = instruction.operands.at(returns);
  auto sources = instruction.operands.at(returns + 1).registers,
       targets = instruction.operands[0].registers;
  auto operation = atomic_operation(instruction);
  return for_each_thread([=, type = instruction.type()](Thread t) {
    u8* place = global_memory.bounded(address.in(t), type.bytes() * sources.size());
    for (size_t i = 0; i < sources.size(); i++, place += type.bytes()) {
      u64 before = 0, after = 0;
      std::memcpy(&before, place, type.bytes());
      for (int n = 0; n < type.parts; n++)
        after |= operation(type.part(before, n), type.part(t[sources[i]], n)) << n * type.bits;
      std::memcpy(place, &after, type.bytes());
      if (returns) t[targets[i]] = before;
    }
  });
}

}  // namespace simulator
