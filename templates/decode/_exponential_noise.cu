// Exponential noise for _sample.cu, as a function of a seed, the step and each element's place.
#pragma warpfit out     noise[batch, VOCAB]: f32
#pragma warpfit scalar  seed: i64 = 0
#pragma warpfit scalar  step: i64 = 0
#pragma warpfit require VOCAB > 0 && VOCAB <= 16777216 && batch <= 65535

#pragma warpfit let     THREADS = SM ? 256 : 1
#pragma warpfit launch  grid(ceil_div(VOCAB, 1024), batch) block(THREADS)

#include "lora/philox.cuh"

__global__ void exponential_noise(f32* noise, i64 seed, i64 step) {
  const int end = min(int(blockIdx.x + 1) * 1024, VOCAB);
  for (int first = blockIdx.x * 1024 + 4 * threadIdx.x; first < end; first += 4 * THREADS) {
    // The step, the row and the column have 26, 16 and 22 bits of the counter.
    const auto draws = philox(seed, step << 38 | i64{blockIdx.y} << 22 | first / 4);
    for (int i = 0; i < 4 && first + i < end; ++i) {
      // Small noise is what lets an unlikely token win, so it keeps all 32 bits of its draw.
      const float uniform = fminf((float(draws.words[i]) + 0.5f) * 0x1p-32f, 0x1.fffffep-1f);
      noise[blockIdx.y * i64{VOCAB} + first + i] = -log1pf(-uniform);
    }
  }
}
