#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "warpfit/warpfit.h"

namespace warpfit::core {

/// What a TMA descriptor says, in the open. Its axes start with the innermost.
///
/// A launch's parameters hold this in the descriptor's place, so whatever moves a launch to other
/// tensors just changes `address`. The CUDA back end encodes it on the way to the driver.
struct TensorMapFields {
  static constexpr size_t kMaxRank = 5;
  static constexpr size_t kWords = 16;

  uint64_t address;  ///< 0 for a tensor that is absent or empty.
  std::array<uint64_t, kMaxRank> sizes;
  std::array<uint64_t, kMaxRank> strides;  ///< In bytes.
  std::array<uint32_t, kMaxRank> box;
  uint32_t rank;
  uint32_t swizzle;  ///< The bytes of a box's row if it is swizzled, and else 0.
  wf_dtype dtype;
  uint64_t unused;
};

static_assert(sizeof(TensorMapFields) == 8 * TensorMapFields::kWords);

}  // namespace warpfit::core
