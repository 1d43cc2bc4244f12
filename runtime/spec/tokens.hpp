#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "runtime/support/error.hpp"

namespace warpfit::core {

/// A cursor over the words of one declaration. It fails with the file and the line.
class Tokens {
 public:
  /// `place` is "file:line".
  Tokens(std::string_view text, std::string place);

  [[nodiscard]] bool done() const { return next_.empty(); }
  [[nodiscard]] std::string_view peek() const { return next_; }
  [[nodiscard]] std::string_view peek_second() const;
  [[nodiscard]] bool at_name() const;
  [[nodiscard]] const std::string& place() const { return place_; }

  std::string_view take();
  bool accept(std::string_view token);
  void expect(std::string_view token);
  std::string name(std::string_view what);
  int64_t integer();
  double number();
  std::string quoted();

  /// The text that was consumed since peek() returned `first`.
  [[nodiscard]] std::string since(std::string_view first) const;

  template <typename... Args>
  [[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) const {
    core::fail(WF_ERROR_TEMPLATE, "{}: {}", place_,
               fmt::format(format, std::forward<Args>(args)...));
  }
  [[noreturn]] void unexpected(std::string_view wanted) const;

 private:
  std::string_view rest_;
  std::string_view next_;
  const char* consumed_;
  std::string place_;
};

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_upper(char c) { return c >= 'A' && c <= 'Z'; }
constexpr bool is_lower(char c) { return c >= 'a' && c <= 'z'; }
constexpr bool is_word(char c) { return is_digit(c) || is_upper(c) || is_lower(c) || c == '_'; }

}  // namespace warpfit::core
