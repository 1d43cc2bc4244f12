#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cache/key.hpp"
#include "runtime/spec/declaration.hpp"
#include "runtime/spec/text.hpp"

namespace warpfit::core {

/// A template as it was read: the same in every runtime and on every device.
struct Blueprint {
  using Folders = std::vector<std::filesystem::path>;
  using HeaderReader = std::function<std::optional<std::string>(const std::string& name)>;

  /// These throw WF_ERROR_TEMPLATE. `cuda` are the folders of CUDA's headers.
  static Blueprint builtin(std::string_view name);
  static Blueprint open(const std::filesystem::path& path, const Folders& cuda = {});
  static Blueprint parse(const std::string& name, std::string_view source,
                         const Folders& cuda = {});
  /// As `open` would read it from a folder that held the headers which `read_header` gives.
  static Blueprint generated(const std::string& name, std::string_view source,
                             const HeaderReader& read_header, const Folders& cuda);

  /// In the order of their paths.
  static const std::vector<std::string>& builtin_names();

  explicit Blueprint(TemplateText scanned);

  TemplateText text;
  Declaration declaration;
  cache::Key fingerprint;    ///< Of the code, its declaration and its includes.
  bool is_exported = false;  ///< Its export asks for its kernels, and no workload can.
};

}  // namespace warpfit::core
