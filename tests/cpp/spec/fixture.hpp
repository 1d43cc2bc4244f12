#pragma once

#include <gmock/gmock.h>

#include <map>
#include <string>

#include "runtime/spec/declaration.hpp"
#include "tests/cpp/support/failure.hpp"

namespace warpfit::core {

using Files = std::map<std::string, std::string>;

inline TemplateText scan(const std::string& source, Files files = {}) {
  files.emplace(kBaseHeader, "");
  const auto read = [&](const std::string& name) {
    return files.contains(name) ? std::optional(files.at(name)) : std::nullopt;
  };
  return scan_template("test.cu", source, {read});
}

/// Each ';' in `lines` starts another `#pragma warpfit` line.
inline Declaration declare(const std::string& lines, const std::string& parameters = "") {
  std::string source = "#pragma warpfit ";
  for (const char c : lines) source += c == ';' ? "\n#pragma warpfit " : std::string(1, c);
  return parse_declaration(scan(source + "\n__global__ void kernel(" + parameters + ") {}"));
}

}  // namespace warpfit::core
