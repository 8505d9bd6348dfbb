// Ending, waiting and failing. Branches are the scheduler's.
#pragma once

#include "../instruction.h"

namespace simulator {

inline Action end_threads(Instruction&) {
  return [](Threads threads) {
    threads.warp.alive &= ~threads.lanes;
    threads.warp.active &= ~threads.lanes;
  };
}

inline Action trap(Instruction&) {
  return [](Threads) { throw Fault("a trap"); };
}

inline Action barrier(Instruction& instruction) {
  if (instruction.has("warp")) return do_nothing;
  if (instruction.operands.size() > 1) throw Lacking("a barrier for some of the threads");
  return [](Threads threads) { threads.warp.at_barrier = true; };
}

// The one function that Triton calls reports a failed assertion. Its message comes first.
inline Action call(const std::string& arguments, Names& names) {
  if (!contains(arguments, "__assertfail")) throw Lacking("calls");
  Register message = names.operand(split(arguments, ',').back()).registers.at(0);
  return [=](Threads threads) {
    auto text = reinterpret_cast<const char*>(threads.first()[message]);
    throw Fault(std::string("device-side assert triggered: ") + text);
  };
}

}  // namespace simulator
