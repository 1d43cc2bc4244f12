// A warp's product of a 16 x 32 matrix A and the transpose of an 8 x 32 matrix B, in 16-bit types.
//
// Lane 4 * g + t gives columns 8 * t to 8 * t + 7 of rows g and g + 8 of A, and of row g of B:
// whole 16-byte loads. The instruction expects other columns there, but a sum does not care in
// which order its terms come, as long as A and B agree. The lane gets A's rows g and g + 8 times
// B's rows 2 * t and 2 * t + 1, in the order (g, 2t), (g, 2t + 1), (g + 8, 2t), (g + 8, 2t + 1).
#pragma once

#include "lib/pack.cuh"

// One mma.m16n8k16, on a lane's four sums, four words of A and two of B.
template <typename T>
__forceinline__ void multiply_fragments(float* sums, const u32* a, const u32* b) {
#if WF_SM >= 80
#define WF_MMA(type)                                                                  \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kSame<T, bf16>) {
    WF_MMA("bf16");
  } else {
    WF_MMA("f16");
  }
#undef WF_MMA
#else
#if WF_SM >= 75
  if constexpr (kSame<T, f16>) {  // Turing has half the depth, and no bf16.
    WF_UNROLL
    for (int half = 0; half < 2; ++half) {
      asm volatile(
          "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
          "{%0, %1, %2, %3};"
          : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(b[half]));
    }
    return;
  }
#endif
  const auto words_of = [](u32 low, u32 high, int lane) {
    const auto own = static_cast<unsigned long long>(high) << 32 | low;
    return widen(wf_bit_cast<Pack<T, 4> >(__shfl_sync(~0u, own, lane)));
  };
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int part = 0; part < 4; ++part) {
    const Floats<4> as[] = {words_of(a[0], a[2], 4 * g + part), words_of(a[1], a[3], 4 * g + part)};
    const Floats<4> bs[] = {words_of(b[0], b[1], 8 * t + part),
                            words_of(b[0], b[1], 8 * t + 4 + part)};
    for (int i = 0; i < 4; ++i) {
      const float *x = as[i / 2].values, *y = bs[i % 2].values;
      sums[i] += x[0] * y[0] + x[1] * y[1] + x[2] * y[2] + x[3] * y[3];
    }
  }
#endif
}

// The same on words `word` and `word + 1` of each pack.
template <typename T>
__forceinline__ void multiply_words(Floats<4>& sums, const Pack<T, 8>& upper,
                                    const Pack<T, 8>& lower, const Pack<T, 8>& b, int word) {
  const u32 a[] = {upper.words[word], lower.words[word], upper.words[word + 1],
                   lower.words[word + 1]};
  multiply_fragments<T>(sums.values, a, b.words + word);
}

template <typename T>
__forceinline__ void multiply_add(Floats<4>& sums, const Pack<T, 8>& upper, const Pack<T, 8>& lower,
                                  const Pack<T, 8>& b) {
  multiply_words(sums, upper, lower, b, 0);
  multiply_words(sums, upper, lower, b, 2);
}
