// What a kernel's names stand for: registers, constants, variables and parameters.
#pragma once

#include <span>

#include "memory.h"
#include "text.h"
#include "warp.h"

namespace simulator {

// The first registers of every kernel. The scheduler fills them, in this order.
constexpr const char* SPECIAL_REGISTERS[] = {"%tid.x",    "%laneid",  "%warpid",   "%ctaid.x",
                                             "%ctaid.y",  "%ctaid.z", "%nctaid.x", "%nctaid.y",
                                             "%nctaid.z", "%ntid.x"};

struct Operand {
  std::string text;
  // Several for `{a, b}` and `a|b`. For `[base + offset, {x, y}]`, the base and the coordinates.
  std::vector<Register> registers;
  i64 offset = 0;
  bool negated = false;
};

struct Address {
  Register base;
  i64 offset;

  Address(const Operand& operand) : base(operand.registers.at(0)), offset(operand.offset) {}
  u64 in(Thread thread) const { return thread[base] + offset; }
};

class Names {
 public:
  int register_count = 0, local_bytes = 0;
  std::map<u64, Register> constants;
  std::vector<std::span<u8>> parameters;
  std::vector<int> scopes{0};  // the braces that are open, by number

  Names() {
    for (const char* name : SPECIAL_REGISTERS) registers_[{0, name}] = register_count++;
    registers_[{0, "_"}] = register_count++;
  }

  void open_scope() { scopes.push_back(++scope_count_); }
  void close_scope() { scopes.pop_back(); }
  u64 parameters_start() const { return reinterpret_cast<u64>(parameter_bytes_); }
  Register discarded() { return lookup("_"); }

  // Such as the tables of CUDA's mathematical functions.
  bool is_in_an_array(u64 address) const {
    return std::ranges::any_of(
        arrays_, [&](auto& bytes) { return address - u64(bytes.data()) < bytes.size(); });
  }

  Register constant(u64 value) {
    auto [entry, is_new] = constants.try_emplace(value, register_count);
    register_count += is_new;
    return entry->second;
  }

  // As in `.param .u64 name` or `.param .align 64 .b8 name[128]`.
  void add_parameter(const std::string& declaration) {
    std::string name = last_word(declaration);
    size_t bracket = name.find('[');
    int size = bracket != name.npos
                   ? std::stoi(name.substr(bracket + 1))
                   : std::stoi(declaration.substr(declaration.find_first_of("123456789"))) / 8;
    size_t start = (parameters_size_ + size - 1) / size * size;
    parameters_size_ = start + size;
    if (parameters_size_ > sizeof parameter_bytes_)
      throw Fault("more than 4,096 bytes of parameters");
    parameters.emplace_back(parameter_bytes_ + start, size);
    variables_[name.substr(0, bracket)] = parameters_start() + start;
  }

  void declare(const std::string& declaration) {
    if (declaration.starts_with(".reg") || declaration.starts_with(".param")) {
      if (contains(declaration, "<")) return;  // a numbered family, whose members `lookup` makes
      for (auto& part : split(declaration, ','))
        registers_[{scopes.back(), last_word(part)}] = register_count++;
    } else if (contains(declaration, "[")) {
      declare_array(declaration);
    }
  }

  Operand operand(const std::string& text) {
    Operand found{.text = text, .registers = {}, .negated = text[0] == '!'};
    std::string rest = trimmed(text.substr(found.negated));
    if (rest[0] == '[') {
      auto parts = split(without_brackets(rest), ','), terms = split(parts[0], '+');
      found.registers = {lookup(terms[0])};
      for (size_t i = 1; i < terms.size(); i++) found.offset += std::stoll(terms[i], nullptr, 0);
      if (parts.size() > 1) {
        for (Register r : operand(parts[1]).registers) found.registers.push_back(r);
      }
      return found;
    }
    bool is_list = rest[0] == '{' || rest[0] == '(';
    for (auto& name : is_list ? split(without_brackets(rest), ',') : split(rest, '|'))
      found.registers.push_back(lookup(name));
    return found;
  }

 private:
  static u64 literal(const std::string& text) {
    for (const char* hex_float : {"0f", "0F", "0d", "0D"}) {
      if (text.starts_with(hex_float)) return std::stoull(text.substr(2), nullptr, 16);
    }
    if (contains(text, ".")) return bits_of(std::stof(text));
    return text[0] == '-' ? std::stoll(text, nullptr, 0) : std::stoull(text, nullptr, 0);
  }

  Register lookup(const std::string& name) {
    if (std::isdigit(name[0]) || name[0] == '-') return constant(literal(name));
    for (auto scope = scopes.rbegin(); scope != scopes.rend(); scope++) {
      if (auto found = registers_.find({*scope, name}); found != registers_.end())
        return found->second;
    }
    auto terms = split(name, '+');
    if (auto found = variables_.find(terms[0]); found != variables_.end()) {
      return constant(found->second + (terms.size() > 1 ? std::stoll(terms[1]) : 0));
    }
    if (name[0] != '%' || !std::isdigit(name.back()) || name.starts_with("%clock"))
      throw Lacking("the name " + name);
    return registers_[{0, name}] = register_count++;
  }

  void declare_array(const std::string& declaration) {
    size_t bracket = declaration.find('[');
    u64& address = variables_[last_word(declaration.substr(0, bracket))];
    int size = std::atoi(declaration.c_str() + bracket + 1);
    if (contains(declaration, ".shared")) {
      address = SharedMemory::START;  // Triton has one array there
    } else if (contains(declaration, ".local")) {
      address = local_bytes;
      local_bytes += (size + 15) / 16 * 16;
    } else {
      std::vector<u8>& bytes = arrays_.emplace_back();
      if (size_t brace = declaration.find('{'); brace != declaration.npos) {
        for (auto& byte : split(without_brackets(declaration.substr(brace)), ','))
          bytes.push_back(std::stoi(byte));
      }
      bytes.resize(size + 1);
      address = reinterpret_cast<u64>(bytes.data());
    }
  }

  std::map<std::pair<int, std::string>, Register> registers_;  // by scope and name
  std::map<std::string, u64> variables_;                       // their addresses
  std::deque<std::vector<u8>> arrays_;
  alignas(128) u8 parameter_bytes_[4096];
  size_t parameters_size_ = 0;
  int scope_count_ = 0;
};

}  // namespace simulator
