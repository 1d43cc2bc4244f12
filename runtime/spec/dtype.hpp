#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "warpfit/warpfit.h"

namespace warpfit::core {

enum class Dtype : uint8_t {
  kF32,
  kBf16,
  kF16,
  kI64,
  kI32,
  kF64,
  kI16,
  kI8,
  kU8,
  kBool,
  kF8E4M3,
  kF8E5M2
};

struct DtypeInfo {
  std::string_view name;  ///< In a declaration, and as a type in a kernel.
  uint8_t code;
  uint8_t bytes;
};

inline constexpr std::array<DtypeInfo, 12> kDtypes{{
    {"f32", WF_FLOAT, 4},
    {"bf16", WF_BFLOAT, 2},
    {"f16", WF_FLOAT, 2},
    {"i64", WF_INT, 8},
    {"i32", WF_INT, 4},
    {"f64", WF_FLOAT, 8},
    {"i16", WF_INT, 2},
    {"i8", WF_INT, 1},
    {"u8", WF_UINT, 1},
    {"bool", WF_BOOL, 1},
    {"f8e4m3", WF_FLOAT8_E4M3, 1},
    {"f8e5m2", WF_FLOAT8_E5M2, 1},
}};

constexpr const DtypeInfo& info(Dtype dtype) { return kDtypes[static_cast<size_t>(dtype)]; }

constexpr bool is_f8(Dtype dtype) { return dtype == Dtype::kF8E4M3 || dtype == Dtype::kF8E5M2; }

constexpr bool is_floating(Dtype dtype) {
  return info(dtype).code == WF_FLOAT || info(dtype).code == WF_BFLOAT || is_f8(dtype);
}

constexpr wf_dtype to_abi(Dtype dtype) {
  return {info(dtype).code, static_cast<uint8_t>(8 * info(dtype).bytes), 1};
}

constexpr std::optional<Dtype> from_abi(wf_dtype dtype) {
  for (size_t i = 0; i < kDtypes.size(); ++i) {
    if (kDtypes[i].code == dtype.code && 8 * kDtypes[i].bytes == dtype.bits && dtype.lanes == 1) {
      return static_cast<Dtype>(i);
    }
  }
  return std::nullopt;
}

constexpr std::optional<Dtype> dtype_named(std::string_view name) {
  for (size_t i = 0; i < kDtypes.size(); ++i) {
    if (kDtypes[i].name == name) return static_cast<Dtype>(i);
  }
  return std::nullopt;
}

}  // namespace warpfit::core
