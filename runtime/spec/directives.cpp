#include "runtime/spec/directives.hpp"

#include <algorithm>
#include <span>

#include "runtime/support/error.hpp"

namespace warpfit::core {

std::string normalized(std::string_view text, std::string_view origin) {
  if (text.find('\0') != std::string_view::npos) {
    fail(WF_ERROR_TEMPLATE, "{}: the file holds NUL bytes; save it as UTF-8", origin);
  }
  if (text.starts_with("\xEF\xBB\xBF")) text.remove_prefix(3);
  std::string result;
  result.reserve(text.size() + 1);
  for (size_t i = 0; i < text.size(); ++i) {
    if (text.substr(i, 2) != "\r\n") result += text[i] == '\r' ? '\n' : text[i];
  }
  if (!result.ends_with('\n')) result += '\n';
  return result;
}

void blank(std::string& text, size_t begin, size_t end) {
  const auto part = std::span(text).subspan(begin, end - begin);
  std::ranges::replace_if(part, [](char c) { return c != '\n'; }, ' ');
}

std::string without_comments(std::string text) {
  for (size_t i = 0; i < text.size(); ++i) {
    const std::string_view here = std::string_view(text).substr(i);
    if (here.starts_with("//") || here.starts_with("/*")) {
      const std::string_view closer = here[1] == '/' ? "\n" : "*/";
      const size_t end = std::min(text.find(closer, i + 2), text.size() - closer.size());
      blank(text, i, end + closer.size());
      i = end;
    } else if (here[0] == '"' || here[0] == '\'') {
      for (++i; i < text.size() && text[i] != here[0] && text[i] != '\n'; ++i) {
        if (text[i] == '\\') ++i;
      }
    }
  }
  return text;
}

std::vector<Directive> directives(std::string_view bare) {
  std::vector<Directive> found;
  bool continued = false;
  int number = 1;
  for (size_t begin = 0; begin < bare.size(); ++number) {
    const size_t end = std::min(bare.find('\n', begin), bare.size());
    std::string_view line = bare.substr(begin, end - begin);
    line = line.substr(0, line.find_last_not_of(" \t") + 1);
    line.remove_prefix(std::min(line.find_first_not_of(" \t"), line.size()));
    if (continued || line.starts_with('#')) {
      if (!continued) {
        found.push_back({number, bare.find('#', begin), end, ""});
        line.remove_prefix(1);
      }
      continued = line.ends_with('\\');
      found.back().text.append(line.substr(0, line.size() - (continued ? 1 : 0))).append(" ");
      found.back().end = end;
    }
    begin = end + 1;
  }
  return found;
}

void blank_directive(std::string& text, std::string_view bare, const Directive& directive) {
  for (size_t i = directive.begin; i < directive.end; ++i) {
    if (bare[i] != ' ' && bare[i] != '\n') text[i] = ' ';
  }
}

}  // namespace warpfit::core
