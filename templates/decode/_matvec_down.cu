// s = scale * x A^T for up to three adapters, side by side: what matvec.cu takes as its `s`.
// With NORM, x first goes through RMSNorm. A block makes one element.
#pragma warpfit in      x[batch..., COLS]: Elem strided
#pragma warpfit in      a[RANK, COLS]: Factor optional
#pragma warpfit in      a2[RANK2, COLS]: Factor optional
#pragma warpfit in      a3[RANK3, COLS]: Factor optional
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  scale2: f32 = 1
#pragma warpfit scalar  scale3: f32 = 1
#pragma warpfit out     s[batch..., RANK + RANK2 + RANK3]: f32
#pragma warpfit option  NORM = 0
#pragma warpfit in      norm_weight[COLS]: Elem optional
#pragma warpfit scalar  eps: f32 = 1e-6
#pragma warpfit scalar  offset: f32 = 0
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Factor = f32, f16, bf16
#pragma warpfit let     RANKS = RANK + RANK2 + RANK3
#pragma warpfit require COLS > 0 && RANKS > 0 && batch <= 8
#pragma warpfit require NORM || !HAS_NORM_WEIGHT "norm_weight needs NORM"

#pragma warpfit let     WIDEST = max(sizeof(Elem), sizeof(Factor))
#pragma warpfit let     VEC = alignment(16 / WIDEST, x, a, a2, a3, norm_weight)
#pragma warpfit let     LANES = !SM ? 1 : COLS > 2048 * VEC ? 1024 : COLS > 1024 * VEC ? 512 : 256
#pragma warpfit launch  grid(RANKS, batch) block(LANES) dependent

#include "lib/reduce.cuh"
#include "lib/stream.cuh"

__global__ void matvec_down(Strided<const Elem, 2> x, const Factor* a, const Factor* a2,
                            const Factor* a3, float scale, float scale2, float scale3, f32* s,
                            const Elem* norm_weight, float eps, float offset) {
  admit_next_kernel();
  const int rank = blockIdx.x, sample = blockIdx.y;
  const Factor* row = rank < RANK           ? a + i64{rank} * COLS
                      : rank < RANK + RANK2 ? a2 + i64{rank - RANK} * COLS
                                            : a3 + i64{rank - RANK - RANK2} * COLS;
  if (VEC * sizeof(Factor) == 16 && threadIdx.x == 0 && sample == 0) {
    prefetch_span(row, COLS * sizeof(Factor));
  }
  wait_for_previous_kernel();

  Floats<VEC> products = 0, squares = 0;
#pragma unroll 4
  for (int col = threadIdx.x * VEC; col < COLS; col += LANES * VEC) {
    Floats<VEC> xs = load<VEC>(x.row(sample) + col);
    if (NORM) squares += xs * xs;
    if (HAS_NORM_WEIGHT) xs *= load<VEC>(norm_weight + col) + offset;
    products += xs * load<VEC>(row + col);
  }
  const Floats<2> totals = team_sums<LANES>(sum(products), sum(squares));
  if (threadIdx.x > 0) return;
  const float own_scale = rank < RANK ? scale : rank < RANK + RANK2 ? scale2 : scale3;
  s[sample * RANKS + rank] =
      totals[0] * (NORM ? rsqrtf(totals[1] * (1.f / COLS) + eps) : 1) * own_scale;
}
