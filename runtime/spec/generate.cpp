#include "runtime/spec/generate.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <utility>

namespace warpfit::core {
namespace {

/// NVRTC honours a kernel's `__restrict__` only for pointers that are parameters of the entry
/// itself. Without that, no load can move above a store.
constexpr std::string_view kEntryApart = R"(#ifdef WF_HOST
#define WF_ENTRY_APART(symbol, threads, blocks, Params, ...) WF_ENTRY(symbol, threads, blocks, Params)
#define WF_APART(name) params.name
#else
#define WF_ENTRY_APART(symbol, threads, blocks, Params, ...) \
  extern "C" __attribute__((global)) __attribute__((launch_bounds(threads, blocks))) \
  void symbol(__VA_ARGS__)
#define WF_APART(name) wf_##name
#endif
)";

/// How the generated code names what lib/base.cuh has. A file for nvcc has names of its own, which
/// those must not clash with, and CUDA's 16-bit types.
struct Dialect {
  bool is_for_nvcc;

  [[nodiscard]] std::string prelude() const {
    std::string include = fmt::format("#include \"{}\"\n", kBaseHeader);
    if (!is_for_nvcc) return include;
    return fmt::format("namespace warpfit {{\n{}}}\nstruct __half;\nstruct __nv_bfloat16;\n{}",
                       include, kEntryApart);
  }

  [[nodiscard]] std::string name(std::string_view own) const {
    return fmt::format("{}{}", is_for_nvcc ? "warpfit::" : "", own);
  }

  [[nodiscard]] std::string type(Dtype dtype) const {
    if (is_for_nvcc && dtype == Dtype::kF16) return "__half";
    if (is_for_nvcc && dtype == Dtype::kBf16) return "__nv_bfloat16";
    if (is_for_nvcc && dtype == Dtype::kF8E4M3) return "struct __nv_fp8_e4m3";
    if (is_for_nvcc && dtype == Dtype::kF8E5M2) return "struct __nv_fp8_e5m2";
    if (is_f8(dtype)) return fmt::format("struct {}", info(dtype).name);  // lib/f8.cuh has them.
    return dtype == Dtype::kBool ? "bool" : name(info(dtype).name);
  }
};

/// The type of a `tma` parameter, which tells lib/tma.cuh the box. The host needs no alignment.
std::string define_tensor_map(const Declaration& declaration, Dialect dialect) {
  if (declaration.tensor_maps.empty()) return "";
  constexpr std::string_view kType =
      "template <typename T, int SWIZZLE, int... BOX> "
      "struct alignas(WF_SM ? 64 : 8) TensorMap { unsigned long long words[16]; };";
  return dialect.is_for_nvcc ? fmt::format("namespace warpfit {{ {} }}\n", kType)
                             : fmt::format("{}\n", kType);
}

std::string constants(const Declaration& declaration, const Scope& scope, Dialect dialect) {
  std::string code;
  for (size_t id = 0; id < declaration.symbols.size(); ++id) {
    const Symbol& symbol = declaration.symbols[id];
    const int64_t value = scope[id];
    if (symbol.kind == Symbol::Kind::kType) {
      code += fmt::format("using {} = {};\n", symbol.name, dialect.type(static_cast<Dtype>(value)));
    } else if (symbol.is_constant()) {
      code += fmt::format("[[maybe_unused]] constexpr {} {} = {};\n",
                          value == static_cast<int32_t>(value) ? "int" : dialect.name("i64"),
                          symbol.name, value);
    }
  }
  return code;
}

/// Makes macros of the constants that an #if tests, as nvcc's -D would. The others are not, so that
/// their names stay free for template parameters. The library, which has many, sees none.
std::string define_tested(const Declaration& declaration, const TemplateText& text,
                          const Scope& scope, std::vector<SourceFile>& headers) {
  std::string definitions;
  std::string removals;
  for (size_t id = 0; id < declaration.symbols.size(); ++id) {
    const Symbol& symbol = declaration.symbols[id];
    if (!symbol.is_constant() || !text.tested.contains(symbol.name)) continue;
    const bool is_int = scope[id] == static_cast<int32_t>(scope[id]);
    definitions += fmt::format("#define {} {}{}\n", symbol.name, scope[id], is_int ? "" : "LL");
    removals += fmt::format("#undef {}\n", symbol.name);
  }
  // NVRTC has no push_macro, so the outermost of the library's headers puts them back.
  for (size_t index = 0; index < headers.size() && !definitions.empty(); ++index) {
    auto& [name, code] = headers[index];
    if (!name.starts_with(kLibraryFolder) || name == kBaseHeader) continue;
    code = fmt::format(
        "#ifndef WF_OUTERMOST\n#define WF_OUTERMOST {0}\n{1}#endif\n#line 1\n{2}"
        "#if WF_OUTERMOST == {0}\n#undef WF_OUTERMOST\n{3}#endif\n",
        index, removals, code, definitions);
  }
  return definitions;
}

/// Has the compiler confirm what the runtime took the text to mean.
std::string checks(const Declaration& declaration, const TemplateText& text, const Scope& scope) {
  std::string code;
  for (const Pragma& pragma : text.pragmas) {
    if (pragma.witness.empty()) continue;
    code += fmt::format(
        "#ifndef {}\n#line {} \"{}\"\n#error an #if drops this line, but the declaration is read "
        "before any macro has a value: only #if 0 can drop one of its lines\n#endif\n",
        pragma.witness, pragma.line, pragma.header.empty() ? text.name + ".cu" : pragma.header);
  }
  for (size_t id = 0; id < declaration.symbols.size(); ++id) {
    const Symbol& symbol = declaration.symbols[id];
    if (!symbol.is_constant() || !text.macros.contains(symbol.name)) continue;
    code += fmt::format(
        "static_assert(({0}) == {1}, \"a #define overrides {0}, which the declaration sets: put "
        "it under #ifndef {0}\");\n",
        symbol.name, scope[id]);
  }
  return code;
}

struct Member {
  std::string type;
  std::string name;
};

Member member_for(const Field& field, const Declaration& declaration, const Scope& scope,
                  Dialect dialect) {
  if (field.kind == Field::Kind::kSymbol)
    return {dialect.name("i64"), declaration.symbols[field.index].name};
  if (field.kind == Field::Kind::kWorkspace) {
    const Workspace& workspace = declaration.workspaces[field.index];
    return {fmt::format("{}*", dialect.type(workspace.type(scope))), workspace.name};
  }
  if (field.kind == Field::Kind::kTensorMap) {
    const TensorMap& map = declaration.tensor_maps[field.index];
    std::string type = fmt::format("TensorMap<{}, {}",
                                   dialect.type(declaration.parameters[map.parameter].type(scope)),
                                   map.swizzled ? declaration.row_bytes(map, scope) : 0);
    for (const Expression& size : map.box) type += fmt::format(", {}", size(scope));
    return {dialect.name(type + ">"), map.name};
  }
  const Parameter& parameter = declaration.parameters[field.index];
  std::string type = dialect.type(parameter.type(scope));
  if (parameter.role == WF_ROLE_IN) type = "const " + type;
  if (parameter.strided)
    return {dialect.name(fmt::format("Strided<{}, {}>", type, parameter.axes.size())),
            parameter.name};
  return {parameter.is_tensor() ? type + "*" : type, parameter.name};
}

/// Tells whether each of its fields is one word, and there are few enough to be passed apart.
bool has_single_words(const Stage& stage, const Declaration& declaration) {
  const auto is_word = [&](const Field& field) {
    using enum Field::Kind;
    if (field.kind == kSymbol || field.kind == kWorkspace) return true;
    return field.kind != kTensorMap && !declaration.parameters[field.index].strided;
  };
  return stage.members == 0 && stage.fields.size() <= Source::kMaxWordsApart &&
         std::ranges::all_of(stage.fields, is_word);
}

/// All on one line, so that a mismatch is reported at the kernel's signature. `file` is the rest of
/// the #line directive.
std::string entry(const Declaration& declaration, size_t index, const Scope& scope, Dialect dialect,
                  const std::string& file) {
  const Stage& stage = declaration.stages[index];
  const bool is_apart = dialect.is_for_nvcc && has_single_words(stage, declaration);
  std::string maps;
  std::string members;
  std::string parameters;
  std::string prologue;
  std::vector<std::string> arguments;
  std::vector<std::string> names;
  for (const Field& field : stage.fields) {
    if (field.kind == Field::Kind::kBlock) {
      arguments.emplace_back("wf_block - params.wf_first[wf_member]");
      names.emplace_back("block");
    } else if (field.kind == Field::Kind::kListBlock) {
      arguments.emplace_back("wf_block");
      names.emplace_back("list_block");
    } else {
      const auto [type, name] = member_for(field, declaration, scope, dialect);
      const std::string extent = field.per_member ? fmt::format("[{}]", stage.members) : "";
      if (field.kind == Field::Kind::kTensorMap) {
        maps += fmt::format("{} {}; ", type, name);
      } else {
        members += fmt::format("alignas(8) {} {}{}; ", type, name, extent);
      }
      if (is_apart) parameters += fmt::format(", {} wf_{}", type, name);
      const std::string_view member = field.per_member ? "[wf_member]" : "";
      arguments.push_back(is_apart ? fmt::format("WF_APART({})", name)
                                   : fmt::format("params.{}{}", name, member));
      names.push_back(name);
    }
  }
  if (stage.members != 0) {
    members += dialect.name(fmt::format("i64 wf_first[{}]; ", stage.members));
    prologue = fmt::format(
        "const {} wf_block = params.wf_first[0] + blockIdx.x; "
        "const int wf_member = {}(wf_block, params.wf_first); ",
        dialect.name("i64"), dialect.name("wf_member_of"));
  }
  std::string callee = stage.callee;
  if (stage.arguments) {  // They are evaluated where each value has its declared name.
    for (size_t i = 0; i < names.size(); ++i) {
      // The copy engine cannot read a thread's own copy of a descriptor.
      names[i].insert(0, stage.fields[i].kind == Field::Kind::kTensorMap ? "auto& " : "auto ");
    }
    callee = fmt::format("[]({}) {{ {}{}; }}", fmt::join(names, ", "), callee, *stage.arguments);
  }
  return fmt::format(
      "#line {}{}\nstruct wf_params_{} {{ {}}}; WF_ENTRY{}({}, {}, {}, wf_params_{}{}) {{ "
      "{}{}({}); }}\n",
      stage.line, file, index, maps + members, is_apart ? "_APART" : "",
      entry_symbol(declaration, index), stage.threads(scope), stage.occupancy(scope), index,
      parameters, prologue, callee, fmt::join(arguments, ", "));
}

}  // namespace

Source generate_source(const Declaration& declaration, const TemplateText& text,
                       const Configuration& configuration) {
  const std::string file = text.name + ".cu";
  const Scope& scope = configuration.scope;
  std::vector<SourceFile> headers = text.headers;
  const Dialect dialect{text.flags.is_for_nvcc};
  std::string code = fmt::format(
      "{}{}{}{}{}#line 1 \"{}\"\n{}", dialect.prelude(), define_tensor_map(declaration, dialect),
      constants(declaration, scope, dialect), define_tested(declaration, text, scope, headers),
      text.flags.macros, file, text.code);
  std::string reported;  // The header that diagnostics now name, as #line leaves it.
  for (size_t stage = 0; stage < declaration.stages.size(); ++stage) {
    const std::string& header = declaration.stages[stage].header;
    const bool moves = std::exchange(reported, header) != header;
    code += entry(declaration, stage, scope, dialect,
                  moves ? fmt::format(" \"{}\"", header.empty() ? file : header) : "");
  }
  code += checks(declaration, text, scope);
  // NVRTC would take a name that starts with a dash for an option.
  return {{file.starts_with('-') ? "_" + file : file, std::move(code)},
          std::move(headers),
          text.flags.options};
}

std::string entry_symbol(const Declaration& declaration, size_t stage) {
  const std::string& kernel = declaration.stages[stage].kernel;
  const bool repeated = std::ranges::count(declaration.stages, kernel, &Stage::kernel) > 1;
  return repeated ? fmt::format("wf_{}_{}", kernel, stage) : "wf_" + kernel;
}

}  // namespace warpfit::core
