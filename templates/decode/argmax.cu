// Where each row's largest value is. As in PyTorch, the first of equals wins, and NaN beats all.
// `counter` goes up by one, so that a graph of a decoding step can advance its own position.
#pragma warpfit in      x[rows, COLS]: Elem strided
#pragma warpfit out     places[rows]: i64
#pragma warpfit inout   counter[1]: i64 optional values(0, 1)
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require COLS > 0 && COLS <= 1073741824

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), x)
#pragma warpfit tune    THREADS = max(team(COLS / VEC / 4), 32)
#pragma warpfit cpu     VEC = 1
#pragma warpfit cpu     THREADS = 1
#pragma warpfit launch  grid(rows) block(THREADS) dependent

#include "decode/rank.cuh"
#include "lib/row.cuh"

__global__ void argmax(Strided<const Elem, 2> x, i64* places, i64* counter) {
  admit_next_kernel();
  wait_for_previous_kernel();
  Rank best = 0;
  RowOf<COLS, VEC, THREADS, false>::each([&](Place at) {
    const Floats<VEC> values = load<VEC>(x.row(blockIdx.x) + at.col);
    WF_UNROLL
    for (int i = 0; i < VEC; ++i) best = higher(best, rank_of(values[i], at.col + i));
  });
  best = highest<THREADS>(best);
  if (threadIdx.x != 0) return;
  places[blockIdx.x] = place_of(best);
  if (HAS_COUNTER && blockIdx.x == 0) ++*counter;
}
