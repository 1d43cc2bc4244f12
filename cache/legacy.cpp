#include "cache/legacy.hpp"

#include <algorithm>

#include "cache/file.hpp"

namespace warpfit::cache::legacy {
namespace fs = std::filesystem;
namespace {

constexpr std::string_view kGenerated = "generated";
constexpr std::string_view kPrograms = "programs";

bool is_verdict(const fs::path& path) { return path.extension() == ".winner"; }

std::vector<fs::path> generated_files(const fs::path& root, std::string_view prefix) {
  std::vector<fs::path> files = files_in(root / kGenerated, prefix);
  std::erase_if(files, [](const fs::path& path) {
    const bool is_source = path.extension() == ".cu" || path.extension() == ".cuh";
    return !path.filename().string().starts_with("fused_") || !(is_source || is_verdict(path));
  });
  std::ranges::sort(files);
  return files;
}

bool is_open_to_all(const fs::path& path) {
  std::error_code absent;
  return (fs::status(path, absent).permissions() & fs::perms::others_write) != fs::perms::none;
}

}  // namespace

std::vector<Artifact> artifacts(const fs::path& root, std::string_view prefix) {
  std::vector<Artifact> all;
  if (is_open_to_all(root / kGenerated)) return all;
  for (const fs::path& path : generated_files(root, prefix)) {
    const auto file = File::find(path);
    if (!file || file->size() > kMaxRecordBytes / 2) continue;
    std::string text = file->read(0, file->size());
    if (!is_verdict(path)) {
      all.push_back({kSource, source_name(path.filename()), std::move(text)});
    } else if (text == kTemplateWins || text == kLibraryWins) {
      all.push_back({kVerdict, path.stem(), std::move(text)});
    }
  }
  return all;
}

bool has_programs(const fs::path& root) {
  std::error_code absent;
  return fs::is_directory(root / kPrograms, absent);
}

void remove_all(const fs::path& root) {
  for (const fs::path& path : generated_files(root, "")) remove_file(path);
  for (const fs::path& path : files_in(root / kPrograms)) {
    if (Key::from_hex(path.filename().string())) remove_file(path);
  }
}

}  // namespace warpfit::cache::legacy
