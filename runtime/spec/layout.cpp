#include "runtime/spec/layout.hpp"

#include <fmt/format.h>

namespace warpfit::core {

std::string device_name(wf_device device) {
  if (device.type == WF_CPU) return "cpu";
  if (device.type == WF_CUDA) return fmt::format("cuda:{}", device.index);
  if (device.type == 0) return "no device";
  return fmt::format("DLPack device type {}", device.type);
}

const char* defect_of(const wf_tensor& tensor) {
  // Sizes stay so far below 2^63 that no later sum or product of them needs a check.
  constexpr double kMaxElements = 0x1p52;
  if (tensor.ndim < 0 || tensor.ndim > 64) return "an impossible number of axes";
  if (tensor.ndim > 0 && tensor.shape == nullptr) return "no shape";
  double elements = 1;
  double reach = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    const auto size = static_cast<double>(tensor.shape[axis]);
    if (size < 0) return "a negative size";
    if (size <= 1) continue;
    elements *= size;
    if (tensor.strides != nullptr)
      reach += size * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  return elements > kMaxElements || reach > kMaxElements ? "an impossible size" : nullptr;
}

int64_t extent_of(const wf_tensor& tensor) {
  int64_t elements = 1;
  int64_t last = 0;
  for (int axis = 0; axis < tensor.ndim; ++axis) {
    if (tensor.shape[axis] == 0) return 0;
    elements *= tensor.shape[axis];
    if (tensor.strides != nullptr) last += (tensor.shape[axis] - 1) * tensor.strides[axis];
  }
  return (tensor.strides != nullptr ? last + 1 : elements) * (tensor.dtype.bits / 8);
}

}  // namespace warpfit::core
