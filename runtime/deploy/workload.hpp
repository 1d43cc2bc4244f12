#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

// A workload file as plain data, before any template gives its names a meaning.
// docs/formats.md is the format.
namespace warpfit::core {

inline constexpr size_t kMaxWorkloadBytes = size_t{4} << 20;
inline constexpr size_t kMaxWorkloadLineBytes = 4096;

/// Both ends belong to it.
struct Range {
  int64_t low;
  int64_t high;

  bool operator==(const Range&) const = default;
};

/// One line: `my_kernel.prefill = { rows = [1, 8192], COLS = 2560, Elem = "bf16" }`.
struct Entry {
  using Value = std::variant<int64_t, double, std::string, Range>;

  std::string name;  ///< The template's.
  std::string label;
  std::vector<std::pair<std::string, Value>> values;
  std::string place;  ///< "work.toml:12", for messages.

  [[nodiscard]] std::string line() const;
};

/// In the order of the text. These throw WF_ERROR_ARGUMENT with the file and line.
std::vector<Entry> parse_workload(std::string_view text, const std::string& origin);
std::vector<Entry> read_workload(const std::filesystem::path& path);

}  // namespace warpfit::core
