#pragma once

#include <string>
#include <vector>

namespace warpfit::core {

struct SourceFile {
  std::string name;  ///< As written in #include "...": never an absolute path.
  std::string text;
};

/// A template specialized for one configuration, with all that it includes.
///
/// A back end puts its own preamble before `main`. The preamble turns `__global__` into an inline
/// device function, drops `__launch_bounds__`, and defines
///
///     WF_ENTRY(symbol, threads, blocks_per_sm, Params) { ... params ... }
///
/// as the head of a launchable function `symbol` whose body sees `const Params params`. On a GPU,
/// an entry may instead have a parameter for each word of `Params`, up to `kMaxWordsApart`.
struct Source {
  static constexpr size_t kMaxWordsApart = 32;

  SourceFile main;
  std::vector<SourceFile> headers;
  std::vector<std::string> options{};  ///< For NVRTC. They allow what other compilers need not do.
};

}  // namespace warpfit::core
