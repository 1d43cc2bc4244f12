#include "runtime/spec/includes.hpp"

#include <algorithm>
#include <array>
#include <utility>

namespace warpfit::core {
namespace {

namespace fs = std::filesystem;

/// NVRTC has no standard library and takes no host code, so files of templates/std stand for these.
// clang-format off
constexpr auto kStandIns = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"cstdint", "cstdint"},     {"stdint.h", "cstdint"},
    {"cstddef", "cstddef"},     {"stddef.h", "cstddef"},
    {"climits", "climits"},     {"limits.h", "climits"},
    {"cfloat", "cfloat"},       {"float.h", "cfloat"},
    {"cmath", "cmath"},         {"math.h", "cmath"},
    {"cassert", "implicit"},    {"assert.h", "implicit"},
    {"cstdio", "implicit"},     {"stdio.h", "implicit"},
    {"cstdlib", "implicit"},    {"stdlib.h", "implicit"},
    {"cstring", "implicit"},    {"string.h", "implicit"},
    {"cuda.h", "implicit"},     {"cuda_runtime.h", "implicit"},
    {"array", "libcudacxx"},    {"limits", "libcudacxx"},
    {"utility", "libcudacxx"},  {"type_traits", "libcudacxx"},
    {"cub/cub.cuh", "cub"},     {"device_launch_parameters.h", "implicit"},
});

constexpr auto kHostHeaders = std::to_array<std::string_view>({
    "algorithm", "atomic", "chrono", "ctime", "exception", "fstream", "functional", "iomanip",
    "iostream", "map", "memory", "mutex", "numeric", "optional", "random", "set", "sstream",
    "stdexcept", "string", "sys/time.h", "thread", "time.h", "tuple", "unistd.h", "unordered_map",
    "vector", "cublas_v2.h",
});
// clang-format on

}  // namespace

std::optional<File> IncludePath::find(const File& includer, const std::string& name,
                                      bool is_quoted) const {
  using Source = File::Source;
  std::optional<File> found;
  const auto try_disk = [&](Source source, const fs::path& folder, const fs::path& shown,
                            const fs::path& reached_by) {
    if (found || folder.empty() || !read_disk) return;
    if (auto file = read_disk(folder / name)) {
      found = {source, shown.lexically_normal(), std::move(file->location), std::move(file->text),
               (reached_by / name).lexically_normal()};
    }
  };
  const auto try_embedded = [&](const std::string& path) {
    if (found) return;
    if (auto text = read_embedded(path)) found = {Source::kEmbedded, path, {}, std::move(*text)};
  };

  if (is_quoted) {
    try_disk(includer.source, includer.location.parent_path(),
             fs::path(includer.name).parent_path() / name, includer.path.parent_path());
    if (includer.source == Source::kOwn) try_disk(Source::kOwn, own, name, "");
    if (includer.source == Source::kOwn || includer.source == Source::kEmbedded) try_embedded(name);
  }
  for (const fs::path& folder : user) try_disk(Source::kPath, own / folder, name, folder);
  const auto* stand_in = std::ranges::find(kStandIns, name, [](auto row) { return row.first; });
  if (stand_in != kStandIns.end()) try_embedded("std/" + std::string(stand_in->second) + ".cuh");
  for (const fs::path& folder : cuda) try_disk(Source::kCuda, folder, name, folder);
  return found;
}

std::optional<File> IncludePath::stand_in_for_host(const std::string& name) const {
  const auto is_under = [&](const char* folder) { return name.starts_with(folder); };
  const bool is_torchs =
      std::ranges::any_of(std::array{"torch/", "ATen/", "c10/", "pybind11/"}, is_under);
  if (!is_torchs && std::ranges::count(kHostHeaders, name) == 0) return std::nullopt;
  const std::string path(is_torchs ? kTorchStandIn : "std/host.cuh");
  return File{File::Source::kEmbedded, path, {}, read_embedded(path).value_or("")};
}

}  // namespace warpfit::core
