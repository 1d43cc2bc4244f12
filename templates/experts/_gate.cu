// h = the experts' gated activation of `both`.
#pragma warpfit out     h[rows, COLS]: Elem
#pragma warpfit in      both[rows, 2 * COLS]: Elem
#pragma warpfit in      offsets[BOUNDS]: i32 values(0, rows / 64) sorted
#include "experts/gate_rows.cuh"
#pragma warpfit launch  grid(ceil_div(rows, WARPS)) block(LANES, WARPS)

__global__ void expert_gate(Elem* __restrict__ h, const Elem* __restrict__ both, const int* offsets,
                            float limit, float alpha, float shift) {
  const i64 row = own_row(offsets);
  if (row < 0) return;
#pragma unroll 4
  for (int col = threadIdx.x * VEC; col < COLS; col += LANES * VEC) {
    const auto [gate, up] = Halves::at(both + row * 2 * COLS, col);
    store(h + row * COLS + col, Gate{limit, alpha, shift}(gate, up).value());
  }
}
