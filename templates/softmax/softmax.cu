// y = softmax(x) along each row. The width is a run-time value, since in attention it is a length,
// so the row cannot be held in registers: its second reading comes from the cache.
#pragma warpfit in      x[rows..., cols]: Elem strided
#pragma warpfit out     y[rows..., cols]: Out
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Out = Elem, f32

#pragma warpfit tune    VEC = alignment(16 / sizeof(Out), x, y)
#pragma warpfit tune    LANES = team(bucket(cols) / VEC / 4), \
                                team(bucket(cols) / VEC / 8), \
                                team(bucket(cols) / VEC / 2)
#pragma warpfit tune    THREADS = 256, 128
#pragma warpfit cpu     LANES = 1
#pragma warpfit cpu     THREADS = 1
#pragma warpfit let     ROWS = max(THREADS / LANES, 1)
#pragma warpfit launch  grid(ceil_div(rows, ROWS)) block(LANES, ROWS)

#include "lib/logsumexp.cuh"
#include "lib/row.cuh"

__global__ void softmax(Strided<const Elem, 2> x, Out* __restrict__ y, i64 rows, i64 cols) {
  const TeamRow row = TeamRow::of<ROWS>(blockIdx.x, rows);
  const Elem* xs = x.row(row.index);
  ExpSum<Out> total;
  for_columns<LANES, VEC>(cols, [&](i64 col) { total.add(load<VEC>(xs + col)); });
  total.merge<LANES>();
  if (!row.live) return;

  const float scale = 1 / total.scaled;
  for_columns<LANES, VEC>(cols, [&](i64 col) {
    store(y + row.index * cols + col, exp_for<Out>(load<VEC>(xs + col) - total.peak) * scale);
  });
}
