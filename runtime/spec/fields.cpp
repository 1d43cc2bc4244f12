#include "runtime/spec/fields.hpp"

#include <algorithm>
#include <set>

namespace warpfit::core {
namespace {

/// The rest of kMaxWords is enough for every other name.
constexpr uint32_t kMaxTensorMaps = 12;

/// The template's only kernel or, if it has none itself, the only one that it includes.
std::string sole_kernel(const TemplateText& text, const Tokens& launch) {
  std::set<std::string> own;
  std::set<std::string> included;
  for (const Signature& kernel : text.kernels)
    (kernel.header.empty() ? own : included).insert(kernel.name);
  const std::set<std::string>& names = own.empty() ? included : own;
  if (names.empty()) launch.fail("the template has no __global__ function");
  if (names.size() > 1) launch.fail("say which kernel to launch, since there are several");
  return *names.begin();
}

const Signature& find_kernel(const std::string& name, const TemplateText& text,
                             const Tokens& launch) {
  const Signature* found = nullptr;
  for (const Signature& kernel : text.kernels) {
    if (kernel.name != name) continue;
    // Either may be the one that is compiled, and arguments are passed by their names.
    if (found != nullptr && kernel.parameters != found->parameters) {
      launch.fail("'{}' has other parameters at {} than at {}", name,
                  text.place(kernel.header, kernel.line), text.place(found->header, found->line));
    }
    if (found == nullptr) found = &kernel;
  }
  if (found == nullptr) launch.fail("there is no __global__ function '{}'", name);
  return *found;
}

Field find_field(const std::string& name, const Declaration& declaration, const Tokens& kernel) {
  const auto index_in = [&](const auto& items, auto member) {
    return static_cast<uint8_t>(std::ranges::find(items, name, member) - items.begin());
  };
  const auto id = declaration.symbols.find(name);
  if (!id) {
    if (name == "block") return {Field::Kind::kBlock};
    if (name == "list_block") return {Field::Kind::kListBlock};
    kernel.fail(
        "the kernel's parameter '{}' is not in the declaration. Use a declared name, or spell out "
        "the call, as in `launch kernel(x, y, n) grid(...) block(...)`",
        name);
  }
  switch (declaration.symbols[*id].kind) {
    case Symbol::Kind::kTensor: {
      const uint8_t index = index_in(declaration.parameters, &Parameter::name);
      return {Field::Kind::kTensor, index, declaration.parameters[index].list};
    }
    case Symbol::Kind::kInteger:
    case Symbol::Kind::kReal:
      return {Field::Kind::kScalar, index_in(declaration.parameters, &Parameter::name)};
    case Symbol::Kind::kWorkspace:
      return {Field::Kind::kWorkspace, index_in(declaration.workspaces, &Workspace::name)};
    case Symbol::Kind::kTensorMap:
      return {Field::Kind::kTensorMap, index_in(declaration.tensor_maps, &TensorMap::name)};
    default:
      if (is_upper(name[0]))
        kernel.fail(
            "'{}' is compiled in, so it needs no parameter. To pass it, write the arguments in the "
            "launch line",
            name);
      return {Field::Kind::kSymbol, *id};
  }
}

/// Passes over a bracket, and all up to the one that closes it.
void skip_brackets(Tokens& line, std::string_view opening, std::string_view closing) {
  line.expect(opening);
  for (int depth = 1; depth > 0; line.take()) {
    if (line.done()) line.unexpected(fmt::format("'{}'", closing));
    depth += int{line.peek() == opening} - int{line.peek() == closing};
  }
}

/// Each once. The compiler knows all other names itself.
std::vector<std::string> run_time_names_in(std::string_view code, const Declaration& declaration) {
  const bool has_lists = std::ranges::any_of(declaration.parameters, &Parameter::list);
  std::vector<std::string> names;
  for (Tokens tokens(code, ""); !tokens.done(); tokens.take()) {
    const std::string_view name = tokens.peek();
    const auto id = declaration.symbols.find(name);
    const bool is_passed = id ? !declaration.symbols[*id].is_constant() &&
                                    declaration.symbols[*id].kind != Symbol::Kind::kType
                              : has_lists && (name == "block" || name == "list_block");
    if (is_passed && std::ranges::count(names, name) == 0) names.emplace_back(name);
  }
  return names;
}

size_t words_of(const Field& field, const Declaration& declaration) {
  if (field.kind == Field::Kind::kBlock || field.kind == Field::Kind::kListBlock) return 0;
  if (field.kind != Field::Kind::kTensor) return 1;
  const Parameter& tensor = declaration.parameters[field.index];
  return tensor.strided ? tensor.axes.size() : 1;
}

}  // namespace

void read_callee(Stage& stage, Tokens& launch) {
  const std::string_view first = launch.peek();
  stage.kernel = launch.name("a kernel or 'grid'");
  while (launch.accept(":")) {
    launch.expect(":");
    stage.kernel = launch.name("a kernel");
  }
  if (launch.peek() == "<") skip_brackets(launch, "<", ">");
  stage.callee = launch.since(first);
  if (const std::string_view opening = launch.peek(); opening == "(") {
    skip_brackets(launch, "(", ")");
    stage.arguments = launch.since(opening);
  }
}

void connect_kernel(Stage& stage, const Declaration& declaration, const TemplateText& text,
                    const Tokens& launch) {
  std::vector<std::string> names;
  if (stage.arguments) {
    names = run_time_names_in(*stage.arguments, declaration);
  } else {
    if (stage.kernel.empty()) stage.callee = stage.kernel = sole_kernel(text, launch);
    const Signature& signature = find_kernel(stage.kernel, text, launch);
    stage.header = signature.header;
    stage.line = signature.line;
    names = signature.parameters;
  }
  const Tokens kernel("", text.place(stage.header, stage.line));
  for (const std::string& name : names) {
    if (std::ranges::count(names, name) > 1) {
      kernel.fail("the kernel has two parameters called '{}'", name);
    }
    stage.fields.push_back(find_field(name, declaration, kernel));
  }

  const bool over_lists = std::ranges::any_of(stage.fields, &Field::per_member);
  size_t fixed_words = 0;
  size_t member_words = 1;
  for (Field& field : stage.fields) {
    const size_t words = words_of(field, declaration);
    if (words == 0 && !over_lists) kernel.fail("'block' and 'list_block' need a list parameter");
    field.per_member |= over_lists && field.kind == Field::Kind::kSymbol &&
                        field.index == declaration.symbols.ragged;
    (field.per_member ? member_words : fixed_words) += words;
  }
  stage.tensor_maps = std::ranges::count(stage.fields, Field::Kind::kTensorMap, &Field::kind);
  if (stage.tensor_maps > (over_lists ? 0 : kMaxTensorMaps))
    kernel.fail("a kernel takes at most {} tensor maps, and none beside a list", kMaxTensorMaps);
  if (!over_lists) return;
  if (stage.grid[1].text() != "1" || stage.grid[2].text() != "1") {
    launch.fail("a launch over lists has a grid of one dimension");
  }
  stage.members = (kMaxWords - fixed_words) / member_words;
}

}  // namespace warpfit::core
