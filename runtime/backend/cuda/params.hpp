#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>
#include <span>

namespace warpfit::core::cuda {

/// A launch's parameters as the driver takes them: with each TensorMapFields encoded.
class EncodedParams {
 public:
  EncodedParams(std::span<const uint64_t> params, uint32_t tensor_maps)
      : argument_(const_cast<uint64_t*>(params.data())) {
    if (tensor_maps != 0) encode(params, tensor_maps);
  }
  EncodedParams(const EncodedParams&) = delete;
  EncodedParams& operator=(const EncodedParams&) = delete;

  [[nodiscard]] void** arguments() { return &argument_; }

 private:
  void encode(std::span<const uint64_t> params, uint32_t tensor_maps);

  std::array<CUtensorMap, 4096 / sizeof(CUtensorMap)> copy_;
  void* argument_;
};

}  // namespace warpfit::core::cuda
