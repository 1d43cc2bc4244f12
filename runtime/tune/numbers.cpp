#include "runtime/tune/numbers.hpp"

#include <bit>
#include <cmath>
#include <cstring>

namespace warpfit::core {
namespace {

/// A half's bits, moved into a float's places, stand for its value over this.
constexpr float kHalfScale = 0x1p112F;

template <typename T>
T read(const std::byte* element) {
  T value;
  std::memcpy(&value, element, sizeof(T));
  return value;
}

template <typename T>
void write(T value, std::byte* element) {
  std::memcpy(element, &value, sizeof(T));
}

float from_half(uint32_t bits) {
  const uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(moved | 0x7f800000);
  return std::bit_cast<float>(moved) * kHalfScale;
}

uint16_t to_half(float value) {
  const auto bits = std::bit_cast<uint32_t>(std::fmin(std::fabs(value), 65504.0F) / kHalfScale);
  return static_cast<uint16_t>((std::signbit(value) ? 0x8000 : 0) | bits >> 13);
}

// An e4m3's bits, moved into a half's places, stand for its value over 256. An e5m2 is the upper
// byte of a half.
float from_e4m3(uint32_t bits) {
  return (bits & 0x7f) == 0x7f ? NAN : 256 * from_half((bits & 0x80) << 8 | (bits & 0x7f) << 7);
}

uint8_t to_e4m3(float value) {
  const uint32_t half = to_half(std::fmin(std::fabs(value), 448.0F) / 256);
  return static_cast<uint8_t>((std::signbit(value) ? 0x80 : 0) | half >> 7);
}

}  // namespace

double read_number(Dtype dtype, const std::byte* element) {
  // clang-format off
  switch (dtype) {
    case Dtype::kF64:  return read<double>(element);
    case Dtype::kF32:  return read<float>(element);
    case Dtype::kF16:  return from_half(read<uint16_t>(element));
    case Dtype::kBf16: return std::bit_cast<float>(uint32_t{read<uint16_t>(element)} << 16);
    case Dtype::kF8E4M3: return from_e4m3(read<uint8_t>(element));
    case Dtype::kF8E5M2: return from_half(uint32_t{read<uint8_t>(element)} << 8);
    case Dtype::kI64:  return static_cast<double>(read<int64_t>(element));
    case Dtype::kI32:  return read<int32_t>(element);
    case Dtype::kI16:  return read<int16_t>(element);
    case Dtype::kI8:   return read<int8_t>(element);
    case Dtype::kU8:
    case Dtype::kBool: return read<uint8_t>(element);
  }
  // clang-format on
  __builtin_unreachable();
}

void write_number(Dtype dtype, double value, std::byte* element) {
  const auto single = static_cast<float>(value);
  if (dtype == Dtype::kF64) return write(value, element);
  if (dtype == Dtype::kF32) return write(single, element);
  if (dtype == Dtype::kF16) return write(to_half(single), element);
  if (dtype == Dtype::kF8E4M3) return write(to_e4m3(single), element);
  if (dtype == Dtype::kF8E5M2) return write(static_cast<uint8_t>(to_half(single) >> 8), element);
  if (dtype == Dtype::kBf16)
    return write(static_cast<uint16_t>(std::bit_cast<uint32_t>(single) >> 16), element);
  static_assert(std::endian::native == std::endian::little);
  const int64_t whole = std::llrint(std::floor(value));
  std::memcpy(element, &whole, info(dtype).bytes);
}

}  // namespace warpfit::core
