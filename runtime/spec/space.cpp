#include "runtime/spec/space.hpp"

#include <fmt/ranges.h>

#include <algorithm>

namespace warpfit::core {
namespace {

constexpr int64_t kMaxThreads = 1024;
constexpr int64_t kMaxCluster = 16;
constexpr int kFirstSmWithClusters = 90;

std::string describe(const Symbol& symbol, int64_t value) {
  switch (symbol.kind) {
    case Symbol::Kind::kType:
      return fmt::format("{}={}", symbol.name, info(static_cast<Dtype>(value)).name);
    case Symbol::Kind::kTensor:
      return value > 16 ? "" : fmt::format("aligned({})={}", symbol.name, value);
    default:
      return fmt::format("{}={}", symbol.name, value);
  }
}

std::string unmet(const Declaration& declaration, const Requirement& requirement,
                  const Scope& scope) {
  std::vector<std::string> values;
  for (const SymbolId id : requirement.condition.symbols()) {
    values.push_back(describe(declaration.symbols[id], scope[id]));
  }
  std::erase(values, "");
  return fmt::format("{}{}it requires {}, but {}", requirement.message,
                     requirement.message.empty() ? "" : ": ", requirement.condition.text(),
                     fmt::join(values, ", "));
}

void check_types(const Declaration& declaration, const Scope& scope) {
  for (const TypeVariable& type : declaration.types) {
    const std::string_view name = info(static_cast<Dtype>(scope[type.symbol])).name;
    std::vector<std::string_view> allowed;
    for (const Type& choice : type.allowed) allowed.push_back(info(choice(scope)).name);
    if (allowed.empty() || std::ranges::count(allowed, name) != 0) continue;
    const auto tensor = std::ranges::find_if(declaration.parameters, [&](const Parameter& p) {
      return p.type.variable == type.symbol && p.is_present(scope);
    });
    fail(WF_ERROR_ARGUMENT, "argument '{}' is {}, but must be one of {}", tensor->name, name,
         fmt::join(allowed, ", "));
  }
}

/// Walks the definitions depth first, branching at each tunable.
class Enumerator {
 public:
  Enumerator(const Declaration& declaration, const Scope& call, const Target& target)
      : declaration_(declaration), target_(target), scope_{} {
    for (const SymbolId id : declaration.key) scope_[id] = key_value(declaration, call, id);
    scope_[Symbols::kSm] = target.sm;
    scope_[Symbols::kProcessors] = target.processors;
    scope_[Symbols::kSharedLimit] = target.shared_bytes;
  }

  std::vector<Configuration> run() && {
    visit(0, "");
    if (found_.empty()) fail(WF_ERROR_ARGUMENT, "no configuration fits: {}", last_obstacle_);
    return std::move(found_);
  }

 private:
  void visit(size_t index, const std::string& text) {
    if (!meets_requirements_at(index)) return;
    if (index == declaration_.definitions.size()) {
      const auto can_run = [&](const Stage& stage) { return fits(stage); };
      const auto can_copy = [&](const TensorMap& map) { return fits(map); };
      if (std::ranges::all_of(declaration_.stages, can_run) &&
          std::ranges::all_of(declaration_.tensor_maps, can_copy)) {
        found_.push_back({text, scope_});
      }
      return;
    }
    const Definition& definition = declaration_.definitions[index];
    const Symbol& symbol = declaration_.symbols[definition.symbol];
    if (symbol.kind == Symbol::Kind::kLet) {
      if (!symbol.varies.with_call || symbol.follows_key) {
        scope_[definition.symbol] = definition.values[0](scope_);
      }
      return visit(index + 1, text);
    }
    const bool on_cpu = target_.sm == 0 && !definition.cpu_values.empty();
    std::vector<int64_t> tried;
    for (const Expression& expression : on_cpu ? definition.cpu_values : definition.values) {
      const int64_t value = expression(scope_);
      if (std::ranges::count(tried, value) != 0) continue;
      tried.push_back(scope_[definition.symbol] = value);
      visit(index + 1, text + (text.empty() ? "" : " ") + describe(symbol, value));
    }
  }

  bool meets_requirements_at(size_t position) {
    for (const Requirement& requirement : declaration_.requirements) {
      const Varies& varies = requirement.condition.varies();
      if (requirement.position != position || varies.with_call) continue;
      if (requirement.condition(scope_) != 0) continue;
      last_obstacle_ = unmet(declaration_, requirement, scope_);
      if (!varies.with_configuration) throw Error(WF_ERROR_ARGUMENT, last_obstacle_);
      return false;
    }
    return true;
  }

  bool fits(const Stage& stage) {
    const auto within = [&](std::string_view what, int64_t value, int64_t least, int64_t most) {
      if (value >= least && value <= most) return true;
      last_obstacle_ = fmt::format("{} needs {} {}, but {} allows {} to {}", stage.kernel, value,
                                   what, target_.arch, least, most);
      return false;
    };
    int64_t threads = 1;
    for (const Expression& side : stage.block) {
      if (!within("threads", side(scope_), 1, kMaxThreads)) return false;
      threads *= side(scope_);
    }
    const int64_t clusters = target_.sm >= kFirstSmWithClusters ? kMaxCluster : 1;
    return within("threads", threads, 1, kMaxThreads) &&
           within("bytes of shared memory", stage.shared(scope_), 0, target_.shared_bytes) &&
           within("blocks in a cluster", stage.cluster(scope_), 1, clusters);
  }

  bool fits(const TensorMap& map) {
    std::vector<int64_t> box;
    box.reserve(map.box.size());
    for (const Expression& size : map.box) box.push_back(size(scope_));
    const auto refuse = [&](std::string_view rule) {
      last_obstacle_ = fmt::format("the box of '{}' is {}, but {}", map.name, box, rule);
      return false;
    };
    if (std::ranges::min(box) < 1 || std::ranges::max(box) > 256)
      return refuse("TMA allows sizes from 1 to 256");
    const int64_t row = declaration_.row_bytes(map, scope_);
    if (map.swizzled && row != 32 && row != 64 && row != 128)
      return refuse("a swizzled row has 32, 64 or 128 bytes");
    return row % 16 == 0 || refuse("a row is a multiple of 16 bytes");
  }

  const Declaration& declaration_;
  const Target& target_;
  Scope scope_;
  std::vector<Configuration> found_;
  std::string last_obstacle_;
};

}  // namespace

std::string describe_variant(const Declaration& declaration, const Scope& scope) {
  std::vector<std::string> words;
  for (const SymbolId id : declaration.key) {
    const Symbol& symbol = declaration.symbols[id];
    const int64_t value = key_value(declaration, scope, id);
    words.push_back(symbol.is_bucketed ? fmt::format("{}~{}", symbol.name, value)
                                       : describe(symbol, value));
  }
  std::erase(words, "");
  return fmt::format("{}", fmt::join(words, " "));
}

std::vector<Configuration> search_space(const Declaration& declaration, const Scope& call,
                                        const Target& target) {
  check_types(declaration, call);
  return Enumerator(declaration, call, target).run();
}

void configure(const Declaration& declaration, const Configuration& configuration, Scope& call) {
  std::copy_n(configuration.scope.values.begin(), Symbols::kSharedLimit + 1, call.values.begin());
  for (const Definition& definition : declaration.definitions) {
    const SymbolId id = definition.symbol;
    call[id] = declaration.symbols[id].varies.with_call ? definition.values[0](call)
                                                        : configuration.scope[id];
  }
  for (const Requirement& requirement : declaration.requirements) {
    if (requirement.condition.varies().with_call && requirement.condition(call) == 0) {
      throw Error(WF_ERROR_ARGUMENT, unmet(declaration, requirement, call));
    }
  }
}

}  // namespace warpfit::core
