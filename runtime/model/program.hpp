#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "runtime/spec/dtype.hpp"
#include "runtime/spec/expression.hpp"

// An exported model's plan.json, as plain data. docs/formats.md is the format.
namespace warpfit::core {

inline constexpr int kProgramVersion = 1;
inline constexpr size_t kMaxProgramBytes = size_t{64} << 20;

/// A dense tensor that the steps read or write.
struct Storage {
  enum class Role : uint8_t { kInput, kOutput, kCache, kWeight, kScratch };

  Role role;
  std::string name;  ///< Empty for scratch.
  Dtype dtype;
  std::vector<Expression> shape;

  /// Whether the caller gives its memory.
  [[nodiscard]] bool is_port() const { return role <= Role::kCache; }
};

/// A template's tensor argument. Its numbers count elements.
struct View {
  size_t storage;
  Expression offset;
  std::vector<Expression> shape;
  std::vector<Expression> strides;
};

struct Step {
  using Operand = std::variant<View, Expression, double>;

  size_t kernel;
  Expression condition;  ///< Chooses among the steps that do one job for different sizes and cards.
  std::vector<std::pair<std::string, Operand>> operands;
};

/// What makes a program a decoder.
struct Generation {
  std::vector<int64_t> end_tokens;
  int64_t max_tokens;
};

struct Program {
  Symbols
      symbols;  ///< The lengths follow the target's. One that no port has is 0 unless it is set.
  std::vector<Expression> requirements;
  std::vector<std::string> templates;
  std::vector<Storage> storages;
  std::vector<Step> steps;
  std::optional<Generation> generation;

  /// Throws WF_ERROR_ARGUMENT if there is none.
  [[nodiscard]] size_t port(std::string_view name) const;
};

/// Checks all that does not depend on the lengths. Throws WF_ERROR_ARGUMENT, naming `file`.
Program parse_program(std::string_view text, std::string_view file);

}  // namespace warpfit::core
