// The GPUs that can be simulated. The variable SIMULATED_GPU holds a compute capability, as in 86.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace simulator {

struct Device {
  int capability, processors;
  int shared_bytes;  // the most that one program may use

  int major() const { return capability / 10; }
  int minor() const { return capability % 10; }
};

constexpr Device DEVICES[] = {
    {75, 40, 64 * 1024},    // T4
    {80, 108, 163 * 1024},  // A100
    {86, 82, 99 * 1024},    // RTX 3090
    {89, 128, 99 * 1024},   // RTX 4090
    {90, 132, 227 * 1024},  // H100
    {120, 170, 99 * 1024},  // RTX 5090
};
constexpr int WARP_SIZE = 32, MOST_THREADS = 1024, REGISTERS = 65536, DRIVER_VERSION = 13020;
constexpr unsigned LARGEST_GRID[] = {0x7fffffff, 65535, 65535};

inline const Device& device() {
  const char* wanted = std::getenv("SIMULATED_GPU");
  for (const Device& known : DEVICES) {
    if (wanted && known.capability == std::atoi(wanted)) return known;
  }
  std::fputs("SIMULATED_GPU must be one of the compute capabilities in device.h\n", stderr);
  std::abort();
}

}  // namespace simulator
