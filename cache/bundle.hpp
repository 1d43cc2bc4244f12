#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <set>
#include <string>
#include <vector>

#include "cache/file.hpp"
#include "cache/layer.hpp"

namespace warpfit::cache {

/// Format 2 adds artifacts. A bundle that has none is written in format 1, for every release to
/// read.
inline constexpr uint32_t kBundleFormat = 2;
inline constexpr uint32_t kMaxBundleRecords = 1'000'000;

/// Many records in one read-only file. Opening it reads only the header and the index. It is read
/// rather than mapped, so that a file truncated while in use gives a miss and not SIGBUS.
class Bundle : public Layer {
 public:
  /// Throws Damaged, NewerFormat or, if the file cannot be read at all, Error.
  explicit Bundle(const std::filesystem::path& path);

  /// Writes the records `ids` to `path`, whole or not at all. `encoded` gives each one's bytes.
  static void write(const std::filesystem::path& path, const std::set<RecordId>& ids,
                    const std::function<std::string(RecordId)>& encoded);

  /// Throws Error if `write` would fail, or would destroy a file that is no bundle.
  static void check_writable(const std::filesystem::path& path);

  [[nodiscard]] std::vector<RecordId> ids() const override;
  [[nodiscard]] std::vector<RecordId> ids_under(uint64_t high) const override;
  [[nodiscard]] std::vector<Artifact> legacy_artifacts(std::string_view) const override {
    return {};
  }

 private:
  struct Slot {
    Key key;
    uint32_t kind;
    uint32_t size;
    uint64_t offset;

    [[nodiscard]] RecordId id() const { return {key, static_cast<Kind>(kind)}; }
  };

  [[nodiscard]] std::optional<std::string> read(RecordId id) const override;
  [[nodiscard]] std::string locate(RecordId id) const override;

  File file_;
  std::vector<Slot> index_;
};

}  // namespace warpfit::cache
