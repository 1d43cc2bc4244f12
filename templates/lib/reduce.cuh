// Reductions over a team: the LANES threads that share a threadIdx.y, in each of CLUSTER blocks.
// LANES is a value of team(). Every thread of the block must take part, and all get the result.
#pragma once

#include "lib/cluster.cuh"
#include "lib/floats.cuh"

constexpr int ceil_pow2(int n) { return n <= 1 ? 1 : 2 * ceil_pow2((n + 1) / 2); }

// Over each aligned run of WIDTH lanes.
template <int WIDTH, int N, typename Combine>
__forceinline__ Floats<N> reduce_in_warp(Floats<N> value, Combine combine) {
  WF_UNROLL
  for (int flip = WIDTH / 2; flip > 0; flip /= 2) {
    value = combine(value, map([=](float x) { return __shfl_xor_sync(~0u, x, flip); }, value));
  }
  return value;
}

template <int WIDTH, int N>
__forceinline__ Floats<N> sum_in_warp(const Floats<N>& values) {
  return reduce_in_warp<WIDTH>(values, [](const auto& a, const auto& b) { return a + b; });
}

template <int LANES, int CLUSTER = 1, int N, typename Combine>
__forceinline__ Floats<N> reduce(Floats<N> value, const Floats<N>& identity, Combine combine) {
  constexpr int kWarps = LANES / 32;
  value = reduce_in_warp<(LANES < 32 ? LANES : 32)>(value, combine);
  if constexpr (kWarps > 1) {
    __shared__ Floats<N> of_warp[32];
    Floats<N>* team = of_warp + threadIdx.y * kWarps;
    __syncthreads();  // The last reduction may still be reading.
    if (threadIdx.x % 32 == 0) team[threadIdx.x / 32] = value;
    __syncthreads();
    const int warp = threadIdx.x % ceil_pow2(kWarps);
    value = reduce_in_warp<ceil_pow2(kWarps)>(warp < kWarps ? team[warp] : identity, combine);
  }
  if constexpr (CLUSTER > 1) {
    static_assert(LANES >= CLUSTER && CLUSTER == ceil_pow2(CLUSTER));
    __shared__ Floats<N> of_block;
    if (threadIdx.x == 0) of_block = value;
    cluster_sync();
    value = reduce_in_warp<CLUSTER>(*in_block(threadIdx.x % CLUSTER, &of_block), combine);
    // A block's shared memory ends with it, so none may leave while it is read. The barrier does
    // not wait for a load, but the shuffles above have.
    cluster_sync();
  }
  return value;
}

// The team's total of each of the values, for the price of one reduction.
template <int LANES, typename... Rest>
__forceinline__ auto team_sums(float first, Rest... rest) {
  using Values = Floats<1 + sizeof...(rest)>;
  Values values;
  int i = 0;
  values[i++] = first;
  ((values[i++] = rest), ...);
  return reduce<LANES>(values, Values(0), [](const Values& a, const Values& b) { return a + b; });
}
