#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <vector>

#include "runtime/support/log.hpp"
#include "warpfit/warpfit.h"

namespace warpfit::core {

/// A runtime's options, with the environment standing in for those that were left out.
struct Settings {
  /// Throws WF_ERROR_ARGUMENT, naming the variable or field.
  explicit Settings(const wf_runtime_options& options);

  /// What one replica happens to have in its own folder must not set it apart from the others.
  [[nodiscard]] bool uses_only_bundles() const {
    return mode == WF_MODE_FROZEN && !bundles.empty();
  }

  wf_mode mode;
  bool emulate;
  bool keeps_lines;  ///< Never when frozen, since bundles have no such kernels.
  std::optional<double> tune_seconds;
  std::filesystem::path cache_folder;  ///< Empty if the user has no home.
  uint64_t cache_bytes;
  std::filesystem::path record;  ///< The workload to add to, or empty.
  std::vector<std::filesystem::path> bundles;
  std::vector<std::filesystem::path> nvrtc_folders;
  Log log;
  std::function<bool()> is_interrupted;
};

}  // namespace warpfit::core
