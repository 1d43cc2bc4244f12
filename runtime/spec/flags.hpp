#pragma once

#include <string>
#include <vector>

#include "runtime/spec/tokens.hpp"

namespace warpfit::core {

/// What the `nvcc` lines of a template say.
struct Flags {
  /// Adds the rest of a line. Throws WF_ERROR_TEMPLATE. Returns the folders that -I names.
  std::vector<std::string> read(Tokens& line);

  bool is_for_nvcc = false;  ///< Whether there is such a line.
  std::string macros;        ///< The directives that -D and -U stand for.
  std::vector<std::string> options;
};

}  // namespace warpfit::core
