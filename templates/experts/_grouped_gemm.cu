// A grouped product on Hopper's GEMM.
#include "experts/product.cuh"
#pragma warpfit require aligned(8, x) && aligned(2, bias)

#pragma warpfit let     cols = COLS
#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 1
#pragma warpfit let     is_large = bucket(rows) >= 1024 * EXPERTS && COLS >= 256 && DEPTH >= 256
#pragma warpfit tune    PINGPONG = !is_large, is_large
#pragma warpfit let     TILE_M = 128
#pragma warpfit tune    TILE_N = COLS <= 32 ? 32 : COLS <= 64 ? 64 : COLS <= 128 ? 128 : is_large ? 256 : 192, \
                                 COLS <= 128 ? 128 : is_large ? 192 : 256, 128
#include "experts/space.cuh"
#pragma warpfit launch  grid(rows ? processors : 0) block(384) shared(ALL_BYTES) occupancy(1) dependent

#pragma warpfit tma     x_map = x box(64, 64) swizzled
#pragma warpfit tma     s_map = s box(64, 64) swizzled
#pragma warpfit tma     weight_map = weight box(1, TRANSPOSED ? 64 : TILE_N, TRANSPOSED ? B_PANEL : 64) swizzled
#pragma warpfit tma     b_map = b box(1, TRANSPOSED ? 64 : TILE_N, TRANSPOSED ? B_PANEL : 64) swizzled
#pragma warpfit tma     y_map = y box(16, CHUNK_COLS) swizzled

#include "experts/grouped.cuh"
#include "gemm/sum.cuh"

struct WithExpertsBias : Sum<false, HAS_BIAS> {
  const Elem* biases;

  __forceinline__ void start(Place strip) { bias = biases + i64{strip.group} * COLS; }
};

__global__ void grouped_gemm(const auto& x_map, const auto& weight_map, const auto& s_map,
                             const auto& b_map, const ChunkMap& y_map, const Elem* x,
                             const int* offsets, const int* tokens, const Elem* bias) {
  gemm<kKMajor, TRANSPOSED ? kMnMajor : kKMajor>(
      RowSchedule(staged(offsets)), WithExpertsBias{{{}, {&y_map}, nullptr, COLS}, bias},
      row_product<DEPTH>(tokens, rows_of<HAS_TOKENS, DEPTH>(x_map, x), weight_map),
      row_product<HAS_S ? RANK : 0>(tokens, &s_map, b_map));
}
