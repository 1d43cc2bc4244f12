// A grouped product for any card.
#include "experts/product.cuh"
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit let     MMA = SM >= 75 && sizeof(Elem) == 2 && aligned(8, x, y, weight, s, b, bias) && \
                              alignment(8, DEPTH, COLS, RANK) == 8
#pragma warpfit let     THREADS = SM ? 128 : 1
// Blocks that run together share their rows, and all of an expert's matrix stays in the L2.
#pragma warpfit let     ACROSS = ceil_div(COLS, 128)
#pragma warpfit launch  grid(rows / 64 * ACROSS) block(THREADS)

#include "experts/mma_tile.cuh"

__global__ void grouped_mma(const Elem* x, Strided<Elem, 2> y, Strided<const Elem, 3> weight,
                            const int* offsets, const int* tokens, const Elem* bias,
                            Strided<const Elem, 2> s, Strided<const Elem, 3> b, i64 height,
                            i64 rows) {
  const int block = blockIdx.x / ACROSS;
  if (block >= offsets[EXPERTS]) return;
  int expert = 0;  // the last one that starts no later
  WF_UNROLL
  for (int left = EXPERTS; left > 1; left -= left / 2) {
    if (offsets[expert + left / 2] <= block) expert += left / 2;
  }

  const auto term = [&](Lines<false> left, Strided<const Elem, 3> stack) {
    const int depth = left.width;
    const Lines<TRANSPOSED> right{stack.row(expert, 0), stack.strides[1], TRANSPOSED ? depth : COLS,
                                  TRANSPOSED ? COLS : depth};
    return Term<false, TRANSPOSED>{left, right, 0, depth};
  };
  const auto finish = [&]<int N>(i64 row, int col, Floats<N> sums) {
    if (HAS_BIAS) sums += load<N>(bias + i64{expert} * COLS + col);
    store(y.row(row) + col, sums);
  };
  multiply_tile(
      block * i64{kBlockRows}, blockIdx.x % ACROSS * kTileCols, rows, COLS, finish,
      term({x, DEPTH, HAS_TOKENS ? rows : height, DEPTH, HAS_TOKENS ? tokens : nullptr}, weight),
      term({s.data, s.strides[0], rows, HAS_S ? RANK : 0}, b));
}
