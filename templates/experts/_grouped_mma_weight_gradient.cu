// A grouped weight gradient for any card.
#include "experts/weight_gradient.cuh"
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit let     MMA = SM >= 75 && sizeof(Elem) == 2 && aligned(8, dy, x, dweight) && \
                              alignment(8, ROWS, COLS) == 8
#pragma warpfit let     THREADS = SM ? 128 : 1
#pragma warpfit launch  grid(ceil_div(COLS, 128), ceil_div(ROWS, 64), EXPERTS) block(THREADS)

#include "experts/mma_tile.cuh"

__global__ void grouped_mma_weight_gradient(const Elem* dy, const Elem* x, Elem* dweight,
                                            const int* tokens, const int* offsets, i64 dy_height,
                                            i64 x_height, i64 depth) {
  const int expert = blockIdx.z;
  const Term<true, true> term{
      {dy, ROWS, GATHERS_DY ? depth : dy_height, ROWS, GATHERS_DY ? tokens : nullptr},
      {x, COLS, GATHERS_X ? depth : x_height, COLS, GATHERS_X ? tokens : nullptr},
      offsets[expert] * i64{kBlockRows},
      offsets[expert + 1] * i64{kBlockRows}};
  const auto finish = [&](i64 row, int col, const auto& sums) {
    store(dweight + (i64{expert} * ROWS + row) * COLS + col, sums);
  };
  multiply_tile(blockIdx.y * kTileRows, blockIdx.x * kTileCols, ROWS, COLS, finish, term);
}
