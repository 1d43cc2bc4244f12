// The last kernel of an activation's backward pass. A score's gradient is the sum along its row of
// the activation times its gradient, of which the first kernel has left SHARES parts in `partial`.
#pragma once

__global__ void score_gradients(const float* partial, const int* places, float* dscores,
                                i64 pairs) {
  wait_for_previous_kernel();
  admit_next_kernel();
  const i64 end = min(pairs, (blockIdx.x + i64{1}) * 256);
  for (i64 pair = blockIdx.x * i64{256} + threadIdx.x; pair < end; pair += blockDim.x) {
    const i64 row = places[pair];
    float total = 0;
    WF_UNROLL
    for (int share = 0; share < SHARES; ++share)
      total += row < 0 ? 0 : partial[row * SHARES + share];
    dscores[pair] = total;
  }
}
