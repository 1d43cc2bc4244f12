// Hashes a tensor's bytes, into one number for each thread. Every step of a hash is one to one, so
// a change to a single word always shows.
#pragma warpfit in      words[n...]: i64 values(0, 1000000)
#pragma warpfit out     hashes[threads]: i64
#pragma warpfit require n % 2 == 0 && aligned(2, words) && threads % 256 == 0 && threads > 0

#pragma warpfit launch  grid(threads / 256) block(256)

#include "lib/pack.cuh"

__global__ void fingerprint(const i64* words, i64* __restrict__ hashes, i64 n, i64 threads) {
  const i64 thread = blockIdx.x * i64{256} + threadIdx.x;
  unsigned long long hash = 0;
#pragma unroll 4
  for (i64 i = 2 * thread; i < n; i += 2 * threads) {
    const auto pair = load_pack<2>(words + i);
    WF_UNROLL
    for (int j = 0; j < 2; ++j) {
      hash = (hash ^ pair.words[j]) * 0x9e3779b97f4a7c15;
      hash ^= hash >> 29;
    }
  }
  hashes[thread] = hash;
}
