#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "runtime/spec/dtype.hpp"
#include "runtime/spec/expression.hpp"
#include "runtime/spec/symbols.hpp"
#include "runtime/spec/text.hpp"

// What a template's `#pragma warpfit` lines say, as plain data. docs/templates.md is the language.
namespace warpfit::core {

inline constexpr size_t kMaxParameters = 32;

/// A dtype, or a variable that stands for one.
struct Type {
  Dtype fixed = Dtype::kF32;
  std::optional<SymbolId> variable;

  [[nodiscard]] Dtype operator()(const Scope& scope) const {
    return variable ? static_cast<Dtype>(scope[*variable]) : fixed;
  }
};

struct TypeVariable {
  SymbolId symbol;
  std::vector<Type> allowed;  ///< Empty for any.
};

struct Axis {
  Expression size;
  std::optional<SymbolId> binds;  ///< The dimension that takes its value from this axis.
  bool may_broadcast = false;
};

struct ValueRange {
  Expression low;
  Expression high;
  bool sorted = false;
};

/// One argument of a call.
struct Parameter {
  std::string name;
  wf_role role = WF_ROLE_IN;
  SymbolId symbol = 0;
  Type type;
  std::optional<double> fallback;  ///< A scalar's or option's default.

  std::vector<Axis> axes;
  bool folds = false;  ///< The first axis takes any number of leading axes.
  bool strided = false;
  bool list = false;
  std::optional<SymbolId> presence;  ///< Set if the tensor is optional.
  std::optional<ValueRange> values;

  [[nodiscard]] bool is_tensor() const { return role <= WF_ROLE_INOUT; }
  [[nodiscard]] bool is_read() const { return role == WF_ROLE_IN || role == WF_ROLE_INOUT; }
  [[nodiscard]] bool is_written() const { return role == WF_ROLE_OUT || role == WF_ROLE_INOUT; }
  [[nodiscard]] bool is_optional() const { return presence || fallback; }
  [[nodiscard]] bool is_present(const Scope& scope) const {
    return !presence || scope[*presence] != 0;
  }
};

struct Workspace {
  std::string name;
  SymbolId symbol = 0;
  Type type;
  std::vector<Expression> sizes;
};

/// A `tma` line: a descriptor with which the copy engine moves boxes of a tensor.
struct TensorMap {
  std::string name;
  uint8_t parameter = 0;
  std::vector<Expression> box;  ///< A size for each of the tensor's axes.
  bool swizzled = false;
};

/// A `let`, which has one value, or a tunable.
struct Definition {
  SymbolId symbol;
  std::vector<Expression> values;
  std::vector<Expression> cpu_values;
};

struct Requirement {
  Expression condition;
  std::string message;
  size_t position;  ///< How many definitions stand above it. It guards those below.
};

/// What a kernel's parameter is given.
struct Field {
  enum class Kind : uint8_t {
    kTensor,
    kScalar,
    kWorkspace,
    kTensorMap,
    kSymbol,
    kBlock,
    kListBlock
  };

  Kind kind;
  uint8_t index = 0;  ///< Of the parameter, workspace, tensor map or symbol.
  bool per_member = false;
};

/// One `launch` line.
struct Stage {
  std::string kernel;
  std::string callee;  ///< The kernel with its namespaces and template arguments.
  /// The call's arguments in C++, if the line has them. Then no signature is read.
  std::optional<std::string> arguments;
  std::string header;  ///< Where the kernel's signature is, or else this line. Empty in the
                       ///< template's own file.
  int line = 0;
  std::vector<Field> fields;
  uint32_t tensor_maps = 0;  ///< How many of the fields are.
  size_t members = 0;  ///< How many members of the lists one launch serves; 0 if it takes no list.

  std::array<Expression, 3> grid;
  std::array<Expression, 3> block;
  Expression shared{0};
  Expression cluster{1};
  Expression occupancy{0};
  Expression condition{1};
  bool dependent = false;

  [[nodiscard]] int64_t threads(const Scope& scope) const {
    return block[0](scope) * block[1](scope) * block[2](scope);
  }
};

/// A `work` line: what a call must do, against which its speed is judged.
struct Work {
  std::optional<Expression> flops;
  std::optional<Expression> bytes;
};

struct Declaration {
  std::string name;
  Symbols symbols;
  std::vector<Parameter> parameters;
  std::vector<TypeVariable> types;
  std::vector<Workspace> workspaces;
  std::vector<TensorMap> tensor_maps;
  std::vector<Definition> definitions;  ///< In order: each may use those before it.
  std::vector<Requirement> requirements;
  std::vector<Stage> stages;
  std::optional<double> tolerance;
  Work work;
  std::vector<SymbolId> key;  ///< The symbols that are in the key.

  /// The bytes in a row of the map's box.
  [[nodiscard]] int64_t row_bytes(const TensorMap& map, const Scope& scope) const {
    return map.box.back()(scope) * info(parameters[map.parameter].type(scope)).bytes;
  }
};

/// Throws WF_ERROR_TEMPLATE with the file and line.
Declaration parse_declaration(const TemplateText& text);

}  // namespace warpfit::core
