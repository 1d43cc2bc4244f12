// Sorts the pairs of a token and a chosen expert into the rows that routing.cuh describes, and
// gives each row its pair's score. The sort is stable, so that sums come in the same order each time.
// There must be `rows` enough for the most padding that any choices could need.
#pragma warpfit out     offsets[BOUNDS]: i32
#pragma warpfit in      choices[count, K]: i64 values(0, BOUNDS - 1)
#pragma warpfit in      scores[count, K]: Score
#pragma warpfit out     places[count, K]: i32
#pragma warpfit out     tokens[rows]: i32
#pragma warpfit out     row_scores[rows]: f32
#pragma warpfit type    Score = f32, f16, bf16
#pragma warpfit let     EXPERTS = BOUNDS - 1
#pragma warpfit require EXPERTS > 0 && EXPERTS <= 4096 && K > 0 && rows < 2147483136

// A block takes a run of pairs, and each of its threads looks through all of it for one expert.
#pragma warpfit let     THREADS = SM ? min(ceil_div(EXPERTS, 32) * 32, 1024) : 1
#pragma warpfit let     runs = clamp(ceil_div(count * K, 256), 1, 128)
#pragma warpfit let     length = ceil_div(count * K, runs)
#pragma warpfit workspace counts[runs, EXPERTS]: i32
#pragma warpfit launch  count_pairs grid(runs) block(THREADS)
#pragma warpfit launch  place_pairs grid(runs) block(THREADS) dependent

#include "experts/routing.cuh"

// Calls `visit(pair, expert)` in order for those of the block's pairs whose expert is this
// thread's.
__forceinline__ void for_own_pairs(const i64* choices, int pairs, int length, auto visit) {
  constexpr int kStaged = 256;
  __shared__ __align__(16) int staged[kStaged];
  const int end = min(int(blockIdx.x + 1) * length, pairs);
  for (int first = blockIdx.x * length; first < end; first += kStaged) {
    __syncthreads();
    for (int i = threadIdx.x; i < kStaged; i += THREADS) {
      const i64 choice = first + i < end ? choices[first + i] : -1;
      staged[i] = choice >= 0 && choice < EXPERTS ? choice : -1;
    }
    __syncthreads();
#pragma unroll 16
    for (int i = 0; i < kStaged; ++i) {
      const int expert = staged[i];
      const bool is_own = THREADS >= EXPERTS ? expert == threadIdx.x
                                             : expert >= 0 && expert % THREADS == threadIdx.x;
      if (is_own) visit(first + i, expert);
    }
  }
}

__global__ void count_pairs(const i64* choices, int* places, int* counts, int count, int length) {
  admit_next_kernel();
  int own[(EXPERTS + THREADS - 1) / THREADS] = {};
  // For now a pair's place is its rank among those of its run and its expert.
  for_own_pairs(choices, count * K, length, [&](int pair, int expert) {
    places[pair] = own[THREADS >= EXPERTS ? 0 : expert / THREADS]++;
  });
  for (int expert = threadIdx.x, i = 0; expert < EXPERTS; expert += THREADS, ++i) {
    counts[blockIdx.x * EXPERTS + expert] = own[i];
  }
}

__global__ void place_pairs(const i64* choices, const Score* scores, const int* counts,
                            int* offsets, int* places, int* tokens, float* row_scores, int count,
                            int runs, int length) {
  __shared__ int totals[EXPERTS], starts[EXPERTS];
  wait_for_previous_kernel();
  admit_next_kernel();
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    int total = 0, earlier = 0;
#pragma unroll 32
    for (int run = 0; run < runs; ++run) {
      const int each = counts[run * EXPERTS + expert];
      total += each, earlier += run < blockIdx.x ? each : 0;
    }
    totals[expert] = total, starts[expert] = earlier;
  }
  __syncthreads();

  const auto blocks_of = [&](int expert) { return (totals[expert] + kBlockRows - 1) / kBlockRows; };
  for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
    int first = 0;
#pragma unroll 8
    for (int other = 0; other < expert; ++other) first += blocks_of(other);
    starts[expert] += first * kBlockRows;
    const int end = first + blocks_of(expert);
    for (int row = first * kBlockRows + totals[expert] + blockIdx.x; row < end * kBlockRows;
         row += runs) {
      tokens[row] = -1, row_scores[row] = 0;
    }
    if (blockIdx.x == 0) offsets[expert + 1] = end;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) offsets[0] = 0;
  __syncthreads();

  const int end = min(int(blockIdx.x + 1) * length, count * K);
  for (int pair = blockIdx.x * length + threadIdx.x; pair < end; pair += THREADS) {
    const i64 expert = choices[pair];
    const int row = expert >= 0 && expert < EXPERTS ? starts[expert] + places[pair] : -1;
    places[pair] = row;
    if (row >= 0) tokens[row] = pair / K, row_scores[row] = scores[pair];
  }
}
