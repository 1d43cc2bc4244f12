#include "runtime/spec/conditions.hpp"

#include <algorithm>
#include <utility>

namespace warpfit::core {
namespace {

Fate outcome(const Tokens& condition) {
  if (!condition.peek_second().empty()) return Fate::kUndecided;
  const std::string_view literal = condition.peek();
  if (literal == "0" || literal == "false") return Fate::kDropped;
  return literal == "1" || literal == "true" ? Fate::kKept : Fate::kUndecided;
}

Fate opposite(Fate fate) {
  if (fate == Fate::kUndecided) return fate;
  return fate == Fate::kKept ? Fate::kDropped : Fate::kKept;
}

}  // namespace

bool Conditions::follow(std::string_view keyword, const Tokens& condition) {
  const bool opens = keyword == "if" || keyword == "ifdef" || keyword == "ifndef";
  if (!opens && keyword != "elif" && keyword != "else" && keyword != "endif") return false;
  if (opens) groups_.push_back({Fate::kKept, Fate::kKept});
  if (groups_.empty()) condition.fail("this #{} has no #if", keyword);
  if (keyword == "endif") {
    groups_.pop_back();
  } else {
    enter_branch(keyword == "else" ? Fate::kKept : outcome(condition));
  }
  return true;
}

void Conditions::enter_branch(Fate test) {
  Group& group = groups_.back();
  group.branch = std::max(group.rest, test);
  group.rest = std::max(group.rest, opposite(test));
  group.earlier_declares |= std::exchange(group.branch_declares, false);
}

Fate Conditions::fate() const {
  Fate fate = outer_;
  for (const Group& group : groups_) fate = std::max(fate, group.branch);
  return fate;
}

bool Conditions::admit_declaration() {
  for (Group& group : groups_) group.branch_declares = true;
  return std::ranges::none_of(groups_, &Group::earlier_declares);
}

}  // namespace warpfit::core
