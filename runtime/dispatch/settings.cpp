#include "runtime/dispatch/settings.hpp"

#include <fmt/ranges.h>
#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdio>

#include "cache/store.hpp"
#include "runtime/support/environment.hpp"
#include "runtime/support/error.hpp"

namespace warpfit::core {
namespace {

namespace fs = std::filesystem;

/// Those that any part of warpfit reads.
constexpr auto kVariables = std::to_array<std::string_view>(
    {"WARPFIT_API_KEY", "WARPFIT_BUNDLES", "WARPFIT_CACHE", "WARPFIT_CACHE_MIB", "WARPFIT_DISABLE",
     "WARPFIT_LINEINFO", "WARPFIT_LOG", "WARPFIT_MODE", "WARPFIT_NVRTC", "WARPFIT_RECORD",
     "WARPFIT_TUNE_SECONDS"});

/// A replica whose settings are misspelt would otherwise compile and tune without a word.
void warn_of_unknown_variables(const Log& log) {
  std::vector<std::string_view> unknown;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view setting = *entry;
    const std::string_view name = setting.substr(0, setting.find('='));
    if (name.starts_with("WARPFIT_") && std::ranges::count(kVariables, name) == 0)
      unknown.push_back(name);
  }
  if (unknown.empty()) return;
  log(WF_LOG_WARNING, "ignoring {}. The variables are {}", fmt::join(unknown, ", "),
      fmt::join(kVariables, ", "));
}

/// The place of the variable's value among `words`.
int choice(const char* variable, std::initializer_list<std::string_view> words,
           const char* otherwise) {
  const std::string value = environment(variable).value_or(otherwise);
  const auto* found = std::ranges::find(words, value);
  if (found == words.end()) {
    fail(WF_ERROR_ARGUMENT, "{} is '{}', but must be one of {}", variable, value,
         fmt::join(words, ", "));
  }
  return static_cast<int>(found - words.begin());
}

wf_mode mode_of(const wf_runtime_options& options) {
  const auto mode = static_cast<int>(options.mode);
  if (mode < 0 || mode > WF_MODE_FROZEN) fail(WF_ERROR_ARGUMENT, "{} is not a wf_mode", mode);
  if (mode != WF_MODE_FROM_ENVIRONMENT) return options.mode;
  return static_cast<wf_mode>(WF_MODE_TUNE +
                              choice("WARPFIT_MODE", {"tune", "default", "frozen"}, "tune"));
}

std::optional<double> tune_seconds_of(const wf_runtime_options& options) {
  if (!(options.tune_seconds >= 0))
    fail(WF_ERROR_ARGUMENT, "tune_seconds cannot be {}", options.tune_seconds);
  if (options.tune_seconds > 0) return options.tune_seconds;
  const auto text = environment("WARPFIT_TUNE_SECONDS");
  if (!text) return std::nullopt;
  double seconds = -1;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, seconds).ptr != end || !(seconds >= 0)) {
    fail(WF_ERROR_ARGUMENT, "WARPFIT_TUNE_SECONDS is '{}', but must be a number of seconds or inf",
         *text);
  }
  return seconds;
}

/// Empty if the user has none. A service is often started without HOME.
fs::path home_folder() {
  if (const auto home = environment("HOME")) return *home;
  passwd user{};
  passwd* found = nullptr;
  std::array<char, 4096> text;
  getpwuid_r(getuid(), &user, text.data(), text.size(), &found);
  return found != nullptr ? user.pw_dir : "";
}

fs::path cache_folder_of(const wf_runtime_options& options) {
  if (options.cache_dir != nullptr) return options.cache_dir;
  if (const auto folder = environment("WARPFIT_CACHE")) return *folder;
  if (const auto caches = environment("XDG_CACHE_HOME")) return fs::path(*caches) / "warpfit";
  const fs::path home = home_folder();
  return home.empty() ? home : home / ".cache" / "warpfit";
}

uint64_t cache_limit() {
  const auto text = environment("WARPFIT_CACHE_MIB");
  if (!text) return cache::kDefaultMaxBytes;
  uint32_t mib = 0;
  const char* end = text->data() + text->size();
  if (std::from_chars(text->data(), end, mib).ptr != end || mib == 0) {
    fail(WF_ERROR_ARGUMENT, "WARPFIT_CACHE_MIB is '{}', but must be a whole number from 1 to {}",
         *text, UINT32_MAX);
  }
  return uint64_t{mib} << 20;
}

/// The process may change its folder before the path is first used. No shell expands the `~` of a
/// variable that a Dockerfile or an environment file sets.
fs::path pinned(fs::path path) {
  if (path.empty()) return path;
  if (*path.begin() == "~" && !home_folder().empty())
    path = home_folder().string() + path.string().substr(1);
  std::error_code error;
  const fs::path absolute = fs::absolute(path, error);
  return error ? path : absolute;
}

Log log_of(const wf_runtime_options& options) {
  const int verbosity = choice("WARPFIT_LOG", {"off", "warning", "info", "debug"}, "info");
  return {verbosity, [log = options.log, context = options.log_context](
                         wf_log_level level, const std::string& message) {
            if (log != nullptr) return log(context, level, message.c_str());
            std::fprintf(stderr, "warpfit: %s%s\n", level == WF_LOG_WARNING ? "warning: " : "",
                         message.c_str());
          }};
}

}  // namespace

Settings::Settings(const wf_runtime_options& options)
    : mode(mode_of(options)),
      emulate(options.emulate != 0),
      keeps_lines(choice("WARPFIT_LINEINFO", {"0", "1"}, "0") != 0 && mode != WF_MODE_FROZEN),
      tune_seconds(tune_seconds_of(options)),
      cache_folder(pinned(cache_folder_of(options))),
      cache_bytes(cache_limit()),
      record(pinned(environment("WARPFIT_RECORD").value_or(""))),
      bundles(split_paths(options.bundles != nullptr
                              ? options.bundles
                              : environment("WARPFIT_BUNDLES").value_or(""))),
      nvrtc_folders(split_paths(options.nvrtc_dirs != nullptr ? options.nvrtc_dirs : "")),
      log(log_of(options)),
      is_interrupted([ask = options.is_interrupted, context = options.interruption_context] {
        return ask != nullptr && ask(context) != 0;
      }) {
  std::ranges::transform(bundles, bundles.begin(), pinned);
  warn_of_unknown_variables(log);
}

}  // namespace warpfit::core
