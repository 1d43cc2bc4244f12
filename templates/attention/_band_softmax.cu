// Attention weights from one block of scores: a softmax over the keys that each query sees, and
// zeros elsewhere. lib/band.cuh says which keys those are. `log_sums` is for the backward pass.
#pragma warpfit in      scores[rows..., cols]: f32 values(-8, 8)
#pragma warpfit out     weights[rows..., cols]: Elem
#pragma warpfit out     log_sums[rows]: f32
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  offset: i32 = 0
#pragma warpfit scalar  tokens: i32 = 1
#pragma warpfit scalar  reach: i32 = 1
#pragma warpfit scalar  heads: i32 = 1
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require tokens > 0 && reach > 0 && heads > 0 && offset >= 0
#pragma warpfit require offset + tokens <= cols "every query must be among the keys"
#pragma warpfit require rows <= 1073741824 && cols <= 1073741824

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), scores, weights)
#pragma warpfit tune    LANES = team(bucket(cols) / VEC / 2), \
                                team(bucket(cols) / VEC / 4), \
                                team(bucket(cols) / VEC)
#pragma warpfit cpu     LANES = 1
#pragma warpfit let     ROWS = SM > 0 ? max(256 / LANES, 1) : 1
#pragma warpfit launch  grid(ceil_div(rows, ROWS)) block(LANES, ROWS)

#include "lib/band.cuh"
#include "lib/logsumexp.cuh"
#include "lib/row.cuh"

__global__ void band_softmax(const float* __restrict__ scores, Elem* __restrict__ weights,
                             float* __restrict__ log_sums, float scale, int offset, int tokens,
                             int reach, int heads, i64 rows, i64 cols) {
  const TeamRow row = TeamRow::of<ROWS>(blockIdx.x, rows);
  const Band band(row.index, offset, tokens, reach, heads);
  const i64 start = row.index * cols;
  ExpSum<Elem> total;
  for_columns<LANES, VEC>(cols, [&](int col) {
    if (band.touches<VEC>(col)) total.add(band.scaled<VEC>(scores + start, col, scale));
  });
  total.merge<LANES>();
  if (!row.live) return;

  if (threadIdx.x == 0) log_sums[row.index] = total.peak + logf(total.scaled);
  const float share = 1 / total.scaled;
  for_columns<LANES, VEC>(cols, [&](int col) {
    Floats<VEC> result = 0;
    if (band.touches<VEC>(col)) {
      result = exp_for<Elem>(band.scaled<VEC>(scores + start, col, scale) - total.peak) * share;
    }
    store(weights + start + col, result);
  });
}
