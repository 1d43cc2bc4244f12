// The operands of a matrix product, in memory and as each method takes them.
#pragma once

#include "totals.cuh"

enum Method {
  kFma,         // f32 on the ordinary cores.
  kThreeTf32,   // f32's accuracy on tensor cores: each operand is the sum of two TF32 numbers.
  kTf32,        // Operands rounded to 11 bits, which loses nothing of an f16 or a bf16.
  kWarpgroups,  // As kThreeTf32, by WarpgroupTile.
};

// A, or the transpose of B: `rows` rows of the sum's length. It is read VEC elements at a time,
// along a row if BY_ROWS and else down a column.
template <typename T, int VEC, bool BY_ROWS, typename Index>
struct Operand {
  static constexpr int kVec = VEC;
  static constexpr bool kByRows = BY_ROWS;

  const T* data;
  Index rows, batch_stride, row_stride, term_stride;

  __forceinline__ const T* at(Index batch, Index row, Index term) const {
    return data + (batch * batch_stride + row * row_stride + term * term_stride);
  }
};

__forceinline__ f32 nearest_tf32(f32 x) {
  return __uint_as_float(__float_as_uint(x) + 0x1000 & 0xffffe000);
}

// Four numbers, each as the sum of two TF32 numbers. Rounding may turn a NaN into zero, but `low`
// is then a NaN. So only a product that ignores `low` must ask that `high` KEEPS_NAN.
template <bool KEEPS_NAN>
struct Tf32Parts {
  f32 high[4], low[4];

  Tf32Parts() = default;
  __forceinline__ Tf32Parts(const Lanes<f32, 4>& whole) {
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const f32 x = whole.of[i];
      high[i] = KEEPS_NAN && x != x ? x : nearest_tf32(x);
      low[i] = x - high[i];
    }
  }
};

// For emulation: what a tensor core reads of an f32, and of two that another lane holds.
__forceinline__ f32 cut_to_tf32(f32 x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }

__forceinline__ float2 tf32_pair_of(const f32* own, int lane) {
  unsigned long long pair;
  memcpy(&pair, own, sizeof(pair));
  pair = __shfl_sync(~0u, pair, lane);
  return make_float2(cut_to_tf32(__uint_as_float(pair)), cut_to_tf32(__uint_as_float(pair >> 32)));
}

// One mma.m16n8k8. Lane 4 * g + t gives two columns of rows g and g + 8 of A, and the same two of
// row g of B. It gets (g, 2t), (g, 2t + 1), (g + 8, 2t) and (g + 8, 2t + 1) of A times B's
// transpose.
__forceinline__ void multiply_tf32(f32 (&sums)[4], const f32* upper, const f32* lower,
                                   const f32* b) {
#if WF_SM >= 80
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(__float_as_uint(upper[0])), "r"(__float_as_uint(lower[0])),
        "r"(__float_as_uint(upper[1])), "r"(__float_as_uint(lower[1])), "r"(__float_as_uint(b[0])),
        "r"(__float_as_uint(b[1])));
#else
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int part = 0; part < 4; ++part) {
    const float2 as[] = {tf32_pair_of(upper, 4 * g + part), tf32_pair_of(lower, 4 * g + part)};
    const float2 bs[] = {tf32_pair_of(b, 8 * t + part), tf32_pair_of(b, 8 * t + 4 + part)};
    for (int i = 0; i < 4; ++i) sums[i] += as[i / 2].x * bs[i % 2].x + as[i / 2].y * bs[i % 2].y;
  }
#endif
}

// Adds 16 terms to N fragments: a lane gives any four, as long as A and B agree on them. If SPLIT,
// the low parts count too, and come first so that they are not rounded away.
template <bool SPLIT, typename Parts, int N>
__forceinline__ void add_tf32_products(f32 (&sums)[N][4], const Parts& upper, const Parts& lower,
                                       const Parts (&b)[N]) {
  WF_UNROLL
  for (int step = SPLIT ? 0 : 4; step < 6; ++step) {
    const int at = step % 2 * 2;
    const bool low_a = step / 2 == 0, low_b = step / 2 == 1;
    WF_UNROLL
    for (int j = 0; j < N; ++j) {
      multiply_tf32(sums[j], (low_a ? upper.low : upper.high) + at,
                    (low_a ? lower.low : lower.high) + at, (low_b ? b[j].low : b[j].high) + at);
    }
  }
}

// A block leaves its tile of results in shared memory, with rows this far apart.
template <int TILE>
constexpr int kResultPitch = TILE + 8;
