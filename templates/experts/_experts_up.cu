// The first projections and the activation of the experts that up to 8 tokens have chosen. Each
// expert is read once: h[i] is the i-th one's, for every token.
#pragma warpfit option  TRANSPOSED = 0
#pragma warpfit option  K = 2
#pragma warpfit in      x[batch, DEPTH]: Elem strided
#pragma warpfit out     h[batch * K, batch, INNER]: Elem
#pragma warpfit in      weight[EXPERTS, (TRANSPOSED ? DEPTH : 2 * INNER), (TRANSPOSED ? 2 * INNER : DEPTH)]: Elem
#pragma warpfit in      bias[EXPERTS, 2 * INNER]: Elem optional
#include "experts/choices.cuh"
#include "experts/gate.cuh"
#pragma warpfit let     COLS = 2 * INNER
#pragma warpfit require DEPTH > 0 && DEPTH % 32 == 0 && INNER % 32 == 0 && aligned(8, x, weight)

#pragma warpfit let     PAIRS = TRANSPOSED ? 4 : 1
#pragma warpfit tune    WARPS = TRANSPOSED ? 4 : 8, 4, 8
#pragma warpfit tune    SLICES = (TRANSPOSED ? 1 : 4) * (bucket(batch) > 1 ? 2 : 1), \
                                 TRANSPOSED ? 1 : 4, TRANSPOSED ? 2 : 8
#pragma warpfit let     TILES = INNER / (8 * PAIRS)
#pragma warpfit launch  grid(min(batch * K * TILES, processors * 32 / WARPS)) block(32, WARPS) dependent

#include "experts/few_rows.cuh"

__global__ void experts_up(Strided<const Elem, 2> x, Elem* h, const Elem* weight, const Elem* bias,
                           const i64* choices, const Score* scores, const Elem* logits, float limit,
                           float alpha, float shift, int batch) {
  __shared__ Choices chosen;
  wait_for_previous_kernel();
  admit_next_kernel();  // No sooner, since the next one reads the routing before it waits.
  chosen.find(choices, scores, logits, batch);
  const Elem* row = x.row(min(int(threadIdx.x / 4), batch - 1));
  for (int job = blockIdx.x; job < chosen.count * TILES; job += gridDim.x) {
    const int place = job / TILES, tile = job % TILES;
    const i64 expert = chosen.experts[place];
    Floats<4> sums[PAIRS];
    WF_UNROLL
    for (int i = 0; i < PAIRS; ++i) sums[i] = 0;
#pragma unroll 1
    for (int round = threadIdx.y; round < kRounds; round += WARPS) {
      Round(weight + expert * COLS * DEPTH, tile, round).add_to(sums, row);
    }
    if (job != blockIdx.x) __syncthreads();  // The last job's sums may still be read.
    join_warps(sums, tile, batch, [&](int token, int pair, const Floats<2>& total) {
      const auto half = [&](int i) {
        const float own = HAS_BIAS ? float(bias[expert * COLS + column_of(pair, i)]) : 0;
        return rounded<Elem>(Floats<1>(total[i] + own));
      };
      store(h + (place * batch + token) * INNER + pair,
            Gate{limit, alpha, shift}(half(0), half(1)).value());
    });
  }
}
