#pragma once

#include <fmt/format.h>

#include <string>

namespace warpfit::core {

/// Whether a tool such as Nsight Systems listens for NVTX ranges.
[[nodiscard]] bool is_profiled();

/// An NVTX range in the domain "warpfit". With no tool listening, its text is never made.
class ProfilerRange {
 public:
  template <typename... Args>
  explicit ProfilerRange(fmt::format_string<Args...> format, Args&&... args) {
    if (is_profiled()) open(fmt::format(format, std::forward<Args>(args)...));
  }
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
  ~ProfilerRange();

 private:
  static void open(const std::string& text);
};

}  // namespace warpfit::core
