// The gradient of band_softmax's scores, and its weights again, from scores that were recomputed.
#pragma warpfit in      scores[rows..., cols]: f32
#pragma warpfit in      dweights[rows..., cols]: f32
#pragma warpfit in      log_sums[rows]: f32 values(4, 8)
#pragma warpfit out     weights[rows..., cols]: Elem
#pragma warpfit out     dscores[rows..., cols]: Elem
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  offset: i32 = 0
#pragma warpfit scalar  tokens: i32 = 1
#pragma warpfit scalar  reach: i32 = 1
#pragma warpfit scalar  heads: i32 = 1
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require tokens > 0 && reach > 0 && heads > 0 && offset >= 0
#pragma warpfit require offset + tokens <= cols "every query must be among the keys"
#pragma warpfit require rows <= 1073741824 && cols <= 1073741824

#pragma warpfit tune    VEC = alignment(16 / sizeof(Elem), scores, dweights, weights, dscores)
#pragma warpfit tune    LANES = team(bucket(cols) / VEC / 2), \
                                team(bucket(cols) / VEC), \
                                team(bucket(cols) / VEC / 4)
#pragma warpfit cpu     LANES = 1
#pragma warpfit let     ROWS = SM > 0 ? max(256 / LANES, 1) : 1
#pragma warpfit launch  grid(ceil_div(rows, ROWS)) block(LANES, ROWS)

#include "lib/band.cuh"
#include "lib/math.cuh"
#include "lib/row.cuh"

__global__ void band_softmax_backward(const float* __restrict__ scores,
                                      const float* __restrict__ dweights,
                                      const float* __restrict__ log_sums,
                                      Elem* __restrict__ weights, Elem* __restrict__ dscores,
                                      float scale, int offset, int tokens, int reach, int heads,
                                      i64 rows, i64 cols) {
  const TeamRow row = TeamRow::of<ROWS>(blockIdx.x, rows);
  const Band band(row.index, offset, tokens, reach, heads);
  const i64 start = row.index * cols;
  const float log_sum = log_sums[row.index];
  const auto weight = [&](int col) {
    return exp_for<Elem>(band.scaled<VEC>(scores + start, col, scale) - log_sum);
  };
  const auto dweight = [&](int col) { return load<VEC>(dweights + start + col); };

  float mean = 0;
  for_columns<LANES, VEC>(cols, [&](int col) {
    if (band.touches<VEC>(col)) mean += sum(weight(col) * dweight(col));
  });
  mean = team_sums<LANES>(mean)[0];
  if (!row.live) return;

  for_columns<LANES, VEC>(cols, [&](int col) {
    Floats<VEC> w = 0, dscore = 0;
    if (band.touches<VEC>(col)) {
      w = weight(col);
      dscore = w * (dweight(col) - mean) * scale;
    }
    store(weights + start + col, w);
    store(dscores + start + col, dscore);
  });
}
