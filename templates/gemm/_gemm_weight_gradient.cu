// dweight = dy^T x + addend, where the addend is a gradient that is being accumulated.
#pragma warpfit in      dy[tokens, rows]: Elem strided
#pragma warpfit in      x[tokens, cols]: Elem strided
#pragma warpfit out     dweight[rows, cols]: Elem strided
#pragma warpfit in      addend[rows, cols]: Elem strided optional
#pragma warpfit require tokens > 0

#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 1
#pragma warpfit tune    PINGPONG = 0, 1
#pragma warpfit tune    TILE_M = rows > 128 ? 256 : 128, 128
// The default has the least work in its waves, on an H100's 132 multiprocessors.
#pragma warpfit tune    TILE_N = 160 * ceil_div(ceil_div(rows, 256) * ceil_div(cols, 160), 132) < \
                                 128 * ceil_div(ceil_div(rows, 256) * ceil_div(cols, 128), 132) \
                                 ? 160 : 128, 256, 192, 160, 128
#include "gemm/space.cuh"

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
