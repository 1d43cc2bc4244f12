#include "runtime/spec/host_code.hpp"

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "runtime/spec/directives.hpp"
#include "runtime/spec/tokens.hpp"

namespace warpfit::core {
namespace {

using Words = std::span<const std::string_view>;

/// A literal is one word, so that a brace in it does not count.
std::vector<std::string_view> words_of(std::string_view bare) {
  std::vector<std::string_view> words;
  for (size_t at = 0; (at = bare.find_first_not_of(" \t\n\f", at)) != std::string_view::npos;) {
    const char first = bare[at];
    size_t end = at + 1;
    if (is_word(first)) {
      const auto is_separator = [&](char c) { return is_digit(first) && c == '\''; };
      while (end < bare.size() && (is_word(bare[end]) || is_separator(bare[end]))) ++end;
    } else if (first == '"' || first == '\'') {
      while (end < bare.size() && bare[end] != first && bare[end] != '\n')
        end += bare[end] == '\\' ? 2 : 1;
      end = std::min(end + 1, bare.size());
    } else if (bare.substr(at, 3) == "<<<") {
      end = at + 3;
    }
    words.push_back(bare.substr(at, end - at));
    at = end;
  }
  return words;
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> choices) {
  return std::ranges::find(choices, word) != choices.end();
}

bool names_host_things(Words words) {
  for (size_t i = 0; i + 1 < words.size(); ++i) {
    const std::string_view word = words[i];
    const bool is_runtimes = word.starts_with("cuda") && word.size() > 4 && is_upper(word[4]);
    if (word == "<<<" || (word == "torch" && words[i + 1] == ":")) return true;
    if (words[i + 1] == "(" && (is_runtimes || word == "main")) return true;
  }
  return false;
}

/// A stretch of words that ends with a semicolon or a function's body.
struct Statement {
  Words words;
  Words head;  ///< Up to the body.
  bool is_function = false;
};

/// Cuts a file into the statements of its namespaces.
class Splitter {
 public:
  Splitter(Words words, const Macros& macros) : words_(words), macros_(macros.names()) {}

  /// Nothing if the brackets do not pair up, as when each branch of an #if opens one.
  std::optional<std::vector<Statement>> run() && {
    std::vector<Statement> statements;
    int namespaces = 0;
    while (at_ < words_.size()) {
      if (words_[at_] == "}") {
        --namespaces;
        ++at_;
      } else if (enter_namespace()) {
        ++namespaces;
      } else {
        statements.push_back(statement());
      }
    }
    return namespaces == 0 && is_balanced_ ? std::optional(statements) : std::nullopt;
  }

 private:
  [[nodiscard]] std::string_view peek(size_t ahead = 0) const {
    return at_ + ahead < words_.size() ? words_[at_ + ahead] : "";
  }

  bool enter_namespace() {
    size_t ahead = peek() == "inline" ? 1 : 0;
    const bool is_linkage = peek() == "extern" && peek(2) == "{";
    if (peek(ahead) != "namespace" && !is_linkage) return false;
    while (!is_one_of(peek(ahead), {"{", ";", ""})) ++ahead;
    if (peek(ahead) != "{") return false;
    at_ += ahead + 1;
    return true;
  }

  Statement statement() {
    const size_t begin = at_;
    const auto so_far = [&] { return words_.subspan(begin, at_ - begin); };
    if (macros_.contains(std::string(peek())) && peek(1) == "(") {
      ++at_;
      skip("(", ")");
      if (peek() != "{") return {so_far(), so_far()};  // It may declare anything.
      at_ = begin;
    }
    while (peek() == "template" && peek(1) == "<") {
      ++at_;
      skip("<", ">");
    }
    bool has_parameters = false;
    bool is_other = false;
    while (!is_one_of(peek(), {";", "}", ""})) {
      const bool is_function = has_parameters && !is_other;
      if (peek() == "{") {
        const Words head = so_far();
        skip("{", "}");
        if (is_function) return {so_far(), head, true};
      } else if (peek() == "(") {
        has_parameters = true;
        skip("(", ")");
      } else if (peek() == "operator") {
        for (++at_; !is_one_of(peek(), {"(", ";", ""});) ++at_;
      } else {
        is_other |= is_one_of(
            peek(), {"=", "struct", "class", "union", "enum", "typedef", "using", "static_assert"});
        ++at_;
      }
    }
    if (peek() == ";") ++at_;
    return {so_far(), so_far(), has_parameters && !is_other};
  }

  void skip(std::string_view opener, std::string_view closer) {
    int depth = 0;
    do {
      if (opener == "<" && peek() == "(") skip("(", ")");  // A comparison may stand in there.
      if (peek() == opener) ++depth;
      if (peek() == closer) --depth;
      is_balanced_ &= at_ < words_.size();
      at_ = std::min(at_ + 1, words_.size());
    } while (depth > 0 && is_balanced_);
  }

  Words words_;
  std::set<std::string> macros_;
  size_t at_ = 0;
  bool is_balanced_ = true;
};

/// A macro of CUDA's headers or of a flag is known only by its name.
bool is_for_devices(Words head, const Macros& macros) {
  const auto marks = [](const std::string& name) {
    return is_one_of(name,
                     {"__global__", "__device__", "__constant__", "__shared__", "constexpr"}) ||
           name.ends_with("DEVICE");
  };
  return std::ranges::any_of(head, [&](std::string_view word) {
    return std::ranges::any_of(macros.reached_from(std::string(word)), marks);
  });
}

}  // namespace

bool shows_host_code(std::string_view bare) { return names_host_things(words_of(bare)); }

void blank_host_code(std::string& code, std::string_view bare, const Macros& macros) {
  const std::vector<std::string_view> words = words_of(bare);
  const std::string uncommented = without_comments(code);
  const std::vector<Directive> all = directives(uncommented);
  const auto offset = [&](const char* place) { return static_cast<size_t>(place - bare.data()); };
  for (const Statement& statement :
       Splitter(words, macros).run().value_or(std::vector<Statement>())) {
    const bool is_hosts = statement.is_function || names_host_things(statement.words);
    if (!is_hosts || is_for_devices(statement.head, macros)) continue;
    for (const std::string_view word : statement.words)
      blank(code, offset(word.begin()), offset(word.end()));
    // One such as `unroll` would be left with nothing to apply to.
    for (const Directive& directive : all) {
      const bool is_within = directive.begin > offset(statement.words.front().begin()) &&
                             directive.end < offset(statement.words.back().end());
      if (is_within && Tokens(directive.text, "").peek() == "pragma")
        blank_directive(code, uncommented, directive);
    }
  }
}

}  // namespace warpfit::core
