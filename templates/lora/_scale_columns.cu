// y = x * factors + bias, with a factor for each column: DoRA's magnitude over its weight's norm.
#pragma warpfit in      x[rows..., COLS]: Elem strided
#pragma warpfit in      factors[COLS]: Factor
#pragma warpfit in      bias[COLS]: Bias optional
#pragma warpfit out     y[rows..., COLS]: Elem
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Factor = f32, f16, bf16
#pragma warpfit type    Bias = f32, f16, bf16
#pragma warpfit require COLS > 0

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), x, factors, bias, y)
#pragma warpfit tune    PACKS = 2, 1, 4
#pragma warpfit tune    THREADS = 256, 128, 512
#pragma warpfit cpu     PACKS = 1024
#pragma warpfit cpu     THREADS = 1
#pragma warpfit launch  grid(ceil_div(rows * COLS, THREADS * PACKS * VEC)) block(THREADS)

#include "lib/tile.cuh"

__global__ void scale_columns(Strided<const Elem, 2> x, const Factor* factors, const Bias* bias,
                              Elem* __restrict__ y, i64 rows) {
  using At = Cell<COLS, VEC>;
  for_tile<THREADS, PACKS>(
      blockIdx.x, rows * (COLS / VEC), [&](i64 i) { return load_pack<VEC>(At(i).in(x)); },
      [&](i64 i, const auto& pack) {
        const Floats<VEC> scaled = widen(pack) * load<VEC>(factors + At(i).col);
        store(y + i * VEC, HAS_BIAS ? scaled + load<VEC>(bias + At(i).col) : scaled);
      });
}
