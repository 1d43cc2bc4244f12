// The 8-bit floats. A float is rounded to the nearest, and saturates at the largest finite one.
#pragma once

// With 3 bits of mantissa and no infinity, or with 2 and the exponents of an f16.
template <int MANTISSA>
struct Float8 {
  u8 bits;

  Float8() = default;
  explicit Float8(float value) {
#if WF_SM >= 89
    u16 pair;
    if constexpr (MANTISSA == 3) {
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    } else {
      asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
    }
    bits = pair;
#else
    constexpr int kDropped = 23 - MANTISSA, kBias = MANTISSA == 3 ? 7 : 15;
    const u32 size = __float_as_uint(fminf(fabsf(value), MANTISSA == 3 ? 448.f : 57344.f));
    const u32 below_half = (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1);
    const u32 normal = (size - ((127 - kBias) << 23) + below_half) >> kDropped;
    // Adding this leaves a subnormal's bits, rounded, at the bottom of the sum.
    constexpr u32 kShifter = (128 - kBias + kDropped) << 23;
    const u32 subnormal =
        __float_as_uint(__uint_as_float(size) + __uint_as_float(kShifter)) - kShifter;
    const u32 finite = size < (128 - kBias) << 23 ? subnormal : normal;
    bits = value != value ? 0x7f : (__float_as_uint(value) >> 24 & 0x80) | finite;
#endif
  }

  operator float() const {
    f16 half;
    if constexpr (MANTISSA == 2) {
      half.bits = bits << 8;
      return half;
    }
    half.bits = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
    return 256 * float(half);
  }
};

struct f8e4m3 : Float8<3> {
  using Float8::Float8;
};
struct f8e5m2 : Float8<2> {
  using Float8::Float8;
};
