#include "runtime/spec/declaration.hpp"

#include <algorithm>
#include <tuple>

#include "runtime/spec/fields.hpp"
#include "runtime/support/tensor_map.hpp"

namespace warpfit::core {
namespace {

using Kind = Symbol::Kind;

constexpr size_t kMaxConfigurations = 65536;
constexpr size_t kMaxLines = 256;

bool is_constant_name(std::string_view name) { return is_upper(name[0]); }

class Parser {
 public:
  explicit Parser(const TemplateText& text) : text_(text) { result_.name = text.name; }

  Declaration parse() && {
    if (text_.pragmas.size() > kMaxLines) {
      fail(WF_ERROR_TEMPLATE, "{}: a declaration may have at most {} lines", text_.origin,
           kMaxLines);
    }
    std::vector<Tokens> launches;
    for (const Pragma& pragma : text_.pragmas) {
      Tokens line(pragma.text, text_.place(pragma.header, pragma.line));
      statement(line);
      if (!line.done()) line.unexpected("the end of the line");
      if (result_.stages.size() == launches.size()) continue;
      launches.push_back(line);
      std::tie(result_.stages.back().header, result_.stages.back().line) =
          std::tie(pragma.header, pragma.line);
    }
    if (launches.empty()) {
      fail(WF_ERROR_TEMPLATE, "{}: there is no '#pragma warpfit launch' line", text_.origin);
    }
    for (size_t i = 0; i < launches.size(); ++i) {
      connect_kernel(result_.stages[i], result_, text_, launches[i]);
    }
    finish(launches.front());
    check_conditions();
    return std::move(result_);
  }

 private:
  void statement(Tokens& line) {
    if (line.accept("in")) return tensor(line, WF_ROLE_IN);
    if (line.accept("out")) return tensor(line, WF_ROLE_OUT);
    if (line.accept("inout")) return tensor(line, WF_ROLE_INOUT);
    if (line.accept("workspace")) return workspace(line);
    if (line.accept("tma")) return tensor_map(line);
    if (line.accept("scalar")) return scalar(line);
    if (line.accept("option")) return option(line);
    if (line.accept("type")) return type_limits(line);
    if (line.accept("let")) return let(line);
    if (line.accept("tune")) return tune(line);
    if (line.accept("cpu")) return cpu(line);
    if (line.accept("require")) return require(line);
    if (line.accept("tolerance")) return tolerance(line);
    if (line.accept("work")) return work(line);
    if (line.accept("launch")) return launch(line);
    if (line.accept("nvcc")) return static_cast<void>(Flags().read(line));  // The scanner has them.
    line.unexpected(
        "in, out, inout, workspace, tma, scalar, option, type, let, tune, cpu, require, "
        "tolerance, work, launch or nvcc");
  }

  // ---- Arguments ----

  void tensor(Tokens& line, wf_role role) {
    Parameter& tensor = parameter(line, role, {line.name("the tensor's name"), Kind::kTensor, {}});
    line.expect("[");
    while (!line.accept("]")) {
      if (!tensor.axes.empty()) line.expect(",");
      if (tensor.axes.size() == WF_MAX_RANK) line.fail("a tensor has at most {} axes", WF_MAX_RANK);
      tensor.axes.push_back(axis(line));
      if (tensor.axes.size() == 1) tensor.folds = line.accept("...");
    }
    line.expect(":");
    tensor.type = type(line);
    while (!line.done()) tensor_flag(line, tensor);

    if (tensor.strided && tensor.axes.size() < 2)
      line.fail("only rows can be strided: it needs two axes");
    if (std::ranges::any_of(tensor.axes, &Axis::may_broadcast) &&
        (!tensor.strided || tensor.is_written() || tensor.axes.back().may_broadcast)) {
      line.fail("only the leading axes of a strided input can broadcast");
    }
    if (tensor.list) list(line, tensor);
  }

  Axis axis(Tokens& line) {
    const std::string_view after = line.peek_second();
    if (line.at_name() && (after == "," || after == "]" || after == "..." || after == "?")) {
      Tokens name(line.peek(), line.place());
      const SymbolId id = dimension(line);
      const bool may_broadcast = line.accept("?");
      const bool binds = symbols()[id].kind == Kind::kDimension && !may_broadcast;
      return {checked_size(name), binds ? std::optional(id) : std::nullopt, may_broadcast};
    }
    return {checked_size(line), std::nullopt};
  }

  SymbolId dimension(Tokens& line) {
    std::string name = line.name("a dimension");
    if (const auto id = symbols().find(name)) return *id;
    const bool at_run_time = !is_constant_name(name);
    return declare(
        line, {std::move(name), Kind::kDimension, {.with_call = at_run_time}, true, at_run_time});
  }

  /// A call is checked before any `let` has a value.
  Expression checked_size(Tokens& line) {
    Expression size = expression(line);
    for (const SymbolId id : size.symbols()) {
      if (symbols()[id].kind != Kind::kDimension && symbols()[id].kind != Kind::kOption) {
        line.fail("a tensor's size can use dimensions and options, but not '{}'",
                  symbols()[id].name);
      }
    }
    return size;
  }

  void tensor_flag(Tokens& line, Parameter& tensor) {
    if (line.accept("optional")) {
      std::string name = "HAS_" + tensor.name;
      for (char& c : name) c = is_lower(c) ? static_cast<char>(c - 'a' + 'A') : c;
      tensor.presence = declare(line, {name, Kind::kPresence, {}, true});
    } else if (line.accept("strided")) {
      tensor.strided = true;
    } else if (line.accept("list")) {
      tensor.list = true;
    } else if (line.accept("values")) {
      const std::vector<Expression> bounds = arguments(line, 2, 2);
      if (bounds[0].varies().with_configuration || bounds[1].varies().with_configuration) {
        line.fail("values() cannot depend on a tunable");
      }
      tensor.values = {bounds[0], bounds[1], line.accept("sorted")};
    } else {
      line.unexpected("optional, strided, list or values");
    }
  }

  void list(const Tokens& line, const Parameter& tensor) {
    if (tensor.strided) line.fail("the members of a list are dense");
    for (const Axis& axis : tensor.axes) {
      if (!axis.size.varies().with_call) continue;
      if (!axis.binds || (symbols().ragged && symbols().ragged != axis.binds)) {
        line.fail("lists can have one run-time dimension between them, written plainly");
      }
      symbols().ragged = axis.binds;
    }
  }

  void workspace(Tokens& line) {
    Workspace workspace;
    workspace.name = line.name("the workspace's name");
    workspace.symbol = declare(line, {workspace.name, Kind::kWorkspace, {}});
    line.expect("[");
    workspace.sizes = expressions(line);
    line.expect("]");
    line.expect(":");
    workspace.type = type(line);
    result_.workspaces.push_back(std::move(workspace));
  }

  void tensor_map(Tokens& line) {
    TensorMap map;
    map.name = line.name("the tensor map's name");
    line.expect("=");
    const std::string name = line.name("a tensor");
    const auto tensor = std::ranges::find(result_.parameters, name, &Parameter::name);
    if (tensor == result_.parameters.end() || !tensor->is_tensor())
      line.fail("'{}' is not a tensor argument above this line", name);
    if (tensor->list || std::ranges::any_of(tensor->axes, &Axis::may_broadcast))
      line.fail("a tensor map cannot describe a list, or a tensor that may be broadcast");
    map.parameter = static_cast<uint8_t>(tensor - result_.parameters.begin());
    line.expect("box");
    map.box = fixed_arguments(line, TensorMapFields::kMaxRank);
    if (map.box.size() != tensor->axes.size())
      line.fail("the box needs a size for each of the {} axes of '{}'", tensor->axes.size(), name);
    map.swizzled = line.accept("swizzled");
    declare(line, {map.name, Kind::kTensorMap, {}});
    result_.tensor_maps.push_back(std::move(map));

    imply(line, R"(SM >= 90 || SM == 0 "TMA needs Hopper or a later card")");
    imply(line, fmt::format(R"(aligned(16, {}) "TMA reads rows in steps of 16 bytes")", name));
  }

  void scalar(Tokens& line) {
    std::string name = line.name("the scalar's name");
    line.expect(":");
    const auto dtype = dtype_named(line.peek());
    if (!dtype || info(*dtype).bytes < 4) line.unexpected("f32, f64, i32 or i64");
    line.expect(line.peek());
    const Kind kind = is_floating(*dtype) ? Kind::kReal : Kind::kInteger;
    Parameter& scalar =
        parameter(line, WF_ROLE_SCALAR, {std::move(name), kind, {.with_call = true}});
    scalar.type.fixed = *dtype;
    if (line.accept("="))
      scalar.fallback = kind == Kind::kReal ? line.number() : whole_number(line);
  }

  void option(Tokens& line) {
    Parameter& option =
        parameter(line, WF_ROLE_OPTION, {constant_name(line), Kind::kOption, {}, true});
    option.type.fixed = Dtype::kI64;
    if (line.accept("=")) option.fallback = whole_number(line);
  }

  static double whole_number(Tokens& line) {
    const double sign = line.accept("-") ? -1 : 1;
    const int64_t value = line.integer();
    if (value > INT32_MAX) line.fail("a default must fit 32 bits");
    return sign * static_cast<double>(value);
  }

  Parameter& parameter(const Tokens& line, wf_role role, const Symbol& symbol) {
    if (result_.parameters.size() == kMaxParameters) {
      line.fail("a template may have at most {} arguments", kMaxParameters);
    }
    Parameter& added = result_.parameters.emplace_back();
    added.name = symbol.name;
    added.role = role;
    added.symbol = declare(line, symbol);
    return added;
  }

  // ---- Types ----

  Type type(Tokens& line) {
    std::string name = line.name("a type");
    if (const auto dtype = dtype_named(name)) return {*dtype, std::nullopt};
    if (const auto id = symbols().find(name)) {
      if (symbols()[*id].kind != Kind::kType) line.fail("'{}' is not a type", name);
      return {{}, id};
    }
    if (!is_upper(name[0])) {
      line.fail("'{}' is no dtype (such as f32, bf16 or i64), and a type variable is capitalised",
                name);
    }
    result_.types.push_back({declare(line, {std::move(name), Kind::kType, {}, true}), {}});
    return {{}, result_.types.back().symbol};
  }

  void type_limits(Tokens& line) {
    const auto variable = type(line).variable;
    if (!variable) line.fail("only a type variable can be limited");
    line.expect("=");
    std::vector<Type> allowed;
    do {
      allowed.push_back(type(line));
      if (allowed.back().variable >= variable) line.fail("a type can name only earlier variables");
    } while (line.accept(","));
    std::ranges::find(result_.types, *variable, &TypeVariable::symbol)->allowed = allowed;
  }

  // ---- The search space ----

  void let(Tokens& line) {
    const std::string name = line.name("a name");
    line.expect("=");
    Expression value = expression(line);
    if (is_constant_name(name) && (value.varies().with_call || value.varies().with_device)) {
      line.fail("'{}' is only known at run time, so its name must be lower-case", name);
    }
    const SymbolId id = declare(line, {name, Kind::kLet, value.varies()});
    result_.definitions.push_back({id, {std::move(value)}, {}});
  }

  void tune(Tokens& line) {
    const std::string name = constant_name(line);
    std::vector<Expression> values = tunable_values(line);
    const SymbolId id = declare(line, {name, Kind::kTunable, {.with_configuration = true}});
    result_.definitions.push_back({id, std::move(values), {}});
  }

  void cpu(Tokens& line) {
    const std::string name = line.name("a tunable");
    const auto id = symbols().find(name);
    if (!id || symbols()[*id].kind != Kind::kTunable) line.fail("'{}' is not a tunable", name);
    std::vector<Expression> values = tunable_values(line);
    for (const Expression& value : values) {
      for (const SymbolId used : value.symbols()) {
        if (used >= *id) line.fail("'{}' is not declared above '{}'", symbols()[used].name, name);
      }
    }
    std::ranges::find(result_.definitions, *id, &Definition::symbol)->cpu_values =
        std::move(values);
  }

  std::vector<Expression> tunable_values(Tokens& line) {
    line.expect("=");
    std::vector<Expression> values = expressions(line);
    for (const Expression& value : values) put_in_key(line, value);
    return values;
  }

  /// The kernel may rely on a tunable that was made from a size, so no other size can share it.
  void put_in_key(Tokens& line, const Expression& value) {
    for (const SymbolId id : value.symbols()) {
      Symbol& symbol = symbols()[id];
      if (!symbol.varies.with_call || symbol.follows_key) continue;
      if (symbol.kind == Kind::kLet) {
        symbol.follows_key = true;
        put_in_key(line,
                   std::ranges::find(result_.definitions, id, &Definition::symbol)->values[0]);
      } else if (symbol.kind == Kind::kDimension) {
        symbol.is_bucketed = false;
      } else {
        line.fail("a tunable cannot depend on '{}', which is not in the key", symbol.name);
      }
    }
  }

  void require(Tokens& line) {
    Expression condition = expression(line);
    if (condition.varies().with_call && condition.varies().with_configuration) {
      line.fail(
          "a requirement cannot tie a tunable to a run-time value: one winner serves many sizes");
    }
    result_.requirements.push_back(
        {std::move(condition), line.done() ? "" : line.quoted(), result_.definitions.size()});
  }

  void tolerance(Tokens& line) {
    result_.tolerance = line.number();
    if (!(*result_.tolerance >= 0)) line.fail("a tolerance cannot be negative");
  }

  void work(Tokens& line) {
    do {
      const bool is_flops = line.accept("flops");
      if (!is_flops && !line.accept("bytes")) line.unexpected("flops or bytes");
      (is_flops ? result_.work.flops : result_.work.bytes) = arguments(line, 1, 1)[0];
    } while (!line.done());
  }

  // ---- Launches ----

  void launch(Tokens& line) {
    Stage& stage = result_.stages.emplace_back();
    if (line.peek() != "grid") read_callee(stage, line);
    if (line.done()) line.fail("a launch needs `grid(...) block(...)`, in place of <<<...>>>");
    line.expect("grid");
    std::ranges::copy(arguments(line, 1, 3), stage.grid.begin());
    line.expect("block");
    std::ranges::copy(fixed_arguments(line, 3), stage.block.begin());
    while (!line.done()) {
      if (line.accept("shared")) {
        stage.shared = fixed_arguments(line, 1)[0];
      } else if (line.accept("cluster")) {
        stage.cluster = fixed_arguments(line, 1)[0];
      } else if (line.accept("occupancy")) {
        stage.occupancy = fixed_arguments(line, 1)[0];
      } else if (line.accept("when")) {
        stage.condition = arguments(line, 1, 1)[0];
      } else if (line.accept("dependent")) {
        stage.dependent = true;
      } else {
        line.unexpected("shared, cluster, occupancy, when or dependent");
      }
    }
  }

  std::vector<Expression> fixed_arguments(Tokens& line, size_t most) {
    std::vector<Expression> values = arguments(line, 1, most);
    for (const Expression& value : values) {
      if (value.varies().with_call) line.fail("'{}' must be known when compiling", value.text());
    }
    return values;
  }

  // ---- The whole ----

  void finish(const Tokens& launch) {
    if (std::ranges::none_of(result_.parameters, &Parameter::is_written)) {
      launch.fail("the template has no 'out' or 'inout' tensor");
    }
    size_t configurations = 1;
    for (const Definition& definition : result_.definitions) {
      configurations *= std::max(definition.values.size(), definition.cpu_values.size());
      if (configurations > kMaxConfigurations) {
        launch.fail("the tunables make more than {} configurations", kMaxConfigurations);
      }
    }
    imply_alignment(launch);
    for (size_t id = 0; id < symbols().size(); ++id) {
      if (symbols()[id].in_key) result_.key.push_back(static_cast<SymbolId>(id));
    }
  }

  /// The preprocessor would take any other name than a constant's for 0.
  void check_conditions() {
    for (const auto& [name, place] : text_.tested) {
      const auto id = symbols().find(name);
      if (!id || symbols()[*id].is_constant() || text_.macros.contains(name)) continue;
      const bool is_type = symbols()[*id].kind == Kind::kType;
      fail(WF_ERROR_TEMPLATE, "{}: the preprocessor cannot test '{}', which is {}. Use 'if{}'",
           place, name, is_type ? "a type" : "not compiled in", is_type ? " constexpr" : "");
    }
  }

  /// A misaligned vector access would end CUDA for the whole process, so silence means "all".
  void imply_alignment(const Tokens& launch) {
    const auto vec = symbols().find("VEC");
    if (!vec || symbols()[*vec].kind != Kind::kTunable) return;
    std::string tensors;
    for (const Parameter& parameter : result_.parameters) {
      const auto is_of_it = [&](const TensorMap& map) {
        return &result_.parameters[map.parameter] == &parameter;
      };
      if (!parameter.is_tensor() || std::ranges::any_of(result_.tensor_maps, is_of_it)) continue;
      if (symbols()[parameter.symbol].in_key) return;
      tensors += ", " + parameter.name;
    }
    if (!tensors.empty()) imply(launch, fmt::format("aligned(VEC{})", tensors));
  }

  // ---- Shared pieces ----

  /// Adds a requirement that the line `cause` brings with it.
  void imply(const Tokens& cause, const std::string& requirement) {
    Tokens line(requirement, cause.place());
    require(line);
  }

  Symbols& symbols() { return result_.symbols; }

  SymbolId declare(const Tokens& line, Symbol symbol) {
    if (symbols().find(symbol.name)) line.fail("'{}' is already declared", symbol.name);
    if (symbols().size() == kMaxSymbols)
      line.fail("a template may have at most {} names", kMaxSymbols);
    return symbols().add(std::move(symbol));
  }

  static std::string constant_name(Tokens& line) {
    std::string name = line.name("a name");
    if (!is_constant_name(name)) line.fail("'{}' is compiled in, so it must be upper-case", name);
    return name;
  }

  Expression expression(Tokens& line) { return Expression::parse(line, symbols()); }

  std::vector<Expression> expressions(Tokens& line) {
    std::vector<Expression> list{expression(line)};
    while (line.accept(",")) list.push_back(expression(line));
    return list;
  }

  std::vector<Expression> arguments(Tokens& line, size_t least, size_t most) {
    line.expect("(");
    std::vector<Expression> list = expressions(line);
    if (list.size() < least) line.unexpected("','");
    if (list.size() > most) line.fail("expected at most {} values in parentheses", most);
    line.expect(")");
    return list;
  }

  const TemplateText& text_;
  Declaration result_;
};

}  // namespace

Declaration parse_declaration(const TemplateText& text) { return Parser(text).parse(); }

}  // namespace warpfit::core
