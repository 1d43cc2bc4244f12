// The K largest values of each row, or the smallest, in order and with their places. Of equal ones
// the first comes first, and a NaN counts as the largest.
#pragma warpfit option  K = 1
#pragma warpfit option  LARGEST = 1
#pragma warpfit in      x[rows, cols]: Elem strided
#pragma warpfit out     values[rows, K]: Elem
#pragma warpfit out     places[rows, K]: i64
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require K >= 1 && K <= cols && cols <= 1073741824

#pragma warpfit let     LANES = SM ? 32 : 1
#pragma warpfit launch  grid(rows) block(LANES)

using Rank = unsigned long long;

// No two in a row are equal, and none is 0.
__forceinline__ Rank rank_of(float value, u32 col) {
  const u32 bits = __float_as_uint(value + 0.0f);  // The sum takes the sign from a zero.
  const u32 ordered = value != value ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
  return Rank{LARGEST ? ordered : ~ordered} << 32 | (0x7fffffff - col);
}

__global__ void top_k(Strided<const Elem, 2> x, Elem* values, i64* places, int cols) {
  const i64 row = blockIdx.x;
  Rank above = ~Rank{0};
  for (int place = 0; place < K; ++place) {
    Rank best = 0;
    for (int col = threadIdx.x; col < cols; col += LANES) {
      const Rank rank = rank_of(x.row(row)[col], col);
      if (rank < above && rank > best) best = rank;
    }
    for (int apart = LANES / 2; apart > 0; apart /= 2) {
      const Rank other = __shfl_xor_sync(~0u, best, apart);
      if (other > best) best = other;
    }
    above = best;
    const int col = 0x7fffffff - u32(best);
    if (threadIdx.x == 0) values[row * K + place] = x.row(row)[col], places[row * K + place] = col;
  }
}
