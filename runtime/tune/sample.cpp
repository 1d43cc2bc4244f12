#include "runtime/tune/sample.hpp"

#include <algorithm>
#include <numeric>

namespace warpfit::core {
namespace {

constexpr int64_t kRowAlignment = 16;
constexpr int64_t kTensorAlignment = 256;
constexpr size_t kMaxMembers = 64;

int64_t round_up(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

class Sampler {
 public:
  Sampler(const Declaration& declaration, const Call& call)
      : declaration_(declaration), call_(call), scope_(call.scope) {
    const std::span sizes = call.scope.member_sizes;
    const size_t members = std::min(sizes.size(), kMaxMembers);
    for (size_t i = 0; i < members; ++i) member_sizes_.push_back(sizes[i * sizes.size() / members]);
    sum_members();
  }

  [[nodiscard]] Sample lay_out() const {
    Sample sample{scope_, {}, 0};
    sample.scope.member_sizes = {};
    for (size_t i = 0; i < declaration_.parameters.size(); ++i) {
      const Parameter& parameter = declaration_.parameters[i];
      if (!parameter.is_tensor() || !parameter.is_present(scope_)) continue;
      Scope scope = scope_;
      for (size_t member = 0; member < (parameter.list ? member_sizes_.size() : 1); ++member) {
        if (const auto ragged = declaration_.symbols.ragged; ragged && parameter.list) {
          scope[*ragged] = member_sizes_[member];
        }
        sample.tensors.push_back(tensor(i, scope, sample.bytes));
        sample.bytes += round_up(sample.tensors.back().bytes, kTensorAlignment);
      }
    }
    return sample;
  }

  /// Halves the largest bucketed dimension, unless the call would then be invalid.
  bool shrink() {
    std::optional<SymbolId> largest;
    for (const SymbolId id : declaration_.key) {
      if (declaration_.symbols[id].is_bucketed && (!largest || scope_[id] > scope_[*largest]))
        largest = id;
    }
    if (!largest) return false;
    const int64_t before = scope_[*largest];
    if (largest == declaration_.symbols.ragged) {
      for (int64_t& size : member_sizes_) size = (size + 1) / 2;
      sum_members();
    } else {
      scope_[*largest] = (before + 1) / 2;
    }
    return scope_[*largest] < before && std::ranges::all_of(
                                            declaration_.requirements,
                                            [&](const Requirement& r) {
                                              return !r.condition.varies().with_call ||
                                                     holds(r.condition);
                                            });
  }

 private:
  /// A requirement on a `let` cannot be judged before a configuration is chosen.
  [[nodiscard]] bool holds(const Expression& condition) const {
    const auto is_known = [&](SymbolId id) {
      const Symbol::Kind kind = declaration_.symbols[id].kind;
      return kind != Symbol::Kind::kLet && kind != Symbol::Kind::kTarget;
    };
    return std::ranges::all_of(condition.symbols(), is_known) && condition(scope_) != 0;
  }

  void sum_members() {
    scope_.member_sizes = member_sizes_;
    if (const auto ragged = declaration_.symbols.ragged) {
      scope_[*ragged] = std::reduce(member_sizes_.begin(), member_sizes_.end());
    }
  }

  [[nodiscard]] SampleTensor tensor(size_t index, const Scope& scope, int64_t offset) const {
    const Parameter& parameter = declaration_.parameters[index];
    const size_t rank = parameter.axes.size();
    SampleTensor tensor{index,
                        parameter.type(scope),
                        std::vector<int64_t>(rank),
                        std::vector<int64_t>(rank),
                        offset,
                        0};
    const int64_t element_bytes = info(tensor.dtype).bytes;
    int64_t elements = 1;
    for (size_t axis = rank; axis-- > 0;) {
      const bool is_broadcast =
          parameter.axes[axis].may_broadcast && call_.tensors[index].strides[axis] == 0;
      tensor.shape[axis] = is_broadcast ? 1 : parameter.axes[axis].size(scope);
      tensor.strides[axis] = elements;
      elements *= tensor.shape[axis];
      // The caller's rows may be better aligned than dense ones would be.
      if (parameter.strided && axis == rank - 1)
        elements = round_up(elements, kRowAlignment / element_bytes);
    }
    tensor.bytes = elements * element_bytes;
    return tensor;
  }

  const Declaration& declaration_;
  const Call& call_;
  Scope scope_;
  std::vector<int64_t> member_sizes_;
};

}  // namespace

Sample sample_of(const Declaration& declaration, const Call& call, int64_t max_bytes) {
  Sampler sampler(declaration, call);
  Sample sample = sampler.lay_out();
  // Weights are as large in any sample. To make up for them it would be left with one row.
  Sampler least(declaration, call);
  int64_t fixed_bytes = sample.bytes;
  while (sample.bytes > max_bytes && least.shrink()) fixed_bytes = least.lay_out().bytes;
  while (sample.bytes - fixed_bytes > max_bytes && sampler.shrink()) sample = sampler.lay_out();
  return sample;
}

}  // namespace warpfit::core
