// Functions that are as exact as a result of type T can show. For the 16-bit types that is one
// instruction each, and a kernel that streams them has time for little more.
#pragma once

#include "lib/pack.cuh"

template <typename T>
__forceinline__ float exp_for(float x) {
#if WF_SM
  if constexpr (sizeof(T) == 2) {
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
    return x;
  }
#endif
  return expf(x);
}

template <typename T>
__forceinline__ float reciprocal_for(float x) {
#if WF_SM
  if constexpr (sizeof(T) == 2) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return 1 / x;
}

template <typename T>
__forceinline__ float tanh_for(float x) {
#if WF_SM
  // The instruction is good to 11 bits, which is all that an f16 has.
  if constexpr (kSame<T, bf16>) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
#endif
  return tanhf(x);
}

template <typename T>
__forceinline__ float sigmoid_for(float x) {
  return reciprocal_for<T>(1 + exp_for<T>(-x));
}

template <typename T, int N>
__forceinline__ Floats<N> exp_for(const Floats<N>& x) {
  return map([](float each) { return exp_for<T>(each); }, x);
}

inline float not_a_number() { return __uint_as_float(0x7fffffff); }
inline float minus_infinity() { return __uint_as_float(0xff800000); }

// Where a running maximum starts. Masked values are minus infinity, and that less itself is NaN.
constexpr float kLowest = -3.40282347e38f;
