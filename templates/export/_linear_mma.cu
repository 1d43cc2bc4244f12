// A linear layer in 16 bits, on the tensor cores of any card.
#include "export/linear.cuh"
#pragma warpfit type    Elem = bf16, f16
#pragma warpfit require SM >= 75 && aligned(8, x, weight, y, bias, addend)

#pragma warpfit let     MMA = 1
#pragma warpfit let     THREADS = 128
#pragma warpfit let     ACROSS = ceil_div(COLS, 128)
#pragma warpfit let     down = ceil_div(rows, 64)
#pragma warpfit launch  grid(down * ACROSS) block(THREADS)

#include "experts/mma_tile.cuh"

// Blocks that run together share this many tiles of rows, which then stay in the L2.
constexpr int kBand = 16;

__global__ void linear_mma(Strided<const Elem, 2> x, Strided<const Elem, 2> weight,
                           Strided<Elem, 2> y, const Elem* bias, Strided<const Elem, 2> addend,
                           i64 rows, int down) {
  const int band = blockIdx.x / (kBand * ACROSS) * kBand, within = blockIdx.x % (kBand * ACROSS);
  const int height = min(down - band, kBand);
  const auto finish = [&](i64 row, int col, Floats<2> sums) {
    if (HAS_BIAS) sums += load<2>(bias + col);
    if (HAS_ADDEND) sums += load<2>(addend.row(row) + col);
    store(y.row(row) + col, sums);
  };
  const Term<false, false> term{
      {x.data, x.strides[0], rows, DEPTH}, {weight.data, weight.strides[0], COLS, DEPTH}, 0, DEPTH};
  multiply_tile(i64{band + within % height} * kTileRows, within / height * kTileCols, rows, COLS,
                finish, term);
}
