#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace warpfit::core {

/// The head of a __global__ function.
struct Signature {
  std::string header;  ///< Empty in the template's own file.
  int line;
  std::string name;
  std::vector<std::string> parameters;
};

/// `bare` has no comments and no directives.
std::vector<Signature> signatures(const std::string& header, std::string_view bare);

}  // namespace warpfit::core
