#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/layer.hpp"

namespace warpfit::cache {

/// A cache folder: one file a record. It keeps no state in memory, so any number of threads and
/// processes may use, move or delete the folder. Every failure throws Error.
class Folder : public Layer {
 public:
  explicit Folder(const std::filesystem::path& root);

  /// Refuses a folder that anyone may write to, since what it holds gets executed.
  void check_trust() const;
  /// Refuses a folder that holds only other things, since its path is then a mistake.
  void check_is_cache() const;
  /// Creates what is missing, private to this user.
  void prepare() const;
  /// Proves that the folder can be written.
  void probe() const;

  [[nodiscard]] std::filesystem::path lock_file() const;
  [[nodiscard]] std::vector<RecordId> ids() const override;
  [[nodiscard]] std::vector<RecordId> ids_under(uint64_t high) const override;
  [[nodiscard]] std::vector<Artifact> legacy_artifacts(std::string_view prefix) const override;

  /// Files `bytes` under `id`, or returns the sound record that was there first.
  [[nodiscard]] std::optional<Record> publish(RecordId id, std::string_view bytes) const;
  /// Notes that `id` was used just now, if the folder can be written.
  void touch(RecordId id) const;

  /// Counts a new record of `bytes`, and evicts if the folder is then over `max_bytes`.
  void charge(uint64_t bytes, uint64_t max_bytes) const;
  /// Removes the least recently used records until at most `max_bytes` are left, and abandoned
  /// drafts. Each record counts as whole 4 KiB blocks. Records of a newer format stay.
  void evict(uint64_t max_bytes) const;
  void remove(RecordId id) const;
  void remove_damaged() const;

 private:
  [[nodiscard]] std::optional<std::string> read(RecordId id) const override;
  [[nodiscard]] std::string locate(RecordId id) const override;

  std::filesystem::path root_;
};

}  // namespace warpfit::cache
