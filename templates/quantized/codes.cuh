// Values from 4-bit codes, in the layout that _expand_4bit.cu describes.
#pragma once

#include "lib/floats.cuh"

// N neighbours, which share a block.
template <int N>
struct Quantized {
  u32 codes;
  float absmax;

  // The codes of the neighbours from this element on.
  static __forceinline__ u32 codes_at(const u8* all, unsigned long long element) {
    using Word = Select<N == 8, u32, Select<N == 4, u16, u8>>;
    const u32 word = *reinterpret_cast<const Word*>(all + element / 2);
    return N == 1 ? word << element % 2 * 4 : word;
  }

  __forceinline__ Floats<N> values(const float* table) const {
    Floats<N> values;
    // Each byte is a level's offset in the table, and then takes one instruction to pick out.
    const u32 offsets[] = {codes >> 2 & 0x3c3c3c3c, codes << 2 & 0x3c3c3c3c};
    WF_UNROLL
    for (int i = 0; i < N; ++i) {
      const u8* level =
          reinterpret_cast<const u8*>(table) + __byte_perm(offsets[i % 2], 0, 0x4440 + i / 2);
      values[i] = *reinterpret_cast<const float*>(level) * absmax;
    }
    return values;
  }
};

// With double quantisation. bitsandbytes rounds the product before it adds.
__forceinline__ float nested_absmax(float level, float scale, float offset) {
  return __fmul_rn(level, scale) + offset;
}
