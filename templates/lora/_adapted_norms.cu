// The norm of each row of weight + scale * b @ a, which DoRA divides by. That matrix is never made:
// a row's square is |w|^2 + 2 scale b . across + scale^2 b (a @ a.T) b.T, for across = weight @ a.T.
#pragma warpfit in      weight[ROWS, COLS]: Elem
#pragma warpfit in      a[RANK, COLS]: f32
#pragma warpfit in      b[ROWS, RANK]: f32
#pragma warpfit in      across[ROWS, RANK]: f32
#pragma warpfit out     norms[ROWS]: f32
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit require ROWS > 0 && COLS > 0 && RANK > 0 && RANK <= 64

#pragma warpfit let     VEC = alignment(16 / sizeof(Elem), weight, a)
#pragma warpfit let     LANES = SM ? 128 : 1
#pragma warpfit workspace gram[RANK, RANK]: f32
#pragma warpfit launch  gram_of_a grid(RANK, RANK) block(LANES)
#pragma warpfit launch  adapted_norms grid(ROWS) block(LANES)

#include "lib/pack.cuh"
#include "lib/reduce.cuh"

// This thread's share of the product of two rows.
template <typename T>
__forceinline__ float share_of_dot(const T* left, const T* right) {
  Floats<VEC> sums = 0;
#pragma unroll 4
  for (int col = threadIdx.x * VEC; col < COLS; col += LANES * VEC) {
    sums += load<VEC>(left + col) * load<VEC>(right + col);
  }
  return sum(sums);
}

__global__ void gram_of_a(const f32* a, f32* __restrict__ gram) {
  const i64 row = blockIdx.x, col = blockIdx.y;
  const float total = team_sums<LANES>(share_of_dot(a + row * COLS, a + col * COLS))[0];
  if (threadIdx.x == 0) gram[row * RANK + col] = total;
}

__global__ void adapted_norms(const Elem* weight, const f32* b, const f32* across, f32* gram,
                              f32* __restrict__ norms, float scale) {
  const i64 row = blockIdx.x;
  const f32* own_b = b + row * RANK;
  float square = share_of_dot(weight + row * COLS, weight + row * COLS);
  for (int i = threadIdx.x; i < RANK * RANK; i += LANES) {
    const float linear = i < RANK ? 2 * across[row * RANK + i] : 0;
    square += scale * own_b[i % RANK] * (linear + scale * gram[i] * own_b[i / RANK]);
  }
  square = team_sums<LANES>(square)[0];
  // Rounding can take a square below zero. A NaN must stay.
  if (threadIdx.x == 0) norms[row] = square < 0 ? 0 : sqrtf(square);
}
