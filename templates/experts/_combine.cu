// y = residual + the sum of each token's rows, times their scores. It gathers, so it needs no atomics.
#pragma warpfit in      z[rows, COLS]: Elem
#pragma warpfit in      places[count, K]: i32 values(0, rows)
#pragma warpfit out     y[count, COLS]: Elem
#pragma warpfit in      scores[count, K]: Score optional
#pragma warpfit in      residual[count, COLS]: Elem strided optional
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Score = f32, f16, bf16
#pragma warpfit require COLS > 0

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), z, y, residual)
#pragma warpfit tune    THREADS = 128, 256
#pragma warpfit cpu     THREADS = 1
#pragma warpfit let     PACKS = SM ? 1 : 1024
#pragma warpfit launch  grid(ceil_div(count * COLS, THREADS * PACKS * VEC)) block(THREADS) dependent

#include "lib/tile.cuh"

__global__ void combine(const Elem* z, const int* places, Elem* y, const Score* scores,
                        Strided<const Elem, 2> residual, i64 count) {
  wait_for_previous_kernel();
  admit_next_kernel();
  const auto total = [&](i64 i) {
    const Cell<COLS, VEC> at(i);
    Pack<Elem, VEC> terms[K];
    WF_UNROLL
    for (int j = 0; j < K; ++j) {
      const i64 row = places[at.row * K + j];
      terms[j] = row < 0 ? Pack<Elem, VEC>{} : load_pack_once<VEC>(z + row * COLS + at.col);
    }
    Floats<VEC> sums = 0;
    WF_UNROLL
    for (int j = 0; j < K; ++j) {
      sums += widen(terms[j]) * (HAS_SCORES ? float(scores[at.row * K + j]) : 1.f);
    }
    return HAS_RESIDUAL ? sums + load<VEC>(at.in(residual)) : sums;
  };
  for_tile<THREADS, PACKS>(blockIdx.x, count * (COLS / VEC), total,
                           [&](i64 i, const Floats<VEC>& sums) { store(y + i * VEC, sums); });
}
