#include "runtime/backend/cuda/params.hpp"

#include <bit>
#include <cstring>

#include "runtime/backend/cuda/driver.hpp"
#include "runtime/support/tensor_map.hpp"

namespace warpfit::core::cuda {
namespace {

/// Beyond its size, an element's type matters only to a copy that adds.
CUtensorMapDataType type_of(wf_dtype dtype) {
  if (dtype.code == WF_BFLOAT) return CU_TENSOR_MAP_DATA_TYPE_BFLOAT16;
  const bool is_real = dtype.code == WF_FLOAT;
  switch (dtype.bits) {
    case 8:
      return CU_TENSOR_MAP_DATA_TYPE_UINT8;
    case 16:
      return is_real ? CU_TENSOR_MAP_DATA_TYPE_FLOAT16 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
    case 32:
      return is_real ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_INT32;
    default:
      return is_real ? CU_TENSOR_MAP_DATA_TYPE_FLOAT64 : CU_TENSOR_MAP_DATA_TYPE_INT64;
  }
}

CUtensorMapSwizzle swizzle_of(uint32_t bytes) {
  if (bytes == 0) return CU_TENSOR_MAP_SWIZZLE_NONE;
  if (bytes == 32) return CU_TENSOR_MAP_SWIZZLE_32B;
  return bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
}

}  // namespace

void EncodedParams::encode(std::span<const uint64_t> params, uint32_t tensor_maps) {
  constexpr std::array<uint32_t, TensorMapFields::kMaxRank> kEveryElement{1, 1, 1, 1, 1};
  arguments_[0] = std::memcpy(copy_.data(), params.data(), params.size_bytes());
  for (CUtensorMap& map : std::span(copy_).first(tensor_maps)) {
    const auto fields = std::bit_cast<TensorMapFields>(map);
    if (fields.address == 0) continue;
    // The driver takes the innermost stride for granted.
    check(driver().TensorMapEncodeTiled(
              &map, type_of(fields.dtype), fields.rank, reinterpret_cast<void*>(fields.address),
              fields.sizes.data(), &fields.strides[1], fields.box.data(), kEveryElement.data(),
              CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle_of(fields.swizzle),
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "make a TMA descriptor");
  }
}

}  // namespace warpfit::core::cuda
