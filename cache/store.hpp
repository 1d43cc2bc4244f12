#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "cache/error.hpp"
#include "cache/key.hpp"
#include "cache/record.hpp"

namespace warpfit::cache {

inline constexpr uint64_t kDefaultMaxBytes = uint64_t{1} << 30;
/// A topic's programs are tried in turn, so those that no longer apply must not pile up.
inline constexpr size_t kMaxProgramsPerTopic = 32;

struct StoreOptions {
  std::vector<std::filesystem::path> layers;  ///< Read-only, searched first and in order.
  std::filesystem::path folder;               ///< Writable. Empty for none.
  std::function<void(const std::string&)> warn;
  uint64_t max_bytes = kDefaultMaxBytes;  ///< Past this the folder evicts.
};

/// Records by key: read-only layers, then one writable folder, then memory. Safe to share between
/// threads and processes. Trouble with the folder is a miss and one warning, never an exception.
class Store {
 public:
  /// Touches the writable folder only when it is first needed. Throws Error if a layer is
  /// missing, has a damaged header or index, is from a newer format, or is open to any writer.
  explicit Store(StoreOptions options);
  ~Store();

  [[nodiscard]] std::optional<Kernel> find_kernel(Key key);
  [[nodiscard]] std::optional<Winner> find_winner(Key key);

  /// The first record published under a key stands. Returns it, whoever published it.
  Kernel publish(Key key, Kernel kernel);
  Winner publish(Key key, Winner winner);

  /// For a kind that has one artifact to a name: any but kProgram.
  [[nodiscard]] std::optional<Artifact> find_artifact(const std::string& kind,
                                                      const std::string& name);
  Artifact publish(Artifact artifact);

  /// Those of every layer and of the folder, the latest first.
  [[nodiscard]] std::vector<Artifact> find_programs(const std::string& topic);
  /// Each is a record of its own, so writers never lose each other's, and merged caches keep all.
  /// The folder keeps the latest kMaxProgramsPerTopic.
  void add_program(const std::string& topic, std::string data);

  /// Keeps other threads and processes off `key` while the result lives. After `patience` the
  /// caller goes ahead without the lock, which only saves duplicate work: the result is null.
  [[nodiscard]] std::shared_ptr<void> lock(Key key, std::chrono::milliseconds patience);

  /// Why the folder cannot be written, or nothing if it can.
  [[nodiscard]] std::optional<std::string> folder_problem();

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace warpfit::cache
