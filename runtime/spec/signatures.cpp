#include "runtime/spec/signatures.hpp"

#include <algorithm>
#include <utility>

#include "runtime/spec/tokens.hpp"

namespace warpfit::core {
namespace {

/// Reads up to the ')' that closes a list, and returns the last name of each of its items.
std::vector<std::string> last_names(Tokens& tokens) {
  std::vector<std::string> names;
  std::string last;
  for (int depth = 0; !tokens.done();) {
    const std::string_view token = tokens.peek();
    if (depth == 0 && tokens.at_name()) last = token;
    tokens.expect(token);
    if (depth == 0 && (token == "," || token == ")")) {
      if (!last.empty() && last != "void") names.push_back(std::exchange(last, ""));
      if (token == ")") break;
    } else if (token == "(" || token == "<" || token == "[") {
      ++depth;
    } else if (depth > 0 && (token == ")" || token == ">" || token == "]")) {
      --depth;
    }
  }
  return names;
}

}  // namespace

std::vector<Signature> signatures(const std::string& header, std::string_view bare) {
  std::vector<Signature> found;
  Tokens tokens(bare, header);
  const char* counted = bare.data();
  int line = 1;
  for (bool in_head = false; !tokens.done();) {
    const std::string_view token = tokens.peek();
    tokens.expect(token);
    if (token == "__global__") in_head = true;
    if (!in_head || !tokens.accept("(")) continue;
    std::vector<std::string> parameters = last_names(tokens);
    if (token.starts_with("__")) continue;  // An attribute, such as __launch_bounds__(256).
    in_head = false;
    if (tokens.peek() == ";") continue;  // A declaration need not name its parameters.
    line += static_cast<int>(std::count(std::exchange(counted, token.data()), token.data(), '\n'));
    found.push_back({header, line, std::string(token), std::move(parameters)});
  }
  return found;
}

}  // namespace warpfit::core
