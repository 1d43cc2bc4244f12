// y = x weight^T + s b^T + bias + addend, where `s` and `b` are a low-rank adapter's.
#pragma warpfit in      x[rows, depth]: Elem strided
#pragma warpfit in      weight[cols, depth]: Elem strided
#pragma warpfit out     y[rows, cols]: Elem strided
#pragma warpfit in      bias[cols]: Elem optional
#pragma warpfit in      addend[rows, cols]: Elem strided optional
#pragma warpfit in      s[rows, rank]: Elem strided optional
#pragma warpfit in      b[cols, rank]: Elem strided optional
#pragma warpfit work    flops(2 * rows * cols * (depth + rank))
#pragma warpfit require depth > 0 && HAS_S == HAS_B && aligned(2, bias)

#pragma warpfit let     height = bucket(rows)
#include "gemm/plain_space.cuh"

#pragma warpfit tma     x_map = x box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     s_map = s box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     weight_map = weight box(TILE_N / B_SHARERS, 64) swizzled
#pragma warpfit tma     b_map = b box(TILE_N / B_SHARERS, 64) swizzled
#pragma warpfit tma     addend_map = addend box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     y_map = y box(16, CHUNK_COLS) swizzled

#include "gemm/gemm.cuh"
#include "gemm/sum.cuh"

__global__ void gemm_forward(const auto& x_map, const auto& weight_map, const auto& s_map,
                             const auto& b_map, const ChunkMap& addend_map, const ChunkMap& y_map,
                             const Elem* bias, i64 down, i64 across, i64 cols, i64 depth,
                             i64 rank) {
  gemm<kKMajor, kKMajor>(
      Schedule(down, across), Sum<HAS_ADDEND, HAS_BIAS>{{&addend_map}, {&y_map}, bias, int(cols)},
      product(depth, x_map, weight_map), product(HAS_S ? rank : 0, s_map, b_map));
}
