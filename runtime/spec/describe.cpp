#include "runtime/spec/describe.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <bitset>

namespace warpfit::core {
namespace {

void append_new(std::vector<std::string_view>& names, std::string_view name) {
  if (std::ranges::count(names, name) == 0) names.push_back(name);
}

class Evaluator {
 public:
  Evaluator(const Declaration& declaration, const std::map<std::string, int64_t>& given)
      : declaration_(declaration) {
    for (const auto& [name, value] : given) {
      const auto id = declaration.symbols.find(name);
      const auto kind = id ? declaration.symbols[*id].kind : Symbol::Kind::kTarget;
      if (kind != Symbol::Kind::kDimension && kind != Symbol::Kind::kInteger &&
          kind != Symbol::Kind::kOption) {
        fail(WF_ERROR_ARGUMENT, "'{}' is not a dimension, an integer scalar or an option", name);
      }
      scope_[*id] = value;
      known_.set(*id);
    }
  }

  int64_t operator()(const Expression& expression) {
    for (const SymbolId id : expression.symbols()) {
      if (known_[id]) continue;
      const Symbol& symbol = declaration_.symbols[id];
      if (symbol.kind != Symbol::Kind::kLet)
        fail(WF_ERROR_ARGUMENT, "'{}' needs the value of '{}'", expression.text(), symbol.name);
      const auto let = std::ranges::find(declaration_.definitions, id, &Definition::symbol);
      scope_[id] = (*this)(let->values.front());
      known_.set(id);
    }
    return expression(scope_);
  }

 private:
  const Declaration& declaration_;
  Scope scope_{};
  std::bitset<kMaxSymbols> known_;
};

}  // namespace

std::string allowed_dtypes(const Declaration& declaration, const Type& type) {
  if (!type.variable) return std::string(info(type.fixed).name);
  // A variable's limits name only earlier variables, so one pass in order resolves them all.
  std::map<SymbolId, std::vector<std::string_view>> resolved;
  for (const TypeVariable& variable : declaration.types) {
    std::vector<std::string_view>& names = resolved[variable.symbol];
    if (variable.allowed.empty()) names.emplace_back("*");
    for (const Type& each : variable.allowed) {
      if (!each.variable) {
        append_new(names, info(each.fixed).name);
        continue;
      }
      for (const std::string_view name : resolved.at(*each.variable)) append_new(names, name);
    }
  }
  return fmt::format("{}", fmt::join(resolved.at(*type.variable), " "));
}

int64_t evaluate(const Declaration& declaration, std::string_view expression,
                 const std::map<std::string, int64_t>& given) {
  Tokens tokens(expression, "the expression");
  Symbols symbols = declaration.symbols;  // Parsing may put a tensor into the key.
  const Expression parsed = Expression::parse(tokens, symbols);
  if (!tokens.done()) tokens.unexpected("its end");
  return Evaluator(declaration, given)(parsed);
}

}  // namespace warpfit::core
