#pragma once

#include <sched.h>
#include <unistd.h>

#include <cstddef>
#include <cstdlib>
#include <functional>

#include "runtime/support/environment.hpp"

namespace warpfit::core {

/// How many threads warpfit may keep busy at once.
inline size_t usable_cores() {
  cpu_set_t allowed;
  const long cores = sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                         ? CPU_COUNT(&allowed)
                         : sysconf(_SC_NPROCESSORS_ONLN);
  // Launchers such as torchrun share out a machine's cores with OpenMP's variable.
  const long asked = std::strtol(environment("OMP_NUM_THREADS").value_or("").c_str(), nullptr, 10);
  return asked > 0 && asked < cores ? asked : cores;
}

/// Runs `work(i)` for each i below `count`, in order of i and on all usable cores. The calling
/// thread takes part, and calls `between()` before each of its turns. Once anything throws,
/// no more work starts.
void for_each_in_parallel(size_t count, const std::function<void(size_t)>& work,
                          const std::function<void()>& between);

/// Waits while `work` runs on a stack of `bytes`, or on as large a one as the process can have.
void run_on_stack(size_t bytes, const std::function<void()>& work);

}  // namespace warpfit::core
