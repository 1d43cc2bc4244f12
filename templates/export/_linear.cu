// A linear layer in any dtype, at any alignment and on any device.
#include "export/linear.cuh"
#pragma warpfit type    Elem = f32, f16, bf16

#pragma warpfit let     LANES = alignment(4, DEPTH, x, weight)
#pragma warpfit tune    TILE = bucket(rows) >= 1024 && SM >= 80 ? 128 : 64, 64, 32
#pragma warpfit cpu     TILE = 32
#pragma warpfit let     METHOD = SM < 80 ? 0 : sizeof(Elem) == 4 ? 1 : 2
#pragma warpfit let     THREADS = !SM ? 1 : TILE == 128 ? 256 : 128
#pragma warpfit let     TERMS = TILE == 128 ? 16 : 32
#pragma warpfit launch  grid(ceil_div(rows, TILE) * ceil_div(COLS, TILE)) block(THREADS) \
                        shared(4 * TILE * max(TERMS == 32 ? 192 : 80, TILE + 8)) occupancy(1)

#include "lib/fused/matmul.cuh"

__global__ void linear(Strided<const Elem, 2> x, Strided<const Elem, 2> weight, Strided<Elem, 2> y,
                       const Elem* bias, Strided<const Elem, 2> addend, i64 rows) {
  using Rows = Operand<Elem, LANES, true, i64>;
  const Rows left{x.data, rows, 0, x.strides[0], 1},
      right{weight.data, COLS, 0, weight.strides[0], 1};
  Matmul<Method(METHOD), TILE, TERMS, THREADS, 1, i64>::run(
      left, right, DEPTH, [&](i64, i64 row, i64 col, Lanes<f32, 1> sums) {
        float total = sums.of[0];
        if (HAS_BIAS) total += bias[col];
        if (HAS_ADDEND) total += addend.row(row)[col];
        y.row(row)[col] = Elem(total);
      });
}
