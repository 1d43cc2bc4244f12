// The activation as a pass of its own, with a warp to a row. `both` has the gate and `up` as its
// halves, or in turn if INTERLEAVED.
#pragma once

#include "experts/gate.cuh"
#include "experts/routing.cuh"

// clang-format off
#pragma warpfit option  INTERLEAVED = 0
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require COLS > 0
#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), COLS, both, h)
#pragma warpfit let     LANES = SM ? 32 : 1
#pragma warpfit let     WARPS = SM ? 8 : 1
// clang-format on

struct Halves {
  Floats<VEC> gate, up;

  static __forceinline__ Halves at(const Elem* row, int col) {
    if (!INTERLEAVED) return {load<VEC>(row + col), load<VEC>(row + COLS + col)};
    const Floats<VEC> packs[] = {load<VEC>(row + 2 * col), load<VEC>(row + 2 * col + VEC)};
    Halves halves;
    WF_UNROLL
    for (int i = 0; i < 2 * VEC; ++i)
      (i % 2 ? halves.up : halves.gate)[i / 2] = packs[i / VEC][i % VEC];
    return halves;
  }

  __forceinline__ void store_at(Elem* row, int col) const {
    Floats<VEC> packs[] = {gate, up};
    WF_UNROLL
    for (int i = 0; i < 2 * VEC * INTERLEAVED; ++i)
      packs[i / VEC][i % VEC] = (i % 2 ? up : gate)[i / 2];
    store(row + (INTERLEAVED ? 2 * col : col), packs[0]);
    store(row + (INTERLEAVED ? 2 * col + VEC : COLS + col), packs[1]);
  }
};

// This warp's row, or -1 past the last expert's.
__forceinline__ i64 own_row(const int* offsets) {
  const i64 row = blockIdx.x * i64{WARPS} + threadIdx.y;
  return row < offsets[BOUNDS - 1] * kBlockRows ? row : -1;
}
