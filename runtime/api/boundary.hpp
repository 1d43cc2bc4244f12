#pragma once

#include <algorithm>
#include <cstring>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "runtime/dispatch/runtime.hpp"
#include "runtime/support/error.hpp"
#include "warpfit/warpfit.h"

struct wf_runtime {
  std::shared_ptr<warpfit::core::Runtime> shared;
};

// What every exported function does with its arguments and its failures.
namespace warpfit::core {

/// Stores the exception being handled for wf_last_error(), after `subject` if there is one.
wf_status record_failure(std::string_view subject) noexcept;

template <typename Work>
wf_status guarded(Work work, std::string_view subject = {}) noexcept {
  try {
    work();
    return WF_OK;
  } catch (...) {
    return record_failure(subject);
  }
}

/// Keeps `text` until this thread next asks for some.
const char* lend(std::string text);

template <typename T>
T* required(T* pointer, std::string_view name) {
  if (pointer == nullptr) fail(WF_ERROR_ARGUMENT, "'{}' is NULL", name);
  return pointer;
}

template <typename T>
std::span<const T> array_of(const T* first, size_t count, std::string_view name) {
  return {count == 0 ? first : required(first, name), count};
}

/// How much of a struct that starts with `size` both the caller and this release know.
template <typename Struct>
size_t known_size(const Struct& given) {
  constexpr size_t kMostBytes = 1024;  // More is no struct, but memory that was never set.
  if (given.size == 0 || given.size % alignof(Struct) != 0 || given.size > kMostBytes)
    fail(WF_ERROR_ARGUMENT, "the struct's 'size' is {}, but must be its sizeof", given.size);
  return std::min(given.size, sizeof(Struct));
}

/// To ignore an option of a later release would be to do something else than was asked.
[[noreturn]] void refuse_unknown_option();

/// The caller's options, with zero for every field that its release did not have.
template <typename Options>
Options read_options(const Options* given) {
  if (given == nullptr) return {};
  if (given->size == sizeof(Options)) [[likely]]
    return *given;
  Options options{};
  const size_t known = known_size(*given);
  const auto* bytes = reinterpret_cast<const char*>(given);
  if (std::any_of(bytes + known, bytes + given->size, std::identity())) refuse_unknown_option();
  std::memcpy(&options, given, known);
  return options;
}

}  // namespace warpfit::core
