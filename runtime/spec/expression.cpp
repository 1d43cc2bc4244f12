#include "runtime/spec/expression.hpp"

#include <algorithm>
#include <bit>

#include "runtime/spec/dtype.hpp"

namespace warpfit::core {
namespace {

uint64_t team_of(uint64_t threads) {
  constexpr uint64_t kWarp = 32;
  constexpr uint64_t kBlock = 1024;
  if (threads <= kWarp) return std::bit_ceil(threads);
  return std::min((threads + kWarp - 1) / kWarp * kWarp, kBlock);
}

}  // namespace

Expression::Expression(int64_t constant)
    : nodes_{{Op::kConstant, {}, constant}}, text_(std::to_string(constant)) {}

std::vector<SymbolId> Expression::symbols() const {
  std::vector<SymbolId> used;
  for (const Node& node : nodes_) {
    const auto id = static_cast<SymbolId>(node.value);
    const bool names_one = node.op == Op::kSymbol || node.op == Op::kSizeof;
    if (names_one && std::ranges::count(used, id) == 0) used.push_back(id);
  }
  return used;
}

int64_t Expression::apply(const Node& node, const Scope& scope) const {
  const auto operand = [&](size_t i) { return evaluate(node.operands[i], scope); };
  const auto positive = [&] {
    return std::clamp<uint64_t>(std::max<int64_t>(operand(0), 1), 1, 1ULL << 62);
  };
  switch (node.op) {
    case Op::kSizeof:
      return info(static_cast<Dtype>(scope[node.value])).bytes;
    case Op::kBucket:
      return bucket_of(scope[node.value]);
    case Op::kTotal:
      return total(node, scope);
    case Op::kSelect:
      return operand(0) != 0 ? operand(1) : operand(2);
    case Op::kAnd:
      return operand(0) != 0 && operand(1) != 0;
    case Op::kOr:
      return operand(0) != 0 || operand(1) != 0;
    case Op::kCeilPow2:
      return static_cast<int64_t>(std::bit_ceil(positive()));
    case Op::kFloorPow2:
      return static_cast<int64_t>(std::bit_floor(positive()));
    case Op::kLowestBit:
      return int64_t{1} << std::min(std::countr_zero(static_cast<uint64_t>(operand(0))), 62);
    case Op::kTeam:
      return static_cast<int64_t>(team_of(positive()));
    default:
      return combine(node.op, operand(0), operand(1));
  }
}

int64_t Expression::combine(Op op, int64_t a, int64_t b) const {
  int64_t result = 0;
  const bool divisible = b != 0 && (a != INT64_MIN || b != -1);
  // clang-format off
  switch (op) {
    case Op::kAdd:          if (__builtin_add_overflow(a, b, &result)) break; return result;
    case Op::kSubtract:     if (__builtin_sub_overflow(a, b, &result)) break; return result;
    case Op::kMultiply:     if (__builtin_mul_overflow(a, b, &result)) break; return result;
    case Op::kDivide:       if (!divisible) break; return a / b;
    case Op::kModulo:       if (!divisible) break; return a % b;
    case Op::kCeilDiv:      if (!divisible) break; return a / b + (a % b != 0 && (a < 0) == (b < 0));
    case Op::kMin:          return std::min(a, b);
    case Op::kMax:          return std::max(a, b);
    case Op::kEqual:        return a == b;
    case Op::kNotEqual:     return a != b;
    case Op::kLess:         return a < b;
    case Op::kLessEqual:    return a <= b;
    case Op::kGreater:      return a > b;
    case Op::kGreaterEqual: return a >= b;
    default:                break;
  }
  // clang-format on
  fail(WF_ERROR_ARGUMENT, "'{}' {}", text_, b == 0 ? "divides by zero" : "overflows");
}

int64_t Expression::total(const Node& node, const Scope& scope) const {
  Scope member = scope;
  int64_t sum = 0;
  for (const int64_t size : scope.member_sizes) {
    member[node.value] = size;
    sum = combine(Op::kAdd, sum, evaluate(node.operands[0], member));
  }
  return sum;
}

}  // namespace warpfit::core
