#include "runtime/spec/flags.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <iomanip>
#include <sstream>

namespace warpfit::core {
namespace {

/// Those that change only the code. The rest would choose the target, or read and write files.
constexpr auto kOptions = std::to_array<std::string_view>(
    {"use_fast_math", "ftz", "prec-div", "prec-sqrt", "fmad", "maxrregcount", "restrict",
     "extra-device-vectorization", "lineinfo", "generate-line-info"});

/// A project's usual flags, which ask for what is done anyway.
constexpr auto kIdle = std::to_array<std::string_view>(
    {"-O2", "-O3", "-std=c++17", "-std=c++20", "--expt-relaxed-constexpr"});

bool is_allowed(std::string_view flag) {
  const size_t dashes = flag.find_first_not_of('-');
  if (dashes != 1 && dashes != 2) return false;
  flag.remove_prefix(dashes);
  return std::ranges::count(kOptions, flag.substr(0, flag.find('='))) != 0;
}

}  // namespace

std::vector<std::string> Flags::read(Tokens& line) {
  is_for_nvcc = true;
  std::istringstream words(line.done() ? "" : line.quoted());
  if (!line.done()) line.unexpected("the end of the line");
  std::vector<std::string> folders;
  for (std::string flag; words >> flag;) {
    if (std::ranges::count(kIdle, flag) != 0) continue;
    const std::string kind = flag.substr(0, 2);
    if (kind != "-I" && kind != "-D" && kind != "-U") {
      if (!is_allowed(flag)) {
        line.fail("the flag '{}' is not one of -I, -D, -U, --{}", flag,
                  fmt::join(kOptions, ", --"));
      }
      options.push_back(flag);
      continue;
    }
    std::string value = flag.substr(2);
    if (value.empty() && !(words >> std::quoted(value, '\''))) line.fail("{} needs a value", kind);
    const size_t equals = value.find('=');
    if (kind == "-I") {
      folders.push_back(value);
    } else if (kind == "-U") {
      macros += fmt::format("#undef {}\n", value);
    } else {
      macros += fmt::format("#define {} {}\n", value.substr(0, equals),
                            equals == std::string::npos ? "1" : value.substr(equals + 1));
    }
  }
  return folders;
}

}  // namespace warpfit::core
