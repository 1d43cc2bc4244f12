#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/spec/symbols.hpp"
#include "runtime/spec/tokens.hpp"

namespace warpfit::core {

/// Integer arithmetic over a template's symbols. docs/templates.md lists what it may hold.
class Expression {
 public:
  explicit Expression(int64_t constant = 1);

  /// Puts the tensors that aligned() and alignment() name into the key.
  static Expression parse(Tokens& tokens, Symbols& symbols);

  /// Throws WF_ERROR_ARGUMENT on overflow or division by zero.
  [[nodiscard]] int64_t operator()(const Scope& scope) const {
    return evaluate(nodes_.size() - 1, scope);
  }

  [[nodiscard]] const Varies& varies() const { return varies_; }
  [[nodiscard]] const std::string& text() const { return text_; }
  /// Those whose values it uses, which leaves out a dimension of which it takes only the bucket.
  [[nodiscard]] std::vector<SymbolId> symbols() const;

 private:
  friend class ExpressionParser;

  // clang-format off
  enum class Op : uint8_t {
    kConstant, kSymbol, kSizeof, kBucket, kTotal, kSelect, kAnd, kOr, 
    kCeilPow2, kFloorPow2, kLowestBit, kTeam,
    kAdd, kSubtract, kMultiply, kDivide, kModulo, kCeilDiv, kMin, kMax,
    kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual,
  };
  // clang-format on

  struct Node {
    Op op;
    std::array<uint16_t, 3> operands;
    int64_t value;  ///< A constant, or a symbol.
  };

  [[nodiscard]] int64_t evaluate(size_t index, const Scope& scope) const {
    const Node& node = nodes_[index];
    if (node.op == Op::kConstant) return node.value;
    if (node.op == Op::kSymbol) return scope[node.value];
    return apply(node, scope);
  }
  [[nodiscard]] int64_t apply(const Node& node, const Scope& scope) const;
  [[nodiscard]] int64_t combine(Op op, int64_t a, int64_t b) const;
  [[nodiscard]] int64_t total(const Node& node, const Scope& scope) const;

  std::vector<Node> nodes_;  ///< Operands come before their operator, so the last is the root.
  Varies varies_;
  std::string text_;
};

}  // namespace warpfit::core
