#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace warpfit::core {

/// Of the embedded headers, those that are for every template.
inline constexpr std::string_view kLibraryFolder = "lib/";
inline constexpr std::string_view kTorchStandIn = "std/torch.cuh";

/// A template's own file, or one that it includes.
struct File {
  enum class Source : uint8_t { kOwn, kEmbedded, kPath, kCuda };

  [[nodiscard]] bool is_users() const { return source == Source::kOwn || source == Source::kPath; }

  Source source;
  std::string name;  ///< From the folder that it was looked for in. Empty for the template.
  std::filesystem::path location;  ///< The same however the file is reached. Empty if embedded.
  std::string text;
  /// As it was reached: from the template's folder, unless by way of an absolute path.
  std::filesystem::path path{};
};

/// Where includes are looked for. It is given its readers, and does no I/O of its own.
struct IncludePath {
  struct OnDisk {
    std::filesystem::path location;
    std::string text;
  };

  /// As nvcc would look, with the template's folder and the embedded files on its path.
  [[nodiscard]] std::optional<File> find(const File& includer, const std::string& name,
                                         bool is_quoted) const;

  /// What serves for a header of host code, if `name` is known to be one.
  [[nodiscard]] std::optional<File> stand_in_for_host(const std::string& name) const;

  /// Each returns nothing for a file that it lacks. `read_disk` may be empty.
  std::function<std::optional<std::string>(const std::string& name)> read_embedded;
  std::function<std::optional<OnDisk>(const std::filesystem::path& path)> read_disk{};

  std::filesystem::path own{};                ///< The template's folder, if it has one.
  std::vector<std::filesystem::path> user{};  ///< Those that are relative start at `own`.
  std::vector<std::filesystem::path> cuda{};
};

}  // namespace warpfit::core
