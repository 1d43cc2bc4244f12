// Stands for cuda_fp16.h and cuda_bf16.h: their types, conversions, arithmetic and usual functions.
// Each operation is done in float and then rounded, as on a GPU.
#pragma once

namespace warpfit {

// A file for nvcc has these in this namespace, and any other has them outside it.
using Float16 = f16;
using BFloat16 = bf16;

// A second rounding of this gives what one rounding of the number would.
inline float rounded_to_odd(double number) {
  const float nearest = number;
  if (nearest == number || number != number) return nearest;
  const unsigned truncated = __float_as_uint(nearest) - (fabs(nearest) > fabs(number));
  return __uint_as_float(truncated | 1);
}

template <typename Stored>
struct Narrow {
  Stored value;

  Narrow() = default;
  template <typename From>
    requires(__is_arithmetic(From))
  Narrow(From number) : value(rounded_to_odd(number)) {}
  operator float() const { return value; }
};

}  // namespace warpfit

// `expression` gives the result for floats a and b.
#define WF_BINARY(One, Two, one, two, expression) \
  inline One one(One first, One second) {         \
    const float a = first, b = second;            \
    return expression;                            \
  }                                               \
  inline Two two(Two a, Two b) { return {one(a.x, b.x), one(a.y, b.y)}; }

#define WF_UNARY(One, Two, one, two, function)         \
  inline One one(One a) { return function(float(a)); } \
  inline Two two(Two a) { return {one(a.x), one(a.y)}; }

#define WF_ARITHMETIC(One, Two, op, one, two)                       \
  WF_BINARY(One, Two, operator op, operator op, a op b)             \
  WF_BINARY(One, Two, one, two, a op b)                             \
  inline One& operator op##=(One & a, One b) { return a = a op b; } \
  inline Two& operator op##=(Two & a, Two b) { return a = a op b; }

#define WF_COMPARISON(One, op, name) \
  inline bool __h##name(One a, One b) { return float(a) op float(b); }

#define WF_NARROW_TYPE(One, Two, Stored, word)                                           \
  struct One : warpfit::Narrow<Stored> {                                                 \
    using Narrow::Narrow;                                                                \
  };                                                                                     \
  struct alignas(4) Two {                                                                \
    One x, y;                                                                            \
  };                                                                                     \
  WF_ARITHMETIC(One, Two, +, __hadd, __hadd2)                                            \
  WF_ARITHMETIC(One, Two, -, __hsub, __hsub2)                                            \
  WF_ARITHMETIC(One, Two, *, __hmul, __hmul2)                                            \
  WF_ARITHMETIC(One, Two, /, __hdiv, __h2div)                                            \
  WF_BINARY(One, Two, __hmax, __hmax2, fmaxf(a, b))                                      \
  WF_BINARY(One, Two, __hmin, __hmin2, fminf(a, b))                                      \
  WF_UNARY(One, Two, operator-, operator-, -)                                            \
  WF_UNARY(One, Two, __hneg, __hneg2, -)                                                 \
  WF_UNARY(One, Two, __habs, __habs2, fabsf)                                             \
  WF_UNARY(One, Two, hexp, h2exp, expf)                                                  \
  WF_UNARY(One, Two, hexp2, h2exp2, exp2f)                                               \
  WF_UNARY(One, Two, hlog, h2log, logf)                                                  \
  WF_UNARY(One, Two, hlog2, h2log2, log2f)                                               \
  WF_UNARY(One, Two, hsqrt, h2sqrt, sqrtf)                                               \
  WF_UNARY(One, Two, hrsqrt, h2rsqrt, rsqrtf)                                            \
  WF_UNARY(One, Two, hrcp, h2rcp, 1 /)                                                   \
  WF_UNARY(One, Two, hsin, h2sin, sinf)                                                  \
  WF_UNARY(One, Two, hcos, h2cos, cosf)                                                  \
  WF_UNARY(One, Two, htanh, h2tanh, tanhf)                                               \
  WF_COMPARISON(One, ==, eq)                                                             \
  WF_COMPARISON(One, <, lt)                                                              \
  WF_COMPARISON(One, <=, le)                                                             \
  WF_COMPARISON(One, >, gt)                                                              \
  WF_COMPARISON(One, >=, ge)                                                             \
  inline bool __hne(One a, One b) { return __hlt(a, b) || __hgt(a, b); }                 \
  inline bool __hisnan(One a) { return !__heq(a, a); }                                   \
  inline One __hfma(One a, One b, One c) { return double(a) * double(b) + double(c); }   \
  inline Two __hfma2(Two a, Two b, Two c) {                                              \
    return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};                               \
  }                                                                                      \
  inline float __##word##2float(One a) { return a; }                                     \
  inline One __float2##word(float a) { return a; }                                       \
  inline One __float2##word##_rn(float a) { return a; }                                  \
  inline One __int2##word##_rn(int a) { return a; }                                      \
  inline One __ushort_as_##word(unsigned short a) { return __builtin_bit_cast(One, a); } \
  inline unsigned short __##word##_as_ushort(One a) { return a.value.bits; }             \
  inline Two make_##word##2(One x, One y) { return {x, y}; }                             \
  inline Two __halves2##word##2(One x, One y) { return {x, y}; }                         \
  inline Two __##word##2##word##2(One a) { return {a, a}; }                              \
  inline Two __float2##word##2_rn(float a) { return {a, a}; }                            \
  inline Two __floats2##word##2_rn(float x, float y) { return {x, y}; }                  \
  inline Two __float22##word##2_rn(float2 a) { return {a.x, a.y}; }                      \
  inline float2 __##word##22float2(Two a) { return {a.x, a.y}; }                         \
  inline One __low2##word(Two a) { return a.x; }                                         \
  inline One __high2##word(Two a) { return a.y; }                                        \
  inline float __low2float(Two a) { return a.x; }                                        \
  inline float __high2float(Two a) { return a.y; }

WF_NARROW_TYPE(__half, __half2, warpfit::Float16, half)
WF_NARROW_TYPE(__nv_bfloat16, __nv_bfloat162, warpfit::BFloat16, bfloat16)

using half = __half;
using half2 = __half2;
using nv_bfloat16 = __nv_bfloat16;
using nv_bfloat162 = __nv_bfloat162;

#undef WF_BINARY
#undef WF_UNARY
#undef WF_ARITHMETIC
#undef WF_COMPARISON
#undef WF_NARROW_TYPE
