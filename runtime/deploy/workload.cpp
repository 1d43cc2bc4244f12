#include "runtime/deploy/workload.hpp"

#include <fcntl.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "cache/file.hpp"
#include "runtime/support/error.hpp"

// Some malformed files break toml++'s assertions on the way to its error. They must neither abort
// nor, as they do with NDEBUG, become assumptions.
#undef NDEBUG
#define TOML_ASSERT(condition) static_cast<void>(0)
#define TOML_ENABLE_FORMATTERS 0
#define TOML_MAX_NESTED_VALUES 8
#include <toml++/toml.h>

namespace warpfit::core {
namespace {

constexpr std::string_view kExample = R"(my_kernel.any = { n = [1, 8192], Elem = "bf16" })";

/// The parser recurses for each dot of a key, and a key is never longer than its line.
void check_limits(std::string_view text, const std::string& origin) {
  if (text.size() > kMaxWorkloadBytes) {
    fail(WF_ERROR_ARGUMENT, "{}: a workload may have at most {} bytes", origin, kMaxWorkloadBytes);
  }
  if (text.find('\0') != std::string_view::npos) {
    fail(WF_ERROR_ARGUMENT, "{}: the file holds NUL bytes; a workload is UTF-8 text", origin);
  }
  for (size_t begin = 0, line = 1; begin < text.size(); ++line) {
    const size_t end = std::min(text.find('\n', begin), text.size());
    if (end - begin > kMaxWorkloadLineBytes) {
      fail(WF_ERROR_ARGUMENT, "{}:{}: a line may have at most {} bytes", origin, line,
           kMaxWorkloadLineBytes);
    }
    begin = end + 1;
  }
}

/// Only comments have a use for more than ASCII, and elsewhere letters such as "ö" lead toml++ into
/// code that it has marked unreachable.
std::string as_ascii(std::string_view text) {
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::string ascii(text);
  std::ranges::replace_if(ascii, [](unsigned char c) { return c > 127; }, '?');
  return ascii;
}

toml::table parse_toml(std::string_view text, const std::string& origin) {
  try {
    return toml::parse(as_ascii(text));
  } catch (const toml::parse_error& error) {
    const bool saw_stand_in = error.description().find("'?'") != std::string_view::npos;
    fail(WF_ERROR_ARGUMENT, "{}:{}: {}{}", origin, error.source().begin.line, error.description(),
         saw_stand_in ? " (outside comments, a workload is ASCII)" : "");
  }
}

class Reader {
 public:
  explicit Reader(const std::string& origin) : origin_(origin) {}

  [[nodiscard]] std::vector<Entry> entries(const toml::table& root) const {
    std::multimap<toml::source_index, Entry> by_line;
    for (const auto& [name, lines] : root) {
      for (const auto& [label, line] : table(lines)) {
        Entry entry{std::string(name.str()), std::string(label.str()), {}, place(line)};
        for (const auto& [key, node] : table(line)) {
          entry.values.emplace_back(key.str(), value(key.str(), node));
        }
        by_line.emplace(line.source().begin.line, std::move(entry));
      }
    }
    std::vector<Entry> all;
    all.reserve(by_line.size());
    for (auto& [line, entry] : by_line) all.push_back(std::move(entry));
    return all;
  }

 private:
  [[nodiscard]] std::string place(const toml::node& node) const {
    return fmt::format("{}:{}", origin_, node.source().begin.line);
  }

  [[nodiscard]] const toml::table& table(const toml::node& node) const {
    if (const toml::table* found = node.as_table()) return *found;
    fail(WF_ERROR_ARGUMENT, "{}: a line must be TEMPLATE.LABEL = {{ ... }}, such as: {}",
         place(node), kExample);
  }

  [[nodiscard]] Entry::Value value(std::string_view key, const toml::node& node) const {
    if (const auto* whole = node.as_integer()) return whole->get();
    if (const auto* flag = node.as_boolean()) return int64_t{flag->get()};
    if (const auto* real = node.as_floating_point()) return real->get();
    if (const auto* text = node.as_string()) return text->get();
    const toml::array* ends = node.as_array();
    if (ends != nullptr && ends->size() == 2 && ends->is_homogeneous<int64_t>()) {
      const Range range{ends->front().as_integer()->get(), ends->back().as_integer()->get()};
      if (range.low <= range.high) return range;
    }
    fail(WF_ERROR_ARGUMENT, "{}: '{}' must be a number, a dtype in quotes, or [lowest, highest]",
         place(node), key);
  }

  const std::string& origin_;
};

struct Speller {
  std::string operator()(int64_t whole) const { return fmt::format("{}", whole); }
  std::string operator()(double real) const {
    const std::string text = fmt::format("{:.7g}", real);
    const bool reads_as_integer = text.find_first_not_of("-0123456789") == std::string::npos;
    return reads_as_integer ? text + ".0" : text;
  }
  std::string operator()(const std::string& dtype) const { return fmt::format("\"{}\"", dtype); }
  std::string operator()(Range range) const {
    return fmt::format("[{}, {}]", range.low, range.high);
  }
};

}  // namespace

std::string Entry::line() const {
  if (values.empty()) return fmt::format("{}.{} = {{}}", name, label);
  std::vector<std::string> pairs;
  pairs.reserve(values.size());
  for (const auto& [key, value] : values) {
    pairs.push_back(fmt::format("{} = {}", key, std::visit(Speller(), value)));
  }
  return fmt::format("{}.{} = {{ {} }}", name, label, fmt::join(pairs, ", "));
}

std::vector<Entry> parse_workload(std::string_view text, const std::string& origin) {
  check_limits(text, origin);
  return Reader(origin).entries(parse_toml(text, origin));
}

std::vector<Entry> read_workload(const std::filesystem::path& path) {
  const cache::File file(path, O_RDONLY);
  return parse_workload(file.read(0, std::min<size_t>(file.size(), kMaxWorkloadBytes + 1)),
                        path.string());
}

}  // namespace warpfit::core
