#include "runtime/spec/macros.hpp"

#include <ranges>
#include <utility>

namespace warpfit::core {
namespace {

// Ample for the name of a header, and they bound the work.
constexpr size_t kMaxTokens = 32;
constexpr int kMaxDepth = 3;
constexpr size_t kMaxExpansions = 16;

}  // namespace

void Macros::add(Tokens definition) {
  if (!definition.at_name()) return;
  const std::string_view after = definition.peek_second();
  const bool has_parameters = after == "(" && after.begin() == definition.peek().end();
  const std::string name = definition.name("a macro");
  std::set<std::string_view> parameters;
  while (has_parameters && !definition.done() && !definition.accept(")"))
    parameters.insert(definition.take());
  Body body;
  while (!definition.done()) {
    const std::string_view token = definition.take();
    body.emplace_back(parameters.contains(token) ? "" : token);
  }
  bodies_[name].insert(std::move(body));
}

std::set<std::string> Macros::names() const {
  const auto keys = std::views::keys(bodies_);
  return {keys.begin(), keys.end()};
}

std::set<std::string> Macros::reached_from(const std::string& name) const {
  std::set<std::string> reached{name};
  for (std::vector<std::string> waiting{name}; !waiting.empty();) {
    const auto found = bodies_.find(waiting.back());
    waiting.pop_back();
    if (found == bodies_.end()) continue;
    for (const Body& body : found->second) {
      for (const std::string& token : body) {
        if (is_word(token[0]) && reached.insert(token).second) waiting.push_back(token);
      }
    }
  }
  return reached;
}

std::vector<std::string> Macros::expansions(Tokens use) const {
  const std::string name(use.take());
  std::string argument;
  if (use.accept("(")) {
    while (!use.done() && !use.accept(")")) argument += use.take();
  }
  return expand(name, argument, 0);
}

std::vector<std::string> Macros::expand(const std::string& token, const std::string& argument,
                                        int depth) const {
  const auto found = bodies_.find(token);
  if (found == bodies_.end() || depth == kMaxDepth) return {token};
  std::vector<std::string> all;
  for (const Body& body : found->second) {
    if (all.size() >= kMaxExpansions || body.size() > kMaxTokens) continue;
    std::vector<std::string> texts{""};
    for (const std::string& part : body) {
      std::vector<std::string> longer;
      for (const std::string& ending : expand(part.empty() ? argument : part, "", depth + 1)) {
        for (size_t i = 0; i < texts.size() && longer.size() < kMaxExpansions; ++i)
          longer.push_back(texts[i] + ending);
      }
      texts = std::move(longer);
    }
    all.insert(all.end(), texts.begin(), texts.end());
  }
  return all;
}

}  // namespace warpfit::core
