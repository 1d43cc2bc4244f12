#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/spec/tokens.hpp"

namespace warpfit::core {

/// Whether the preprocessor keeps a line. Only a literal, as in `#if 0`, settles that here: macros
/// differ between configurations and compilers. Of nested groups, the greatest value holds.
enum class Fate : uint8_t { kKept, kUndecided, kDropped };

/// The #if groups that are open at a line of one file.
class Conditions {
 public:
  /// `outer` is the fate of the line that includes the file.
  explicit Conditions(Fate outer) : outer_(outer) {}

  /// Follows a directive, and returns whether it is an #if, an #endif or one between them.
  bool follow(std::string_view keyword, const Tokens& condition);
  [[nodiscard]] Fate fate() const;
  /// Notes a line of the declaration. False if another branch of an open group has one too.
  [[nodiscard]] bool admit_declaration();

 private:
  struct Group {
    Fate branch;
    Fate rest;  ///< Of an #else that came next.
    bool branch_declares = false;
    bool earlier_declares = false;
  };

  void enter_branch(Fate test);

  Fate outer_;
  std::vector<Group> groups_;
};

}  // namespace warpfit::core
