#pragma once

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

#include "runtime/dispatch/runtime.hpp"

namespace warpfit::core {

inline constexpr size_t kMaxWorkloadVariants = 65536;

struct PrewarmRequest {
  std::filesystem::path workload;
  std::filesystem::path bundle;
  std::vector<const Blueprint*> templates;  ///< Looked for before the built-in ones.
  std::vector<std::string> archs;           ///< If there are any, `device` is not opened.
  wf_device device;
  /// Called on the caller's thread. What it throws ends the work.
  std::function<void(const char* stage, size_t done, size_t total)> progress;
  /// If set, it gives each target's lines, and `workload` is not read.
  std::function<std::vector<Entry>(const Target&)> lines{};
};

/// Compiles and tunes all that a workload asks for, and writes what a frozen process will need of
/// it. Every step goes through the runtime's cache, so a second run does only what is left.
void prewarm(Runtime& runtime, const PrewarmRequest& request);

}  // namespace warpfit::core
