// y = residual + the last projections of _experts_up's h, times their scores. A block takes some
// columns through all the chosen experts, so it needs no atomics.
//
// The routing is read while the previous kernel still runs. That kernel must not write it.
#pragma warpfit option  TRANSPOSED = 0
#pragma warpfit option  K = 2
#pragma warpfit out     y[batch, COLS]: Elem
#pragma warpfit in      h[batch * K, batch, DEPTH]: Elem
#pragma warpfit in      weight[EXPERTS, (TRANSPOSED ? DEPTH : COLS), (TRANSPOSED ? COLS : DEPTH)]: Elem
#pragma warpfit in      bias[EXPERTS, COLS]: Elem optional
#pragma warpfit in      residual[batch, COLS]: Elem strided optional
#include "experts/choices.cuh"
#pragma warpfit require DEPTH > 0 && DEPTH % 32 == 0 && COLS % 32 == 0 && aligned(8, h, weight)

#pragma warpfit let     PAIRS = TRANSPOSED ? 2 : 1
#pragma warpfit tune    WARPS = TRANSPOSED ? 24 : 16, 16, 32
#pragma warpfit tune    SLICES = TRANSPOSED ? 1 : 4, 2
#pragma warpfit launch  grid(batch ? COLS / (16 * PAIRS) : 0) block(32, WARPS) dependent

#include "experts/few_rows.cuh"

__global__ void experts_down(const Elem* h, Elem* y, const Elem* weight, const Elem* bias,
                             Strided<const Elem, 2> residual, const i64* choices,
                             const Score* scores, const Elem* logits, int batch) {
  __shared__ Choices chosen;
  admit_next_kernel();
  chosen.find(choices, scores, logits, batch);
  const int jobs = chosen.count * kRounds;
  wait_for_previous_kernel();

  Floats<4> totals[PAIRS];
  WF_UNROLL
  for (int i = 0; i < PAIRS; ++i) totals[i] = 0;
#pragma unroll 1
  for (int job = threadIdx.y; job < jobs; job += WARPS) {
    const int place = job / kRounds;
    Floats<4> sums[PAIRS];
    WF_UNROLL
    for (int i = 0; i < PAIRS; ++i) sums[i] = 0;
    Round(weight + i64{chosen.experts[place]} * COLS * DEPTH, blockIdx.x, job % kRounds)
        .add_to(sums, h + (place * batch + min(int(threadIdx.x / 4), batch - 1)) * DEPTH);
    WF_UNROLL
    for (int i = 0; i < 4 * PAIRS; ++i) {
      // What another token's expert makes of this one may have overflowed.
      const float share = chosen.shares[place][threadIdx.x % 4 * 2 + i % 2];
      if (share != 0) totals[i / 4][i % 4] += share * sums[i / 4][i % 4];
    }
  }
  join_warps(totals, blockIdx.x, batch, [&](int token, int pair, Floats<2> total) {
    WF_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int col = column_of(pair, half);
      for (int place = 0; HAS_BIAS && place < chosen.count; ++place) {
        total[half] += chosen.shares[place][token] * bias[i64{chosen.experts[place]} * COLS + col];
      }
      if (HAS_RESIDUAL) total[half] += residual.row(token)[col];
      y[token * COLS + col] = Elem(total[half]);
    }
  });
}
