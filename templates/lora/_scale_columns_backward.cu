// The gradients of _scale_columns for x and for the factors.
#pragma warpfit in      dy[rows..., COLS]: Elem strided
#pragma warpfit in      x[rows..., COLS]: Elem strided
#pragma warpfit in      factors[COLS]: Factor
#pragma warpfit out     dx[rows..., COLS]: Elem
#pragma warpfit out     dfactors[COLS]: Factor
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Factor = f32, f16, bf16
#pragma warpfit require COLS > 0

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), dy, x, factors, dx)
#pragma warpfit tune    BLOCKS = 2, 1, 4
#pragma warpfit cpu     BLOCKS = 8
#pragma warpfit let     LANES = SM > 0 ? team(ceil_div(COLS, 2 * VEC)) : 1
#pragma warpfit let     ROWS = SM > 0 ? max(512 / LANES, 1) : 1

#pragma warpfit let     parts = min(ceil_div(rows, ROWS), BLOCKS * processors)
#pragma warpfit let     STRIP = SM > 0 ? 8 : 1
#pragma warpfit let     SPLIT = SM > 0 ? 64 : 1
#pragma warpfit workspace partial[parts, COLS]: f32
#pragma warpfit launch  scale_columns_backward grid(parts) block(LANES, ROWS)
#pragma warpfit launch  scale_columns_dfactors grid(ceil_div(COLS, STRIP)) block(STRIP, SPLIT) \
                        dependent

#include "lib/columns.cuh"

using Row = RowOf<COLS, VEC, LANES, (SM > 0 && COLS <= 16384)>;

__global__ void scale_columns_backward(Strided<const Elem, 2> dy, Strided<const Elem, 2> x,
                                       const Factor* factors, Elem* __restrict__ dx,
                                       float* __restrict__ partial, i64 rows) {
  ColumnSums<Row, ROWS, true> dfactors(partial + i64{blockIdx.x} * COLS);
  for (i64 row = blockIdx.x * ROWS + threadIdx.y; row < rows; row += gridDim.x * ROWS) {
    const auto xs = Row::read_once(x.row(row));
    const auto dys = Row::read_once(dy.row(row));
    Row::each([&](Place at) {
      store(dx + row * COLS + at.col, dys[at] * load<VEC>(factors + at.col));
      dfactors.add(at, dys[at] * xs[at]);
    });
  }
  admit_next_kernel();
  dfactors.finish();
}

__global__ void scale_columns_dfactors(float* partial, Factor* dfactors, i64 parts) {
  wait_for_previous_kernel();
  sum_partials<COLS, STRIP, SPLIT>(partial, parts, dfactors);
}
