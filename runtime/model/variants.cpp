#include "runtime/model/variants.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <sstream>

#include "runtime/deploy/entry.hpp"
#include "runtime/model/generator.hpp"
#include "runtime/spec/space.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr int64_t kMaxCombinations = int64_t{1} << 22;
constexpr int64_t kUsualTokens = 2048;

/// The values of one length.
struct Steps {
  Range range;
  int64_t stride = 1;

  [[nodiscard]] int64_t count() const { return (range.high - range.low) / stride + 1; }
};

Range range_of(std::string_view text) {
  Range range{0, 0};
  const char* end = text.data() + text.size();
  const char* at = std::from_chars(text.data(), end, range.low).ptr;
  range.high = range.low;
  if (at != end && *at == '-') at = std::from_chars(at + 1, end, range.high).ptr;
  if (at != end || text.ends_with('-') || range.low < 1 || range.high < range.low ||
      range.high > INT32_MAX)
    fail(WF_ERROR_ARGUMENT, "'{}' is not a size, or a range such as 1-2048", text);
  return range;
}

/// A length that is not named is 1, but for `tokens`.
std::map<SymbolId, Steps> steps_of(const Program& program, std::string_view ranges) {
  std::map<SymbolId, Steps> steps;
  std::vector<std::string_view> names;
  for (size_t id = Symbols::kSharedLimit + 1; id < program.symbols.size(); ++id) {
    names.push_back(program.symbols[id].name);
    steps[id] = {{1, names.back() == "tokens" ? kUsualTokens : 1}};
  }
  std::istringstream words{std::string(ranges)};
  for (std::string word; words >> word;) {
    const size_t sign = word.find('=');
    const auto id = program.symbols.find(word.substr(0, sign));
    if (sign == std::string::npos || !id || !steps.contains(*id)) {
      fail(WF_ERROR_ARGUMENT, "'{}' is not like tokens=1-2048. The model's lengths are: {}", word,
           fmt::join(names, ", "));
    }
    steps[*id] = {range_of(word.substr(sign + 1))};
  }
  return steps;
}

/// What a step's variant depends on. The steps of a model's layers mostly have the same.
struct Form {
  Form(const Program& program, const Step& step) : text(std::to_string(step.kernel)) {
    add(step.condition);
    for (const auto& [name, operand] : step.operands) {
      text += " " + name;
      if (const auto* whole = std::get_if<Expression>(&operand)) add(*whole);
      const View* view = std::get_if<View>(&operand);
      if (view == nullptr) continue;
      text += info(program.storages[view->storage].dtype).name;
      add(view->offset);
      for (const Expression& size : view->shape) add(size);
      for (const Expression& stride : view->strides) add(stride);
    }
  }

  void add(const Expression& expression) {
    text += "," + expression.text();
    for (const SymbolId id : expression.symbols()) {
      if (id > Symbols::kSharedLimit) lengths.insert(id);
    }
  }

  std::string text;
  std::set<SymbolId> lengths;
};

class Survey {
 public:
  Survey(const Export& exported, std::map<SymbolId, Steps> steps, const Target& target)
      : exported_(exported),
        steps_(std::move(steps)),
        scope_(scope_for(target)),
        // Only their low bits are looked at.
        addresses_(exported.program.storages.size(),
                   reinterpret_cast<std::byte*>(kStorageAlignment)) {}

  std::vector<Entry> run() && {
    std::set<std::string> forms;
    for (const Step& step : exported_.program.steps) {
      Form form(exported_.program, step);
      if (forms.insert(std::move(form.text)).second) sweep(step, form.lengths);
    }
    return std::move(entries_);
  }

 private:
  /// Every combination, since the buckets of a step's sizes may change anywhere.
  void sweep(const Step& step, const std::set<SymbolId>& lengths) {
    int64_t combinations = 1;
    for (const SymbolId id : lengths) {
      if ((combinations *= steps_.at(id).count()) > kMaxCombinations)
        fail(WF_ERROR_ARGUMENT, "the ranges make more than {} combinations of lengths",
             kMaxCombinations);
    }
    const auto is_met = [&](const Expression& requirement) {
      const auto is_swept = [&](SymbolId id) { return lengths.contains(id); };
      return !std::ranges::all_of(requirement.symbols(), is_swept) || requirement(scope_) != 0;
    };
    for (int64_t combination = 0; combination < combinations; ++combination) {
      int64_t digits = combination;
      for (const SymbolId id : lengths) {
        const Steps& steps = steps_.at(id);
        scope_[id] = steps.range.low + digits % steps.count() * steps.stride;
        digits /= steps.count();
      }
      if (step.condition(scope_) != 0 &&
          std::ranges::all_of(exported_.program.requirements, is_met))
        note(step);
    }
  }

  void note(const Step& step) {
    const Declaration& declaration = exported_.blueprints[step.kernel].declaration;
    const StepArguments args(exported_, step, scope_, addresses_, {WF_CPU, 0});
    const Call call(declaration, args.get(), Call::Purpose::kDescribe);
    std::vector<int64_t> key{static_cast<int64_t>(step.kernel)};
    for (const SymbolId id : declaration.key) key.push_back(key_value(declaration, call.scope, id));
    if (!seen_.insert(std::move(key)).second) return;
    entries_.push_back(entry_of(declaration, call));
    entries_.back().place = kPlanFile;
  }

  const Export& exported_;
  const std::map<SymbolId, Steps> steps_;
  Scope scope_;
  const std::vector<std::byte*> addresses_;
  std::set<std::vector<int64_t>> seen_;
  std::vector<Entry> entries_;
};

}  // namespace

std::vector<Entry> variants_of(const Export& exported, std::string_view ranges,
                               const Target& target) {
  std::map<SymbolId, Steps> steps = steps_of(exported.program, ranges);
  std::vector<Entry> entries;
  if (exported.program.generation) {
    // For a decoder, `tokens` bounds a prompt with all that is generated from it.
    const Decoder decoder(exported.program);
    const int64_t most = std::min(steps[decoder.tokens].range.high, decoder.generation.max_tokens);
    steps[decoder.tokens] = {
        {1, decoder.caches.empty() ? most : std::min(most, kMaxPrefillTokens)}};
    steps[decoder.capacity] = {{kCapacityStep, most + kCapacityStep - 1}, kCapacityStep};
    steps[decoder.fresh] = {{0, 1}};
    entries = Generator::workload(decoder, steps[decoder.batch].range, most);
  }
  std::ranges::move(Survey(exported, std::move(steps), target).run(), std::back_inserter(entries));
  return entries;
}

}  // namespace warpfit::core
