#pragma once

#include <cuda.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

#include "runtime/support/source.hpp"

namespace warpfit::core::cuda {

/// A launch's parameters as the driver takes them: with each TensorMapFields encoded.
class EncodedParams {
 public:
  EncodedParams(std::span<const uint64_t> params, uint32_t tensor_maps) {
    // The driver reads as many as the kernel has parameters, which for most is one struct.
    for (size_t word = 0; word < std::min(params.size(), arguments_.size()); ++word)
      arguments_[word] = const_cast<uint64_t*>(&params[word]);
    if (params.empty()) arguments_[0] = copy_.data();
    if (tensor_maps != 0) encode(params, tensor_maps);
  }
  EncodedParams(const EncodedParams&) = delete;
  EncodedParams& operator=(const EncodedParams&) = delete;

  [[nodiscard]] void** arguments() { return arguments_.data(); }

 private:
  void encode(std::span<const uint64_t> params, uint32_t tensor_maps);

  std::array<CUtensorMap, 4096 / sizeof(CUtensorMap)> copy_;
  std::array<void*, Source::kMaxWordsApart> arguments_;
};

}  // namespace warpfit::core::cuda
