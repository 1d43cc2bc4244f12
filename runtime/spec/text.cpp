#include "runtime/spec/text.hpp"

#include <algorithm>
#include <filesystem>
#include <ranges>
#include <utility>

#include "runtime/spec/conditions.hpp"
#include "runtime/spec/directives.hpp"
#include "runtime/spec/tokens.hpp"

namespace warpfit::core {
namespace {

constexpr size_t kMaxFiles = 64;

std::string safe_stem(const std::string& origin) {
  std::string stem = std::filesystem::path(origin).stem().string().substr(0, 64);
  std::ranges::replace_if(stem, [](char c) { return !is_word(c) && c != '-'; }, '_');
  return stem.empty() ? "template" : stem;
}

std::vector<std::string> names_in(Tokens tokens) {
  std::vector<std::string> names;
  for (; !tokens.done(); tokens.expect(tokens.peek())) {
    if (tokens.at_name()) names.emplace_back(tokens.peek());
  }
  return names;
}

struct File {
  /// What the compiler knows the file as. A user's have no folder, so that no compiler's own rules
  /// of search can find another file, and none can be taken for an embedded one.
  [[nodiscard]] std::string alias() const {
    if (is_embedded) return path;
    std::string flat;
    for (const char c : path) {
      flat += c == '/' || c == '%' ? fmt::format("%{:X}", int{c}) : std::string(1, c);
    }
    return flat;
  }

  std::string path;  ///< From the template's folder. Empty for the template itself.
  std::string text;
  bool is_embedded = false;
};

/// Walks a template and its includes in the order in which the preprocessor will.
class Scanner {
 public:
  Scanner(TemplateText& result, const IncludeReaders& read) : result_(result), read_(read) {}

  void run(std::string_view text) && {
    bytes_ = text.size();
    const std::string quoted = fmt::format(R"("{}")", kBaseHeader);
    Tokens base(quoted, result_.origin);
    include({"", "", true}, base, Fate::kKept);
    result_.code = scan({"", normalized(text, result_.origin)}, Fate::kKept);
  }

 private:
  /// Returns the text that the compiler gets.
  std::string scan(const File& file, Fate outer) {
    std::string code = file.text;
    std::string bare = without_comments(code);
    std::vector<std::pair<size_t, std::string>> insertions;
    Conditions conditions(outer);
    size_t done = 0;
    for (const Directive& directive : directives(bare)) {
      const size_t unread = conditions.fate() == Fate::kDropped ? done : directive.begin;
      if (auto replacement = follow(file, directive, conditions)) {
        // A block comment that opens on this line must still close, so comments are left alone.
        for (size_t i = directive.begin; i < directive.end; ++i) {
          if (bare[i] != ' ' && bare[i] != '\n') code[i] = ' ';
        }
        insertions.emplace_back(directive.begin, std::move(*replacement));
      }
      blank(bare, unread, done = directive.end);
    }
    for (const auto& [at, text] : std::views::reverse(insertions)) code.insert(at, text);
    std::ranges::move(signatures(file.path, bare), std::back_inserter(result_.kernels));
    return code;
  }

  /// Returns the directive's replacement, if the compiler must not see it as it is.
  std::optional<std::string> follow(const File& file, const Directive& directive,
                                    Conditions& conditions) {
    Tokens tokens(directive.text, result_.place(file.path, directive.line));
    if (!tokens.at_name()) return std::nullopt;
    const std::string keyword = tokens.name("a directive");
    if (conditions.follow(keyword, tokens)) {
      if (conditions.fate() == Fate::kDropped) return std::nullopt;
      for (const std::string& name : names_in(tokens)) note_test(name, tokens.place());
      return answer_probes(file, keyword, tokens);
    }
    const Fate fate = conditions.fate();
    if (fate == Fate::kDropped) return std::nullopt;
    if (keyword == "include") return include(file, tokens, fate);
    if (keyword == "define" && tokens.at_name()) note_macro(tokens);
    if (keyword != "pragma" || !tokens.accept("warpfit")) return std::nullopt;

    if (!conditions.admit_declaration()) {
      tokens.fail(
          "the declaration is read before any macro has a value, so #if cannot choose its "
          "lines. Use '? :' or when()");
    }
    const std::string witness =
        fate == Fate::kKept ? "" : fmt::format("WF_DECLARED_{}", result_.pragmas.size());
    const char* end = directive.text.data() + directive.text.size();
    result_.pragmas.push_back({file.path, directive.line, {tokens.peek().data(), end}, witness});
    return witness.empty() ? "" : "#define " + witness;
  }

  // ---- Macros ----

  void note_test(const std::string& name, const std::string& place) {
    for (std::vector<std::string> waiting{name}; !waiting.empty();) {
      const std::string next = std::move(waiting.back());
      waiting.pop_back();
      result_.tested.try_emplace(next, place);
      if (auto body = untested_bodies_.extract(next))
        std::ranges::move(body.mapped(), std::back_inserter(waiting));
    }
  }

  void note_macro(Tokens& definition) {
    const std::string name = definition.name("a macro");
    result_.macros.insert(name);
    std::ranges::move(names_in(definition), std::back_inserter(untested_bodies_[name]));
    // A header that is included twice may test a macro that is defined in between.
    if (result_.tested.contains(name)) note_test(name, definition.place());
  }

  // ---- Includes ----

  /// As nvcc would look, if it had the template's folder and then warpfit's on its path.
  [[nodiscard]] std::optional<File> find(const File& includer, const std::string& name) const {
    if (name.starts_with('/')) return std::nullopt;
    if (!includer.is_embedded && read_.own) {
      const std::filesystem::path folder = std::filesystem::path(includer.path).parent_path();
      for (const std::string& path : {(folder / name).string(), name}) {
        if (auto own = read_.own(path)) return File{std::move(own->name), std::move(own->text)};
      }
    }
    auto text = read_.embedded(name);
    return text ? std::optional(File{name, std::move(*text), true}) : std::nullopt;
  }

  std::optional<std::string> include(const File& includer, Tokens& tokens, Fate fate) {
    // Where an #if may drop the line, only the compiler can tell whether it is a fault.
    const auto refuse = [&](const std::string& reason) {
      if (fate == Fate::kKept) tokens.fail("{}", reason);
      return "#error " + reason;
    };
    if (tokens.peek() == "<")
      return refuse(R"(no CUDA or standard header is available; see "lib/" in the template guide)");
    if (!tokens.peek().starts_with('"')) return refuse("an include must name its file in quotes");
    const std::string name = tokens.quoted();
    if (name.starts_with('/'))
      return refuse(fmt::format(R"(include "{}" by a path relative to the template)", name));
    auto file = find(includer, name);
    if (!file) return refuse(fmt::format(R"(cannot read "{}", which it includes)", name));

    const std::string alias = file->alias();
    if (std::ranges::count(result_.headers, alias, &SourceFile::name) == 0)
      add(std::move(*file), tokens, fate);
    return alias == name ? std::nullopt : std::optional(fmt::format(R"(#include "{}")", alias));
  }

  void add(File file, const Tokens& place, Fate fate) {
    std::vector<SourceFile>& headers = result_.headers;
    bytes_ += file.text.size();
    if (bytes_ > kMaxTemplateBytes || headers.size() + 1 == kMaxFiles) {
      place.fail("a template with its includes may have at most {} files and {} bytes", kMaxFiles,
                 kMaxTemplateBytes);
    }
    const size_t index = headers.size();
    headers.push_back({file.alias(), ""});
    file.text = normalized(file.text, file.path);
    std::string code = scan(file, fate);
    if (file.alias() != file.path) code.insert(0, fmt::format("#line 1 \"{}\"\n", file.path));
    headers[index].text = std::move(code);
  }

  /// Puts the answer in the place of each __has_include, since the compiler has other files.
  [[nodiscard]] std::optional<std::string> answer_probes(const File& includer,
                                                         const std::string& keyword,
                                                         Tokens tokens) const {
    std::string line = "#" + keyword + " ";
    std::string_view rest = tokens.peek();
    bool has_probe = false;
    while (!tokens.done()) {
      if (tokens.peek() != "__has_include" || tokens.peek_second() != "(") {
        tokens.expect(tokens.peek());
        continue;
      }
      line.append(rest.data(), tokens.peek().data());
      tokens.expect("__has_include");
      tokens.expect("(");
      line += tokens.peek().starts_with('"') && find(includer, tokens.quoted()) ? "(1" : "(0";
      while (!tokens.done() && tokens.peek() != ")") tokens.expect(tokens.peek());
      rest = tokens.peek();
      tokens.expect(")");
      has_probe = true;
    }
    return has_probe ? std::optional(line + tokens.since(rest)) : std::nullopt;
  }

  TemplateText& result_;
  const IncludeReaders& read_;
  size_t bytes_ = 0;
  std::map<std::string, std::vector<std::string>> untested_bodies_;  ///< The names in each macro.
};

}  // namespace

std::string TemplateText::place(const std::string& header, int line) const {
  return fmt::format("{}:{}", header.empty() ? origin : header, line);
}

TemplateText scan_template(std::string origin, std::string_view text, const IncludeReaders& read) {
  if (text.size() > kMaxTemplateBytes) {
    fail(WF_ERROR_TEMPLATE, "{}: a template may have at most {} bytes", origin, kMaxTemplateBytes);
  }
  TemplateText result;
  result.name = safe_stem(origin);
  result.origin = std::move(origin);
  Scanner(result, read).run(text);
  return result;
}

}  // namespace warpfit::core
