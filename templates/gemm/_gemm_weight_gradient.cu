// dweight = dy^T x + addend, where the addend is a gradient that is being accumulated.
#pragma warpfit in      dy[tokens, rows]: Elem strided
#pragma warpfit in      x[tokens, cols]: Elem strided
#pragma warpfit out     dweight[rows, cols]: Elem strided
#pragma warpfit in      addend[rows, cols]: Elem strided optional
#pragma warpfit work    flops(2 * rows * cols * tokens)
#pragma warpfit require tokens > 0

#pragma warpfit let     height = rows
#include "gemm/plain_space.cuh"

#pragma warpfit tma     dy_map = dy box(64, 64) swizzled
#pragma warpfit tma     x_map = x box(64, B_PANEL) swizzled
#pragma warpfit tma     addend_map = addend box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     dweight_map = dweight box(16, CHUNK_COLS) swizzled

#include "gemm/gemm.cuh"
#include "gemm/sum.cuh"

__global__ void gemm_weight_gradient(const auto& dy_map, const auto& x_map,
                                     const ChunkMap& addend_map, const ChunkMap& dweight_map,
                                     i64 down, i64 across, i64 tokens) {
  gemm<kMnMajor, kMnMajor>(Schedule(down, across), Sum<HAS_ADDEND>{{&addend_map}, {&dweight_map}},
                           product(tokens, dy_map, x_map));
}
