#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "runtime/spec/tokens.hpp"

namespace warpfit::core {

/// Every definition that a macro may have, since the scanner cannot tell which one will hold.
class Macros {
 public:
  /// `definition` is what follows #define.
  void add(Tokens definition);

  [[nodiscard]] std::set<std::string> names() const;
  /// `name`, and all that its expansion may pass through.
  [[nodiscard]] std::set<std::string> reached_from(const std::string& name) const;
  /// The first few texts, without spaces, that `NAME` or `NAME(argument)` may expand to.
  [[nodiscard]] std::vector<std::string> expansions(Tokens use) const;

 private:
  using Body = std::vector<std::string>;  ///< Its tokens, with "" for a parameter.

  [[nodiscard]] std::vector<std::string> expand(const std::string& token,
                                                const std::string& argument, int depth) const;

  std::map<std::string, std::set<Body>> bodies_;
};

}  // namespace warpfit::core
