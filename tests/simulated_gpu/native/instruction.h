// An instruction as it is written. The files in instructions/ turn each into an Action.
#pragma once

#include <functional>
#include <set>

#include "names.h"

namespace simulator {

using Action = std::function<void(Threads)>;

// As in `fma.rn.f32 d, a, b, c`: an opcode, modifiers and types, and operands.
class Instruction {
 public:
  std::string opcode;
  std::vector<Type> types;
  std::vector<Operand> operands;
  Names& names;

  Instruction(const std::string& name, const std::vector<std::string>& arguments, Names& names)
      : names(names) {
    auto words = split(name, '.');
    opcode = words[0];
    for (auto& word : std::span(words).subspan(1)) {
      if (auto type = type_named(word)) {
        types.push_back(*type);
      } else {
        modifiers_[word] = is_hint(word);
      }
    }
    for (auto& argument : arguments) operands.push_back(names.operand(argument));
  }

  Type type() const { return types.at(0); }

  // An operand that is left out reads as zero.
  Register operator[](size_t n) {
    return n < operands.size() ? operands[n].registers.at(0) : names.constant(0);
  }

  // The `p` of a destination `d|p`.
  Register second_result() {
    return operands[0].registers.size() > 1 ? operands[0].registers[1] : names.discarded();
  }

  // Asking about a modifier counts as understanding it.
  bool has(const std::string& modifier) {
    auto found = modifiers_.find(modifier);
    return found != modifiers_.end() && (found->second = true);
  }

  // The first of these modifiers that it has, or else an empty string.
  std::string which(std::initializer_list<const char*> choices) {
    for (const char* choice : choices) {
      if (has(choice)) return choice;
    }
    return "";
  }

  std::string starting_with(const std::string& prefix) {
    for (auto& [modifier, understood] : modifiers_) {
      if (modifier.starts_with(prefix) && has(modifier)) return modifier;
    }
    return "";
  }

  bool is_in_shared_memory() { return !starting_with("shared").empty(); }

  Rounding rounding() {
    if (has("rz") || has("rzi")) return Rounding::TO_ZERO;
    if (has("rm") || has("rmi")) return Rounding::DOWN;
    if (has("rp") || has("rpi")) return Rounding::UP;
    return has("rna") ? Rounding::NEAREST_AWAY : Rounding::NEAREST_EVEN;
  }

  // A modifier that nobody asked about might change the meaning.
  void require_understood() const {
    for (auto& [modifier, understood] : modifiers_) {
      if (!understood) throw Lacking("the modifier ." + modifier);
    }
  }

 private:
  // Defaults, and what changes only speed, accuracy, or an order that is always kept here.
  static bool is_hint(const std::string& modifier) {
    static const std::set<std::string> HINTS = {
        "rn",      "approx",  "full",    "sync",     "aligned", "cta", "gpu", "sys", "relaxed",
        "acquire", "release", "acq_rel", "volatile", "ca",      "cg",  "cs",  "wb",  "wt",
        "noftz",   "v2",      "v4",      "v8",       "x1",      "x2",  "x4"};
    return HINTS.contains(modifier) || modifier.starts_with("L1::") || modifier.starts_with("L2::");
  }

  std::map<std::string, bool> modifiers_;  // whether each is understood
};

inline void do_nothing(Threads) {}

template <class Body>
Action for_each_thread(Body body) {
  return [body](Threads threads) {
    for (Thread thread : threads) body(thread);
  };
}

// The first operand becomes a function of as many of the next ones as the function takes.
template <class Function>
Action computes(Instruction& instruction, Function f) {
  Register d = instruction[0], a = instruction[1], b = instruction[2], c = instruction[3],
           e = instruction[4];
  return for_each_thread([=](Thread t) {
    if constexpr (std::is_invocable_v<Function, u64>) {
      t[d] = f(t[a]);
    } else if constexpr (std::is_invocable_v<Function, u64, u64>) {
      t[d] = f(t[a], t[b]);
    } else if constexpr (std::is_invocable_v<Function, u64, u64, u64>) {
      t[d] = f(t[a], t[b], t[c]);
    } else {
      t[d] = f(t[a], t[b], t[c], t[e]);
    }
  });
}

}  // namespace simulator
