// The two ways in which a launch fails.
#pragma once

#include <stdexcept>
#include <string>

namespace simulator {

// The kernel did something that is wrong on a GPU.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The kernel may be right, but the simulator cannot tell.
struct Lacking : std::runtime_error {
  explicit Lacking(const std::string& what) : std::runtime_error("the simulator lacks " + what) {}
};

}  // namespace simulator
