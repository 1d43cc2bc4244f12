#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "runtime/support/error.hpp"

// Reads JSON that may be damaged. Every failure is WF_ERROR_ARGUMENT.
namespace warpfit::core {

using Json = nlohmann::json;

/// Returns `read(document)`. A missing field or a wrong type is an error that names `file`.
auto read_json(std::string_view text, std::string_view file, auto read) {
  static constexpr int kMaxDepth = 16;
  const auto is_shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kMaxDepth) fail(WF_ERROR_ARGUMENT, "it nests more than {} deep", kMaxDepth);
    return true;
  };
  try {
    return read(Json::parse(text, is_shallow));
  } catch (const Json::exception& error) {
    fail(WF_ERROR_ARGUMENT, "{} is damaged: {:.300}", file, error.what());
  } catch (const Error& error) {
    fail(WF_ERROR_ARGUMENT, "{}: {}", file, error.what());
  }
}

/// The library's own conversion would wrap a number that is too large, and cut a fraction.
inline int64_t count_below(const Json& number, int64_t limit, std::string_view what) {
  if (!number.is_number_unsigned() || std::cmp_greater_equal(number.get<uint64_t>(), limit))
    fail(WF_ERROR_ARGUMENT, "{} must be a whole number below {}", what, limit);
  return number.get<int64_t>();
}

/// Iterating over the library's own type would take any value for a list.
inline const Json::array_t& list_of(const Json& object, const char* field) {
  return object.at(field).get_ref<const Json::array_t&>();
}

}  // namespace warpfit::core
