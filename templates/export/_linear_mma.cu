// A linear layer in 16 bits, on the tensor cores of any card. Tiles that are too few to fill the
// card, as in decoding, use split-K, and a second launch sums their parts.
#include "export/linear.cuh"
#pragma warpfit type    Elem = bf16, f16
#pragma warpfit require SM >= 75 && aligned(8, x, weight, y, bias, addend)

#pragma warpfit let     MMA = 1
#pragma warpfit let     THREADS = 128
#pragma warpfit let     ACROSS = ceil_div(COLS, 128)
#pragma warpfit let     down = ceil_div(rows, 64)
#pragma warpfit let     splits = clamp(2 * processors / max(down * ACROSS, 1), 1, max(DEPTH / 256, 1))
#pragma warpfit workspace parts[splits > 1 ? splits : 0, rows, COLS]: f32
#pragma warpfit launch  linear_mma grid(down * ACROSS, splits) block(THREADS)
#pragma warpfit launch  sum_parts grid(ceil_div(COLS, 2 * THREADS), rows) block(THREADS) \
                        when(splits > 1)

#include "experts/mma_tile.cuh"

// Blocks that run together share this many tiles of rows, which then stay in the L2.
constexpr int kBand = 16;

struct Epilogue {
  Strided<Elem, 2> y;
  const Elem* bias;
  Strided<const Elem, 2> addend;

  __forceinline__ void operator()(i64 row, int col, Floats<2> sums) const {
    if (HAS_BIAS) sums += load<2>(bias + col);
    if (HAS_ADDEND) sums += load<2>(addend.row(row) + col);
    store(y.row(row) + col, sums);
  }
};

__global__ void linear_mma(Strided<const Elem, 2> x, Strided<const Elem, 2> weight,
                           Strided<Elem, 2> y, const Elem* bias, Strided<const Elem, 2> addend,
                           float* parts, i64 rows, int down, int splits) {
  const int band = blockIdx.x / (kBand * ACROSS) * kBand, within = blockIdx.x % (kBand * ACROSS);
  const int height = min(down - band, kBand), split = blockIdx.y;
  const auto finish = [&](i64 row, int col, Floats<2> sums) {
    if (splits == 1) return Epilogue{y, bias, addend}(row, col, sums);
    store(parts + (split * rows + row) * COLS + col, sums);
  };
  constexpr int kSteps = (DEPTH + kTileDepth - 1) / kTileDepth;
  const Term<false, false> term{{x.data, x.strides[0], rows, DEPTH},
                                {weight.data, weight.strides[0], COLS, DEPTH},
                                split * kSteps / splits * kTileDepth,
                                (split + 1) * kSteps / splits * kTileDepth};
  multiply_tile(i64{band + within % height} * kTileRows, within / height * kTileCols, rows, COLS,
                finish, term);
}

__global__ void sum_parts(const float* parts, Strided<Elem, 2> y, const Elem* bias,
                          Strided<const Elem, 2> addend, i64 rows, int splits) {
  const int row = blockIdx.y, col = 2 * (blockIdx.x * THREADS + threadIdx.x);
  if (col >= COLS) return;
  Floats<2> sums = 0;
#pragma unroll 4
  for (int split = 0; split < splits; ++split) {
    sums += load<2>(parts + (split * rows + row) * COLS + col);
  }
  Epilogue{y, bias, addend}(row, col, sums);
}
