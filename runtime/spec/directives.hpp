#pragma once

#include <string>
#include <string_view>
#include <vector>

// A file of C++ as the preprocessor first meets it: lines, comments and directives.
namespace warpfit::core {

struct Directive {
  int line;
  size_t begin;  ///< Where its '#' is.
  size_t end;
  std::string text;  ///< After the '#', with continued lines joined.
};

/// The same text however an editor saved it, so that it also hashes the same.
std::string normalized(std::string_view text, std::string_view origin);

/// Replaces all but the line breaks with spaces, so that lines and columns stay.
void blank(std::string& text, size_t begin, size_t end);

/// With its comments blanked.
std::string without_comments(std::string text);

/// `bare` has no comments.
std::vector<Directive> directives(std::string_view bare);

/// Leaves the comments on its lines, since a block comment that opens there must still close.
void blank_directive(std::string& text, std::string_view bare, const Directive& directive);

}  // namespace warpfit::core
