#pragma once

#include <atomic>
#include <filesystem>
#include <functional>
#include <optional>

#include "runtime/deploy/workload.hpp"
#include "runtime/spec/call.hpp"
#include "runtime/support/log.hpp"

namespace warpfit::core {

/// Adds the variants that a run uses to a workload file, which other processes may be adding to.
/// It only appends, so a person's edits and comments stay.
class Recorder {
 public:
  /// With an empty path it records nothing.
  Recorder(std::filesystem::path path, Log log) : path_(std::move(path)), log_(std::move(log)) {}

  /// Adds a line unless one covers this call. Trouble with the file is one warning.
  void note(const Declaration& declaration, const Call& call);
  /// Adds this line unless one has its name and label.
  void note(const Entry& entry);

 private:
  /// Given the file's lines, returns the one to add, if any.
  using Choice = std::function<std::optional<Entry>(const std::vector<Entry>&)>;

  void try_to_append(const Choice& choose);
  void append(const Choice& choose) const;

  std::filesystem::path path_;
  Log log_;
  std::atomic_flag warned_;
};

}  // namespace warpfit::core
