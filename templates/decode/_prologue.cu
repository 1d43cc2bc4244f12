// What a decoding product needs of x, and would otherwise compute in each of its blocks.
//
// With NORM, x first goes through RMSNorm, whose result `normed` gets. s = scale * x A^T for up to
// three adapters, side by side.
#pragma warpfit in      x[batch..., COLS]: Elem strided
#pragma warpfit option  NORM = 0
#pragma warpfit in      norm_weight[COLS]: Elem optional
#pragma warpfit scalar  eps: f32 = 1e-6
#pragma warpfit scalar  offset: f32 = 0
#pragma warpfit out     normed[batch..., COLS]: Elem optional
#pragma warpfit in      a[RANK, COLS]: Factor optional
#pragma warpfit in      a2[RANK2, COLS]: Factor optional
#pragma warpfit in      a3[RANK3, COLS]: Factor optional
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  scale2: f32 = 1
#pragma warpfit scalar  scale3: f32 = 1
#pragma warpfit out     s[batch..., RANK + RANK2 + RANK3]: f32 optional
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Factor = f32, f16, bf16
#pragma warpfit let     RANKS = RANK + RANK2 + RANK3
#pragma warpfit require COLS > 0 && HAS_S == (RANKS > 0) && batch <= 32768
#pragma warpfit require NORM || !(HAS_NORM_WEIGHT || HAS_NORMED) "norm_weight and normed need NORM"

#pragma warpfit let     WIDEST = HAS_S ? max(sizeof(Elem), sizeof(Factor)) : sizeof(Elem)
#pragma warpfit let     VEC = alignment(16 / WIDEST, x, a, a2, a3, norm_weight, normed)
// A block makes SIDE x SIDE elements of s, or a row of `normed`.
#pragma warpfit tune    SIDE = !HAS_S || bucket(batch) < 16 ? 1 : bucket(batch) < 64 ? 2 : 4
#pragma warpfit let     LANES = !SM ? 1 : clamp(ceil_pow2(COLS / VEC / 3), 128, SIDE > 2 ? 512 : 1024)
#pragma warpfit let     ACROSS = ceil_div(RANKS, SIDE)
#pragma warpfit launch  grid(ACROSS + HAS_NORMED * SIDE, ceil_div(batch, SIDE)) block(LANES) dependent

#include "lib/reduce.cuh"
#include "lib/row.cuh"
#include "lib/stream.cuh"

using Row = RowOf<COLS, VEC, LANES, (SM > 0 && COLS <= 4 * LANES * VEC)>;

struct Norm {
  const Elem* weight;
  float eps, offset;

  __forceinline__ Floats<VEC> factors(int col) const {
    return HAS_NORM_WEIGHT ? load<VEC>(weight + col) + offset : Floats<VEC>(1);
  }
  __forceinline__ float scale(float squares) const {
    return NORM ? rsqrtf(squares * (1.f / COLS) + eps) : 1;
  }
};

__forceinline__ void normalise(const Elem* x, Norm norm, Elem* normed) {
  const auto factors = Row::hold([&](Place at) { return narrow<f32>(norm.factors(at.col)); });
  wait_for_previous_kernel();
  const auto xs = Row::read(x);
  const float scale = norm.scale(COLS * Row::mean([&](Place at) { return xs[at] * xs[at]; }));
  Row::each([&](Place at) { store(normed + at.col, xs[at] * scale * factors[at]); });
}

// Returns each sample's products with the rows, and then its sum of squares.
__forceinline__ auto project(const Elem* (&samples)[SIDE], const Factor* (&rows)[SIDE], Norm norm) {
  Floats<SIDE*(SIDE + 1)> sums = 0;
#pragma unroll(SIDE > 2 ? 2 : 4)
  for (int col = threadIdx.x * VEC; col < COLS; col += LANES * VEC) {
    WF_UNROLL
    for (int i = 0; i < SIDE; ++i) {
      Floats<VEC> xs = load<VEC>(samples[i] + col);
      if (NORM) sums[i * (SIDE + 1) + SIDE] += sum(xs * xs);
      xs *= norm.factors(col);
      WF_UNROLL
      for (int j = 0; j < SIDE; ++j) sums[i * (SIDE + 1) + j] += sum(xs * load<VEC>(rows[j] + col));
    }
  }
  return sums;
}

__global__ void prologue(Strided<const Elem, 2> x, const Elem* norm_weight, float eps, float offset,
                         Elem* normed, const Factor* a, const Factor* a2, const Factor* a3,
                         float scale, float scale2, float scale3, f32* s, int batch) {
  admit_next_kernel();
  const Norm norm{norm_weight, eps, offset};
  const int first_sample = blockIdx.y * SIDE, first_rank = blockIdx.x * SIDE;
  if (HAS_NORMED && blockIdx.x >= ACROSS) {
    const int sample = first_sample + blockIdx.x - ACROSS;
    if (sample < batch) normalise(x.row(sample), norm, normed + i64{sample} * COLS);
    return;
  }

  const Elem* samples[SIDE];
  const Factor* rows[SIDE];
  WF_UNROLL
  for (int i = 0; i < SIDE; ++i) {
    const i64 rank = min(first_rank + i, RANKS - 1);
    samples[i] = x.row(min(first_sample + i, batch - 1));
    rows[i] = rank < RANK           ? a + rank * COLS
              : rank < RANK + RANK2 ? a2 + (rank - RANK) * COLS
                                    : a3 + (rank - RANK - RANK2) * COLS;
    if (VEC * sizeof(Factor) == 16 && threadIdx.x == 0 && blockIdx.y == 0) {
      prefetch_span(rows[i], COLS * sizeof(Factor));
    }
  }
  wait_for_previous_kernel();

  constexpr int kWarp = LANES < 32 ? LANES : 32;
  __shared__ Floats<SIDE*(SIDE + 1)> of_warp[LANES / kWarp];
  const auto sums = sum_in_warp<kWarp>(project(samples, rows, norm));
  if (threadIdx.x % kWarp == 0) of_warp[threadIdx.x / kWarp] = sums;
  __syncthreads();
  for (int each = threadIdx.x; each < SIDE * SIDE; each += LANES) {
    const int i = each / SIDE, j = each % SIDE, rank = first_rank + j;
    if (first_sample + i >= batch || rank >= RANKS) continue;
    float product = 0, squares = 0;
    for (const auto& part : of_warp) {
      product += part[i * (SIDE + 1) + j];
      squares += part[i * (SIDE + 1) + SIDE];
    }
    const float own_scale = rank < RANK ? scale : rank < RANK + RANK2 ? scale2 : scale3;
    s[(first_sample + i) * RANKS + rank] = product * norm.scale(squares) * own_scale;
  }
}
