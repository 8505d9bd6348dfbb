// Which function gives each opcode its meaning.
#pragma once

#include "instructions/comparisons.h"
#include "instructions/control.h"
#include "instructions/copies.h"
#include "instructions/exchanges.h"
#include "instructions/floats.h"
#include "instructions/integers.h"
#include "instructions/matrices.h"
#include "instructions/transfers.h"

namespace simulator {

using Decoders = std::map<std::string, Action (*)(Instruction&)>;

inline const Decoders BY_EACH_THREAD = {{"ret", end_threads},
                                        {"exit", end_threads},
                                        {"trap", trap},
                                        {"mov", move_bits},
                                        {"cvta", convert_address},
                                        {"ld", load},
                                        {"st", store},
                                        {"atom", atomic},
                                        {"red", atomic},
                                        {"cp", copy},
                                        {"mbarrier", memory_barrier},
                                        {"setp", compare},
                                        {"set", compare},
                                        {"testp", classify},
                                        {"selp", select},
                                        {"cvt", convert}};

// A diverged warp comes together again before it runs one of these.
inline const Decoders BY_THE_WHOLE_WARP = {{"bar", barrier},
                                           {"barrier", barrier},
                                           {"elect", elect},
                                           {"shfl", shuffle},
                                           {"vote", vote},
                                           {"redux", reduce},
                                           {"ldmatrix", transfer_matrices},
                                           {"stmatrix", transfer_matrices},
                                           {"movmatrix", transpose_matrix},
                                           {"mma", multiply_in_warp},
                                           {"wgmma", multiply_in_warp_group}};

// These steer caches, timing and the order of writes, none of which is modelled.
inline const std::set<std::string> WITHOUT_EFFECT = {
    "fence", "membar", "prefetch", "createpolicy", "setmaxnreg", "griddepcontrol", "nanosleep"};

inline std::string opcode_of(const std::string& name) { return name.substr(0, name.find('.')); }

inline Action action_of(Instruction& instruction) {
  for (const Decoders* decoders : {&BY_EACH_THREAD, &BY_THE_WHOLE_WARP}) {
    if (auto found = decoders->find(instruction.opcode); found != decoders->end())
      return found->second(instruction);
  }
  if (instruction.types.empty()) throw Lacking("this instruction");
  return instruction.type().is_float() ? float_arithmetic(instruction)
                                       : integer_arithmetic(instruction);
}

// An instruction that cannot be decoded fails the launch that reaches it. If loading failed
// instead, the caller would take it for a kernel that does not fit the device, and try another.
inline Action decode(const std::string& name, const std::string& arguments, Names& names) {
  try {
    if (WITHOUT_EFFECT.contains(opcode_of(name))) return do_nothing;
    if (opcode_of(name) == "call") return call(arguments, names);
    Instruction instruction(name, split(arguments, ','), names);
    Action action = action_of(instruction);
    instruction.require_understood();
    return action;
  } catch (const Lacking& lacking) {
    return [lacking](Threads) { throw lacking; };
  } catch (const std::logic_error&) {  // such as an operand that is missing
    return [](Threads) { throw Lacking("this form of the instruction"); };
  }
}

}  // namespace simulator
