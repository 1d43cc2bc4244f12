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

// A block leaves its tile of results in shared memory, with rows this far apart.
template <int TILE>
constexpr int kResultPitch = TILE + 8;
