#include "runtime/model/schedule.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

constexpr int64_t kMaxBytes = int64_t{1} << 46;

void check_requirement(const Program& program, const Expression& condition, const Scope& scope) {
  if (condition(scope) != 0) return;
  std::vector<std::string> values;
  for (const SymbolId id : condition.symbols())
    values.push_back(fmt::format("{}={}", program.symbols[id].name, scope[id]));
  fail(WF_ERROR_ARGUMENT, "the model requires {}, but {}", condition.text(),
       fmt::join(values, ", "));
}

bool lies_within(const View& view, int64_t elements, const Scope& scope) {
  const std::vector<int64_t> shape = evaluate_all(view.shape, scope);
  const std::vector<int64_t> strides = evaluate_all(view.strides, scope);
  __int128 last = view.offset(scope);
  if (last < 0 || last > elements) return false;
  if (std::ranges::count(shape, 0) != 0) return true;
  for (size_t axis = 0; axis < shape.size(); ++axis)
    last += __int128{shape[axis] - 1} * strides[axis];
  return last < elements;
}

/// Gives out the first gap that fits.
class Arena {
 public:
  int64_t take(int64_t bytes) {
    bytes = aligned_bytes(std::max<int64_t>(bytes, 1));
    int64_t offset = 0;
    for (const auto& [begin, end] : taken_) {
      if (begin - offset >= bytes) break;
      offset = end;
    }
    peak_ = std::max(peak_, taken_[offset] = offset + bytes);
    if (peak_ > kMaxBytes)
      fail(WF_ERROR_ARGUMENT, "at these sizes no memory could hold the buffers");
    return offset;
  }

  void give_back(int64_t offset) { taken_.erase(offset); }
  [[nodiscard]] int64_t peak() const { return peak_; }

 private:
  std::map<int64_t, int64_t> taken_;
  int64_t peak_ = 0;
};

void for_each_view(const Step& step, auto visit) {
  for (const auto& [name, operand] : step.operands) {
    if (const View* view = std::get_if<View>(&operand)) visit(*view);
  }
}

}  // namespace

Scope scope_for(const Target& target) {
  Scope scope{};
  scope[Symbols::kSm] = target.sm;
  scope[Symbols::kProcessors] = target.processors;
  scope[Symbols::kSharedLimit] = target.shared_bytes;
  return scope;
}

std::vector<int64_t> evaluate_all(std::span<const Expression> expressions, const Scope& scope) {
  std::vector<int64_t> values;
  values.reserve(expressions.size());
  for (const Expression& expression : expressions) {
    const int64_t value = values.emplace_back(expression(scope));
    if (value < 0 || value > kMaxBytes)
      fail(WF_ERROR_ARGUMENT, "the size {} cannot be {}", expression.text(), value);
  }
  return values;
}

int64_t bytes_of(const Storage& storage, const Scope& scope) {
  const std::vector<int64_t> shape = evaluate_all(storage.shape, scope);
  int64_t bytes = info(storage.dtype).bytes;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(bytes, size, &bytes) || bytes > kMaxBytes)
      fail(WF_ERROR_ARGUMENT, "no memory could hold a tensor of {}", shape);
  }
  return bytes;
}

Schedule::Schedule(const Program& program, const Scope& lengths)
    : scope(lengths), offsets(program.storages.size(), -1) {
  for (const Expression& condition : program.requirements)
    check_requirement(program, condition, scope);
  std::vector<size_t> last_use(program.storages.size());
  for (size_t index = 0; index < program.steps.size(); ++index) {
    if (program.steps[index].condition(scope) == 0) continue;
    steps.push_back(index);
    for_each_view(program.steps[index], [&](const View& view) {
      const Storage& storage = program.storages[view.storage];
      if (!lies_within(view, bytes_of(storage, scope) / info(storage.dtype).bytes, scope))
        fail(WF_ERROR_ARGUMENT, "the plan is damaged: step {} leaves buffer {}", index,
             view.storage);
      last_use[view.storage] = index;
    });
  }
  Arena arena;
  for (const size_t index : steps) {
    for_each_view(program.steps[index], [&](const View& view) {
      const Storage& storage = program.storages[view.storage];
      if (storage.role == Storage::Role::kScratch && offsets[view.storage] < 0)
        offsets[view.storage] = arena.take(bytes_of(storage, scope));
    });
    for_each_view(program.steps[index], [&](const View& view) {
      if (last_use[view.storage] == index) arena.give_back(offsets[view.storage]);
    });
  }
  scratch_bytes = arena.peak();
}

}  // namespace warpfit::core
