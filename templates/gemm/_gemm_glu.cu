// y = f(gate) * up, as in glu.cu, for gate = x gate_weight^T and up = x up_weight^T. Those two are
// written only for a backward pass. Their adapters share `s`, with zeros in each other's `b`.
#pragma warpfit in      x[rows, depth]: Elem strided
#pragma warpfit in      gate_weight[cols, depth]: Elem strided
#pragma warpfit in      up_weight[cols, depth]: Elem strided
#pragma warpfit out     y[rows, cols]: Elem strided
#pragma warpfit out     gate[rows, cols]: Elem strided optional
#pragma warpfit out     up[rows, cols]: Elem strided optional
#pragma warpfit option  FUNCTION = 0
#pragma warpfit in      s[rows, rank]: Elem strided optional
#pragma warpfit in      gate_b[cols, rank]: Elem strided optional
#pragma warpfit in      up_b[cols, rank]: Elem strided optional
#pragma warpfit work    flops(4 * rows * cols * (depth + rank))
#pragma warpfit require depth > 0 && FUNCTION >= 0 && FUNCTION <= 2
#pragma warpfit require HAS_GATE == HAS_UP && HAS_S == HAS_GATE_B && HAS_S == HAS_UP_B

#pragma warpfit let     PARTS = 2
#pragma warpfit let     BUFFERS = HAS_GATE ? 3 : 1
#pragma warpfit tune    PINGPONG = 1, 0
#pragma warpfit tune    TILE_M = 128, 256
#pragma warpfit tune    TILE_N = cols > 64 ? 192 : 128, 256, 128
#include "gemm/space.cuh"

#pragma warpfit tma     x_map = x box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     s_map = s box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     gate_weight_map = gate_weight box(TILE_COLS / B_SHARERS, 64) swizzled
#pragma warpfit tma     up_weight_map = up_weight box(TILE_COLS / B_SHARERS, 64) swizzled
#pragma warpfit tma     gate_b_map = gate_b box(TILE_COLS / B_SHARERS, 64) swizzled
#pragma warpfit tma     up_b_map = up_b box(TILE_COLS / B_SHARERS, 64) swizzled
#pragma warpfit tma     y_map = y box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     gate_map = gate box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     up_map = up box(16, CHUNK_COLS) swizzled

#include "gemm/gemm.cuh"
#include "lib/activation.cuh"

struct Glu {
  static constexpr int kInputs = 0, kOutputs = BUFFERS;

  const ChunkMap* outputs[3];

  __forceinline__ void operator()(int, const Fragment* sums, const Fragment*, Fragment* out) const {
    // The backward pass sees the rounded ones, and must find the same activation.
    const Fragment gate = rounded<Elem>(sums[0]), up = rounded<Elem>(sums[1]);
    out[0] = rounded<Elem>(activate<FUNCTION, Elem>(gate).value) * up;
    if constexpr (HAS_GATE) {
      out[kOutputs - 2] = sums[0];
      out[kOutputs - 1] = sums[1];
    }
  }
};

__global__ void gemm_glu(const auto& x_map, const auto& gate_weight_map, const auto& up_weight_map,
                         const auto& s_map, const auto& gate_b_map, const auto& up_b_map,
                         const ChunkMap& y_map, const ChunkMap& gate_map, const ChunkMap& up_map,
                         i64 down, i64 across, i64 depth, i64 rank) {
  gemm<kKMajor, kKMajor>(Schedule(down, across), Glu{{&y_map, &gate_map, &up_map}},
                         product(depth, x_map, gate_weight_map, up_weight_map),
                         product(HAS_S ? rank : 0, s_map, gate_b_map, up_b_map));
}
