// The gradients of rms_norm. `dbypass` is what reaches x by way of the residual, and joins dx.
#pragma warpfit in      dy[rows..., COLS]: Grad strided
#pragma warpfit in      x[rows..., COLS]: Elem strided
#pragma warpfit in      weight[COLS]: Weight optional
#pragma warpfit out     dx[rows..., COLS]: Elem
#pragma warpfit out     dweight[COLS]: Weight optional
#pragma warpfit scalar  eps: f32 = 1e-6
#pragma warpfit scalar  offset: f32 = 0
#pragma warpfit in      dbypass[rows..., COLS]: Elem strided optional
#pragma warpfit type    Grad = f32, f16, bf16
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Weight = f32, f16, bf16
#pragma warpfit require COLS > 0

#pragma warpfit tune    VEC = alignment(16 / max(sizeof(Elem), sizeof(Grad)), dy, x, weight, dx, dbypass)
#pragma warpfit tune    PACKS = 2, 1, 4
#pragma warpfit tune    THREADS = 256, 384, 512
#pragma warpfit tune    BLOCKS = 3, 2, 4, 1
#pragma warpfit tune    AHEAD = 1, 0
#pragma warpfit cpu     VEC = 1, alignment(16, COLS)
#pragma warpfit cpu     PACKS = COLS
#pragma warpfit cpu     THREADS = 1
#pragma warpfit cpu     BLOCKS = 8
#pragma warpfit cpu     AHEAD = 0
#pragma warpfit let     LANES = team(ceil_div(COLS, PACKS * VEC))
#pragma warpfit let     ROWS = max(THREADS / LANES, 1)
#pragma warpfit require BLOCKS * ROWS * LANES <= 1024 && (SM == 0 || BLOCKS * ROWS * LANES > 256)

#pragma warpfit let     parts = min(ceil_div(rows, ROWS), BLOCKS * processors)
#pragma warpfit let     STRIP = SM > 0 ? 8 : 1
#pragma warpfit let     SPLIT = SM > 0 ? 64 : 1
#pragma warpfit workspace partial[HAS_DWEIGHT * parts, COLS]: f32
#pragma warpfit launch  rms_norm_backward grid(parts) block(LANES, ROWS) occupancy(BLOCKS)
#pragma warpfit launch  rms_norm_dweight grid(ceil_div(COLS, STRIP)) block(STRIP, SPLIT) \
                        dependent when(HAS_DWEIGHT)

#include "lib/columns.cuh"
#include "lib/rms.cuh"

using Row = RowOf<COLS, VEC, LANES, (SM > 0 && COLS <= 16384)>;
using Scale = NormWeight<Elem, Weight, HAS_WEIGHT, false>;

__global__ void rms_norm_backward(Strided<const Grad, 2> dy, Strided<const Elem, 2> x,
                                  const Weight* weight, Elem* __restrict__ dx, float eps,
                                  float offset, Strided<const Elem, 2> dbypass,
                                  float* __restrict__ partial, i64 rows) {
  ColumnSums<Row, ROWS, HAS_DWEIGHT> dweight(partial + i64{blockIdx.x} * COLS);
  // From the last row, since those that dy's kernel wrote last are still in the L2.
  for (i64 block = (rows - 1) / ROWS - blockIdx.x; block >= 0; block -= gridDim.x) {
    const TeamRow row = TeamRow::of<ROWS>(block, rows);
    const auto xs = Row::read_once(x.row(row.index));
    const auto dys = Row::read_once(dy.row(row.index));
    const auto bypasses = Row::read_once<HAS_DBYPASS>(dbypass.row(row.index));
    // Memory would otherwise idle while the block reduces.
    if (const i64 next = row.index - AHEAD * ROWS * gridDim.x; AHEAD > 0 && next >= 0) {
      Row::fetch_ahead(x.row(next));
      Row::fetch_ahead(dy.row(next));
      if (HAS_DBYPASS) Row::fetch_ahead(dbypass.row(next));
    }
    rms_gradients<Row>(
        xs, dys, Scale{weight, offset}, eps, [&](Place at, auto dxs, auto dweights, auto) {
          if (!row.live) return;
          store(dx + row.index * COLS + at.col, HAS_DBYPASS ? dxs + bypasses[at] : dxs);
          dweight.add(at, dweights);
        });
  }
  admit_next_kernel();
  dweight.finish();
}

__global__ void rms_norm_dweight(float* partial, Weight* dweight, i64 parts) {
  wait_for_previous_kernel();
  sum_partials<COLS, STRIP, SPLIT>(partial, parts, dweight);
}
