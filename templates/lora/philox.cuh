// A dropout mask that is a function of a seed and an element's place, so that it is never stored.
#pragma once

#include "lib/pack.cuh"

// Philox 4x32 with ten rounds, on a counter of 64 bits.
__forceinline__ Pack<f16, 8> philox(i64 seed, i64 counter) {
  constexpr u32 kMultipliers[] = {0xd2511f53, 0xcd9e8d57};
  constexpr u32 kKeySteps[] = {0x9e3779b9, 0xbb67ae85};
  u32 a = counter, b = counter >> 32, c = 0, d = 0;
  WF_UNROLL
  for (int round = 0; round < 10; ++round) {
    const u32 next_a = __umulhi(c, kMultipliers[1]) ^ b ^ (u32(seed) + round * kKeySteps[0]);
    const u32 next_c = __umulhi(a, kMultipliers[0]) ^ d ^ (u32(seed >> 32) + round * kKeySteps[1]);
    b = c * kMultipliers[1], d = a * kMultipliers[0];
    a = next_a, c = next_c;
  }
  return {{a, b, c, d}};
}

// Each element draws 16 bits, and is dropped if they are below the threshold.
struct Dropout {
  i64 seed;
  u32 threshold;

  // Zeroes the dropped ones among a dense tensor's elements 8 * index to 8 * index + 7.
  template <typename T>
  __forceinline__ Pack<T, 8> operator()(Pack<T, 8> pack, i64 index) const {
    const Pack<f16, 8> draws = philox(seed, index);
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      if ((draws.words[i] & 0xffff) < threshold) pack.words[i] &= 0xffff0000;
      if (draws.words[i] >> 16 < threshold) pack.words[i] &= 0xffff;
    }
    return pack;
  }
};
