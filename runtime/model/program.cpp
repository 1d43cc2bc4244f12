#include "runtime/model/program.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "runtime/model/json.hpp"

namespace warpfit::core {
namespace {

constexpr size_t kMaxLengths = 32;
constexpr size_t kMaxTemplates = 4096;
constexpr size_t kMaxNameBytes = 128;
constexpr auto kRoles =
    std::to_array<std::string_view>({"input", "output", "cache", "weight", "scratch"});

/// A template's name becomes a path, and a length's is parsed.
const std::string& word_of(const Json& value) {
  const auto& text = value.get_ref<const std::string&>();
  if (text.empty() || text.size() > kMaxNameBytes || !std::ranges::all_of(text, is_word))
    fail(WF_ERROR_ARGUMENT, "'{:.40}' is not a name of letters, digits and '_'", text);
  return text;
}

class Reader {
 public:
  Program read(const Json& document) && {
    check_version(document);
    for (const Json& name : list_of(document, "lengths")) add_length(word_of(name));
    program_.requirements = expressions(document, "requires", SIZE_MAX);
    for (const Json& name : list_of(document, "templates"))
      program_.templates.push_back(word_of(name));
    if (program_.templates.size() > kMaxTemplates)
      fail(WF_ERROR_ARGUMENT, "a plan may have at most {} templates", kMaxTemplates);
    for (const Json& each : list_of(document, "buffers"))
      program_.storages.push_back(storage(each));
    for (const Json& each : list_of(document, "steps")) program_.steps.push_back(step(each));
    if (document.contains("generation"))
      program_.generation = generation(document.at("generation"));
    return std::move(program_);
  }

 private:
  static void check_version(const Json& document) {
    if (document.at("format") != "warpfit-plan")
      fail(WF_ERROR_ARGUMENT, "it is no plan of warpfit");
    const int64_t version = count_below(document.at("version"), INT32_MAX, "the version");
    if (version != kProgramVersion) {
      fail(WF_ERROR_ARGUMENT, "it has format {}, but this release reads {}. Upgrade warpfit",
           version, kProgramVersion);
    }
  }

  void add_length(const std::string& name) {
    Symbols& symbols = program_.symbols;
    if (symbols.find(name)) fail(WF_ERROR_ARGUMENT, "the length '{}' is already declared", name);
    if (symbols.size() > Symbols::kSharedLimit + kMaxLengths)
      fail(WF_ERROR_ARGUMENT, "a plan may have at most {} lengths", kMaxLengths);
    symbols.add({name, Symbol::Kind::kDimension, {.with_call = true}});
  }

  Expression expression(const Json& value) {
    if (value.is_number_unsigned()) return Expression(count_below(value, INT64_MAX, "a number"));
    if (value.is_number_integer()) return Expression(value.get<int64_t>());
    Tokens tokens(value.get_ref<const std::string&>(), "in an expression");
    Expression parsed = Expression::parse(tokens, program_.symbols);
    if (!tokens.done()) tokens.unexpected("its end");
    return parsed;
  }

  std::vector<Expression> expressions(const Json& object, const char* field, size_t most) {
    const Json::array_t& values = list_of(object, field);
    if (values.size() > most) fail(WF_ERROR_ARGUMENT, "a tensor has at most {} axes", most);
    std::vector<Expression> parsed;
    parsed.reserve(values.size());
    for (const Json& value : values) parsed.push_back(expression(value));
    return parsed;
  }

  Storage storage(const Json& entry) {
    const auto* role = std::ranges::find(kRoles, entry.at("role").get_ref<const std::string&>());
    const auto dtype = dtype_named(entry.at("dtype").get_ref<const std::string&>());
    if (role == kRoles.end() || !dtype)
      fail(WF_ERROR_ARGUMENT, "buffer {} has an unknown role or dtype", program_.storages.size());
    Storage made{static_cast<Storage::Role>(role - kRoles.begin()), "", *dtype,
                 expressions(entry, "shape", WF_MAX_RANK)};
    if (made.role == Storage::Role::kScratch) return made;
    made.name = entry.at("name").get<std::string>();
    if (!names_.emplace(made.is_port(), made.name).second)
      fail(WF_ERROR_ARGUMENT, "two buffers are named '{:.200}'", made.name);
    return made;
  }

  Step step(const Json& entry) {
    Step made{index(entry.at("template"), program_.templates.size(), "a step's template"),
              entry.contains("when") ? expression(entry.at("when")) : Expression(1),
              {}};
    for (const auto& [name, value] : entry.at("args").get_ref<const Json::object_t&>())
      made.operands.emplace_back(name, operand(value));
    return made;
  }

  Step::Operand operand(const Json& value) {
    if (value.is_number_float()) return value.get<double>();
    if (!value.is_object()) return expression(value);
    View view{index(value.at("buffer"), program_.storages.size(), "a view's buffer"),
              expression(value.at("offset")), expressions(value, "shape", WF_MAX_RANK),
              expressions(value, "strides", WF_MAX_RANK)};
    if (view.shape.size() != view.strides.size())
      fail(WF_ERROR_ARGUMENT, "step {} has a view without a stride for each axis",
           program_.steps.size());
    return view;
  }

  static size_t index(const Json& value, size_t count, std::string_view what) {
    return count_below(value, static_cast<int64_t>(count), what);
  }

  static Generation generation(const Json& entry) {
    Generation made{{}, count_below(entry.at("max_tokens"), INT32_MAX, "max_tokens")};
    for (const Json& token : list_of(entry, "end_tokens"))
      made.end_tokens.push_back(count_below(token, INT32_MAX, "a token"));
    return made;
  }

  Program program_;
  std::set<std::pair<bool, std::string>> names_;
};

}  // namespace

size_t Program::port(std::string_view name) const {
  std::vector<std::string_view> names;
  for (size_t index = 0; index < storages.size(); ++index) {
    if (!storages[index].is_port()) continue;
    if (storages[index].name == name) return index;
    names.push_back(storages[index].name);
  }
  fail(WF_ERROR_ARGUMENT, "the model has no tensor '{}'. It has: {}", name, fmt::join(names, ", "));
}

Program parse_program(std::string_view text, std::string_view file) {
  if (text.size() > kMaxProgramBytes)
    fail(WF_ERROR_ARGUMENT, "{}: a plan may have at most {} bytes", file, kMaxProgramBytes);
  return read_json(text, file, [](const Json& document) { return Reader().read(document); });
}

}  // namespace warpfit::core
