// dx = y * (dy - sum(y * dy)) along each row, where y is softmax's result.
#pragma warpfit in      dy[rows..., cols]: Out strided
#pragma warpfit in      y[rows..., cols]: Out strided
#pragma warpfit out     dx[rows..., cols]: Elem
#pragma warpfit type    Out = f32, f16, bf16
#pragma warpfit type    Elem = Out, f16, bf16

#pragma warpfit tune    VEC = alignment(16 / sizeof(Out), dy, y, dx)
#pragma warpfit tune    LANES = team(bucket(cols) / VEC / 2), \
                                team(bucket(cols) / VEC / 4), \
                                team(bucket(cols) / VEC)
#pragma warpfit tune    THREADS = 256, 128
#pragma warpfit cpu     LANES = 1
#pragma warpfit cpu     THREADS = 1
#pragma warpfit let     ROWS = max(THREADS / LANES, 1)
#pragma warpfit launch  grid(ceil_div(rows, ROWS)) block(LANES, ROWS)

#include "lib/row.cuh"

__global__ void softmax_backward(Strided<const Out, 2> dy, Strided<const Out, 2> y,
                                 Elem* __restrict__ dx, i64 rows, i64 cols) {
  const TeamRow row = TeamRow::of<ROWS>(blockIdx.x, rows);
  const Out* dys = dy.row(row.index);
  const Out* ys = y.row(row.index);
  float products = 0;
  for_columns<LANES, VEC>(
      cols, [&](i64 col) { products += sum(load<VEC>(ys + col) * load<VEC>(dys + col)); });
  const float expected = team_sums<LANES>(products)[0];
  if (!row.live) return;

  for_columns<LANES, VEC>(cols, [&](i64 col) {
    store(dx + row.index * cols + col, load<VEC>(ys + col) * (load<VEC>(dys + col) - expected));
  });
}
