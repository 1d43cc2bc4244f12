#include "runtime/plan/blueprint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <span>

#include "runtime/support/embedded.hpp"
#include "runtime/support/environment.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {

std::span<const EmbeddedFile> embedded_templates();

namespace {

namespace fs = std::filesystem;

std::optional<std::string> read_embedded(const std::string& name) {
  const std::span files = embedded_templates();
  const auto found = std::ranges::find(files, name, &EmbeddedFile::name);
  return found == files.end() ? std::nullopt : std::optional<std::string>(found->text);
}

/// Reads one byte more than the file may have, so that the parser refuses a huge file quickly.
std::optional<std::string> read_file(const fs::path& path, size_t most_bytes) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::string text(std::min<uintmax_t>(fs::file_size(path, error), most_bytes + 1), '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  text.resize(file.gcount());
  return text;
}

std::optional<std::string> read_library(const std::string& name) {
  const bool is_public = name.starts_with(kLibraryFolder) || name.starts_with("std/");
  return is_public ? read_embedded(name) : std::nullopt;
}

std::optional<IncludePath::OnDisk> read_disk(const fs::path& path) {
  auto text = read_file(path, kMaxLibraryBytes);
  if (!text) return std::nullopt;
  // A link to a file keeps its place, since its own includes are looked for beside the link.
  return {{fs::canonical(path.parent_path()) / path.filename(), std::move(*text)}};
}

/// Absolute, since these start at the working directory and not at the template's folder.
Blueprint::Folders user_folders() {
  Blueprint::Folders folders = split_paths(environment("CPATH").value_or(""));
  std::error_code no_working_directory;
  for (fs::path& folder : folders) {
    if (folder.is_relative()) folder = fs::current_path(no_working_directory) / folder;
  }
  return folders;
}

}  // namespace

Blueprint::Blueprint(TemplateText scanned)
    : text(std::move(scanned)), declaration(parse_declaration(text)) {
  fingerprint = fingerprint.with(text.name).with(text.code);
  for (const Pragma& pragma : text.pragmas) fingerprint = fingerprint.with(pragma.text);
  for (const SourceFile& header : text.headers) {
    fingerprint = fingerprint.with(header.name).with(header.text);
  }
}

Blueprint Blueprint::builtin(std::string_view name) {
  for (const EmbeddedFile& file : embedded_templates()) {
    if (file.name.ends_with(".cu") && fs::path(file.name).stem() == name) {
      return Blueprint(scan_template(std::string(file.name), file.text, {read_embedded}));
    }
  }
  fail(WF_ERROR_TEMPLATE, "there is no built-in template '{}'. There are: {}", name,
       fmt::join(builtin_names(), ", "));
}

Blueprint Blueprint::open(const fs::path& path, const Folders& cuda) {
  const auto source = read_file(path, kMaxTemplateBytes);
  if (!source) fail(WF_ERROR_TEMPLATE, "{}: there is no readable file of this name", path.string());
  const fs::path folder = fs::absolute(path).parent_path();
  return Blueprint(scan_template(path.string(), *source,
                                 {read_library, read_disk, folder, user_folders(), cuda}));
}

Blueprint Blueprint::parse(const std::string& name, std::string_view source, const Folders& cuda) {
  return Blueprint(
      scan_template(name, source, {read_embedded, read_disk, "", user_folders(), cuda}));
}

Blueprint Blueprint::generated(const std::string& name, std::string_view source,
                               const HeaderReader& read_header, const Folders& cuda) {
  const auto read = [&](const std::string& header) {
    std::optional<std::string> found = read_library(header);
    return found ? found : read_header(header);
  };
  return Blueprint(scan_template(name, source, {read, read_disk, "", user_folders(), cuda}));
}

const std::vector<std::string>& Blueprint::builtin_names() {
  static const std::vector<std::string> names = [] {
    std::vector<std::string> stems;
    for (const EmbeddedFile& file : embedded_templates()) {
      if (file.name.ends_with(".cu")) stems.push_back(fs::path(file.name).stem());
    }
    return stems;
  }();
  return names;
}

}  // namespace warpfit::core
