#include "runtime/plan/blueprint.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <fstream>
#include <span>

#include "runtime/support/embedded.hpp"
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

/// Reads one byte more than a template may have, so that the parser refuses a huge file quickly.
std::optional<std::string> read_file(const fs::path& path) {
  std::error_code error;
  if (!fs::is_regular_file(path, error)) return std::nullopt;
  std::ifstream file(path, std::ios::binary);
  if (!file) return std::nullopt;
  std::string text(std::min<uintmax_t>(fs::file_size(path, error), kMaxTemplateBytes + 1), '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  text.resize(file.gcount());
  return text;
}

std::optional<std::string> read_library(const std::string& name) {
  return name.starts_with(kLibraryFolder) ? read_embedded(name) : std::nullopt;
}

/// However a file is reached, it gets one name, so that its `#pragma once` holds.
std::optional<SourceFile> read_header(const fs::path& folder, const std::string& name) {
  const fs::path path = folder / name;
  auto text = read_file(path);
  if (!text) return std::nullopt;
  const fs::path plain = fs::relative(path.parent_path(), folder) / path.filename();
  return SourceFile{plain.lexically_normal(), std::move(*text)};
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
      return Blueprint(scan_template(std::string(file.name), file.text, {nullptr, read_embedded}));
    }
  }
  fail(WF_ERROR_TEMPLATE, "there is no built-in template '{}'. There are: {}", name,
       fmt::join(builtin_names(), ", "));
}

Blueprint Blueprint::open(const fs::path& path) {
  const auto source = read_file(path);
  if (!source) fail(WF_ERROR_TEMPLATE, "{}: there is no readable file of this name", path.string());
  const fs::path folder = fs::absolute(path).parent_path();
  const auto own = [&](const std::string& name) { return read_header(folder, name); };
  return Blueprint(scan_template(path.string(), *source, {own, read_library}));
}

Blueprint Blueprint::parse(const std::string& name, std::string_view source) {
  return Blueprint(scan_template(name, source, {nullptr, read_embedded}));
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
