// The gradients of `both` and of the scores, for the experts' activation times its row's score. `h`
// comes with the gradient of that product, and leaves with the product itself.
#pragma warpfit inout   h[rows, COLS]: Elem
#pragma warpfit in      both[rows, 2 * COLS]: Elem
#pragma warpfit out     dboth[rows, 2 * COLS]: Elem
#pragma warpfit in      offsets[BOUNDS]: i32 values(0, rows / 64) sorted
#pragma warpfit in      row_scores[rows]: f32
#pragma warpfit in      places[pairs]: i32 values(0, rows / 64 * 64)
#pragma warpfit out     dscores[pairs]: f32
#include "experts/gate_rows.cuh"
#pragma warpfit require aligned(VEC, dboth)
#pragma warpfit let     SHARES = 1
#pragma warpfit workspace partial[rows]: f32
#pragma warpfit launch  expert_gate_backward grid(ceil_div(rows, WARPS)) block(LANES, WARPS)
#pragma warpfit launch  score_gradients grid(ceil_div(pairs, 256)) block(SM ? 256 : 1) dependent

#include "experts/score_gradients.cuh"
#include "lib/reduce.cuh"

__global__ void expert_gate_backward(Elem* __restrict__ h, const Elem* __restrict__ both,
                                     Elem* __restrict__ dboth, const int* offsets,
                                     const float* row_scores, float* partial, float limit,
                                     float alpha, float shift) {
  const i64 row = own_row(offsets);
  if (row < 0) return;
  const float score = row_scores[row];
  Floats<1> dscore = 0;
#pragma unroll 2
  for (int col = threadIdx.x * VEC; col < COLS; col += LANES * VEC) {
    const auto [gate, up] = Halves::at(both + row * 2 * COLS, col);
    const auto gated = Gate{limit, alpha, shift}(gate, up);
    const Floats<VEC> dh = load<VEC>(h + row * COLS + col), scaled = dh * score;
    dscore += sum(dh * gated.value());
    Halves{scaled * gated.by_gate(), scaled * gated.by_up()}.store_at(dboth + row * 2 * COLS, col);
    store(h + row * COLS + col, gated.value() * score);
  }
  dscore = sum_in_warp<LANES>(dscore);
  if (threadIdx.x == 0) partial[row] = dscore[0];
}
