// Makes the inputs of a decoder's next step from the tokens that were chosen, so that the step can
// be queued before the host has seen them. `place` is how many tokens each row had before.
#pragma warpfit in      chosen[batch]: i64 values(0, 1)
#pragma warpfit out     ids[batch]: i64
#pragma warpfit out     position[1]: i64
#pragma warpfit out     history[batch, 1]: i64 strided
#pragma warpfit scalar  place: i64 = 0
#pragma warpfit scalar  vocabulary: i64 = 1

#pragma warpfit let     THREADS = SM ? 128 : 1
#pragma warpfit launch  grid(ceil_div(batch, THREADS)) block(THREADS)

__global__ void next_step(const i64* chosen, i64* ids, i64* position, Strided<i64, 2> history,
                          i64 place, i64 vocabulary, i64 batch) {
  const i64 row = blockIdx.x * i64{THREADS} + threadIdx.x;
  if (row >= batch) return;
  // Logits that are not finite are an error on the host, but only after the step has run.
  ids[row] = *history.row(row) = min(max(chosen[row], i64{0}), vocabulary - 1);
  if (row == 0) *position = place;
}
