// dx = dy weight + addend, summed over up to three projections of one input, and over the ds a of
// their low-rank adapters.
#pragma warpfit in      dy[rows, depth]: Elem strided
#pragma warpfit in      weight[depth, cols]: Elem strided
#pragma warpfit out     dx[rows, cols]: Elem strided
#pragma warpfit in      addend[rows, cols]: Elem strided optional
#pragma warpfit in      ds[rows, rank]: Elem strided optional
#pragma warpfit in      a[rank, cols]: Elem strided optional
#pragma warpfit in      dy2[rows, depth2]: Elem strided optional
#pragma warpfit in      weight2[depth2, cols]: Elem strided optional
#pragma warpfit in      dy3[rows, depth3]: Elem strided optional
#pragma warpfit in      weight3[depth3, cols]: Elem strided optional
#pragma warpfit work    flops(2 * rows * cols * (depth + depth2 + depth3 + rank))
#pragma warpfit require depth > 0 && HAS_DS == HAS_A
#pragma warpfit require HAS_DY2 == HAS_WEIGHT2 && HAS_DY3 == HAS_WEIGHT3

#pragma warpfit let     height = bucket(rows)
#include "gemm/plain_space.cuh"

#pragma warpfit tma     dy_map = dy box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     dy2_map = dy2 box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     dy3_map = dy3 box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     ds_map = ds box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     weight_map = weight box(64, B_PANEL) swizzled
#pragma warpfit tma     weight2_map = weight2 box(64, B_PANEL) swizzled
#pragma warpfit tma     weight3_map = weight3 box(64, B_PANEL) swizzled
#pragma warpfit tma     a_map = a box(64, B_PANEL) swizzled
#pragma warpfit tma     addend_map = addend box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     dx_map = dx box(16, CHUNK_COLS) swizzled

#include "gemm/gemm.cuh"
#include "gemm/sum.cuh"

__global__ void gemm_input_gradient(const auto& dy_map, const auto& weight_map, i64 depth,
                                    const auto& dy2_map, const auto& weight2_map, i64 depth2,
                                    const auto& dy3_map, const auto& weight3_map, i64 depth3,
                                    const auto& ds_map, const auto& a_map, i64 rank,
                                    const ChunkMap& addend_map, const ChunkMap& dx_map, i64 down,
                                    i64 across) {
  gemm<kKMajor, kMnMajor>(Schedule(down, across), Sum<HAS_ADDEND>{{&addend_map}, {&dx_map}},
                          product(depth, dy_map, weight_map),
                          product(HAS_DY2 ? depth2 : 0, dy2_map, weight2_map),
                          product(HAS_DY3 ? depth3 : 0, dy3_map, weight3_map),
                          product(HAS_DS ? rank : 0, ds_map, a_map));
}
