#pragma once

#include <atomic>
#include <cstdint>
#include <functional>

#include "cache/store.hpp"
#include "runtime/support/log.hpp"
#include "warpfit/warpfit.h"

namespace warpfit::core {

/// What wf_stats reports.
struct Counters {
  std::atomic<uint64_t> launches;
  std::atomic<uint64_t> compiles;
  std::atomic<uint64_t> tunes;
  std::atomic<uint64_t> disk_hits;
  std::atomic<uint64_t> graph_replays;
  std::atomic<uint64_t> graph_captures;
  std::atomic<double> compile_seconds;
  std::atomic<double> tune_seconds;
};

/// What every layer below dispatch shares within one runtime.
struct Services {
  wf_mode mode;
  bool keeps_lines;  ///< Whether kernels are compiled with line information.
  Log log;
  std::function<bool()> is_interrupted;  ///< Whether the host wants a search to end.
  cache::Store store;
  Counters counters;
};

}  // namespace warpfit::core
