// Running a launch. Programs and warps take turns in a shuffled order, so that a kernel that
// counts on one order gives a wrong result.
#pragma once

#include <numeric>
#include <random>

#include "kernel.h"

namespace simulator {

struct LaunchShape {
  std::array<u32, 3> grid;
  int threads;
  u32 shared_bytes;
};

// Of a diverged warp's groups of lanes, the earliest that can go on without the others is next.
inline void choose_active_lanes(const Kernel& kernel, Warp& warp) {
  for (Thread t : Threads{warp, warp.active}) warp.resumes_at[t.lane] = warp.next;
  std::map<int, Lanes> groups;
  for (Thread t : Threads{warp, warp.alive}) groups[warp.resumes_at[t.lane]] |= 1u << t.lane;
  auto chosen = std::ranges::find_if(
      groups, [&](auto& group) { return !kernel.steps.at(group.first).needs_whole_warp; });
  std::tie(warp.next, warp.active) = *(chosen == groups.end() ? groups.begin() : chosen);
}

inline Lanes guarded_lanes(const Step& step, Warp& warp) {
  if (!step.guard) return warp.active;
  Lanes lanes = 0;
  for (Thread t : Threads{warp, warp.active})
    lanes |= Lanes((t[step.guard->registers[0]] & 1) != step.guard->negated) << t.lane;
  return lanes;
}

// Until the warp ends or has to wait.
inline void run_warp(const Kernel& kernel, Warp& warp) {
  for (warp.yields = false; warp.alive && !warp.at_barrier && !warp.yields;) {
    if (warp.active != warp.alive) choose_active_lanes(kernel, warp);
    const Step& step = kernel.steps.at(warp.next++);
    Threads threads{warp, guarded_lanes(step, warp)};
    if (!threads.lanes) continue;
    if (!step.jumps_to) {
      try {
        step.action(threads);
      } catch (const std::exception& error) {
        throw Fault(std::string(error.what()) + ", at `" + step.text + "`");
      }
    } else if (threads.lanes == warp.active) {
      warp.next = *step.jumps_to;
    } else {
      for (Thread t : threads) warp.resumes_at[t.lane] = *step.jumps_to;
      warp.active &= ~threads.lanes;
    }
  }
}

inline void start_warp(Warp& warp, const LaunchShape& shape, u64 program) {
  warp.next = 0;
  warp.active = warp.alive = ALL_LANES;
  warp.at_barrier = false;
  warp.open_copies.clear();
  warp.committed_copies.clear();
  auto [x, y, z] = shape.grid;
  for (Thread t : Threads{warp, ALL_LANES}) {
    u64 values[] = {u64(t.id()),
                    u64(t.lane),
                    u64(warp.id),
                    program % x,
                    program / x % y,
                    program / x / y,
                    x,
                    y,
                    z,
                    u64(shape.threads)};
    static_assert(std::size(values) == std::size(SPECIAL_REGISTERS));
    for (size_t r = 0; r < std::size(values); r++) t[r] = values[r];
  }
}

inline std::mt19937 shuffler(1);

inline void run_program(const Kernel& kernel, std::vector<Warp>& warps) {
  constexpr int MOST_TURNS_IN_A_PHASE = 1000;
  for (int turns = 0; std::ranges::any_of(warps, [](Warp& warp) { return warp.alive; });) {
    std::ranges::shuffle(warps, shuffler);
    for (Warp& warp : warps) run_warp(kernel, warp);
    if (std::ranges::all_of(warps, [](Warp& warp) { return !warp.alive || warp.at_barrier; })) {
      phase++;
      turns = 0;
      for (Warp& warp : warps) warp.at_barrier = false;
    } else if (++turns > MOST_TURNS_IN_A_PHASE) {
      throw Fault("a deadlock");
    }
  }
}

inline void check_limits(const Kernel& kernel, const LaunchShape& shape) {
  for (int dim = 0; dim < 3; dim++) {
    if (shape.grid[dim] > LARGEST_GRID[dim])
      throw Fault("an invalid launch: the grid is too large");
  }
  if (shape.threads > MOST_THREADS ||
      (kernel.required_threads && shape.threads != kernel.required_threads)) {
    throw Fault("an invalid launch: the wrong number of threads");
  }
  if (shape.shared_bytes > u32(device().shared_bytes))
    throw Fault("an invalid launch: too much shared memory");
}

inline void launch(Kernel& kernel, const LaunchShape& shape, void** arguments) {
  check_limits(kernel, shape);
  const Names& names = kernel.names;
  for (std::span<u8> parameter : names.parameters)
    std::memcpy(parameter.data(), *arguments++, parameter.size());
  std::vector<Warp> warps(shape.threads / WARP_SIZE);
  for (int id = 0; Warp& warp : warps) {
    warp.id = id++;
    warp.registers.resize(size_t(names.register_count) * WARP_SIZE);
    warp.local.resize(names.local_bytes * WARP_SIZE, POISON);
    for (auto [value, r] : names.constants)
      std::fill_n(&warp.registers[r * WARP_SIZE], WARP_SIZE, value);
  }
  std::vector<u32> programs(size_t(shape.grid[0]) * shape.grid[1] * shape.grid[2]);
  std::iota(programs.begin(), programs.end(), 0);
  std::ranges::shuffle(programs, shuffler);
  for (u32 program : programs) {
    running_program = program;
    phase++;
    shared_memory.reset(shape.shared_bytes);
    memory_barriers.clear();
    tensor_copies.clear();
    for (Warp& warp : warps) start_warp(warp, shape, program);
    run_program(kernel, warps);
  }
}

}  // namespace simulator
