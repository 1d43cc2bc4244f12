#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/record.hpp"

namespace warpfit::cache {

/// A record, and the bytes it was read from, which may hold fields that this release ignores.
struct Stored {
  Record record;
  std::string bytes;
};

/// A place that records are read from: a bundle or a cache folder. Safe to share between threads.
class Layer {
 public:
  virtual ~Layer() = default;

  /// What is filed here, in order, readable or not.
  [[nodiscard]] virtual std::vector<RecordId> ids() const = 0;
  /// Those of `ids()` whose keys have this upper half.
  [[nodiscard]] virtual std::vector<RecordId> ids_under(uint64_t high) const = 0;
  /// The artifacts that lie here as plain files, and whose names start with `prefix`.
  [[nodiscard]] virtual std::vector<Artifact> legacy_artifacts(std::string_view prefix) const = 0;

  /// Throws Damaged, NewerFormat or, if the record cannot be read at all, Error.
  [[nodiscard]] std::optional<Stored> find(RecordId id) const;

 private:
  [[nodiscard]] virtual std::optional<std::string> read(RecordId id) const = 0;
  /// Where `id` is, for a message.
  [[nodiscard]] virtual std::string locate(RecordId id) const = 0;
};

/// Opens the bundle or cache folder at `path`, or throws Error.
[[nodiscard]] std::unique_ptr<Layer> open_layer(const std::filesystem::path& path);

}  // namespace warpfit::cache
