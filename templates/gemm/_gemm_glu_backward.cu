// The gradients of `gate` and `up` for a projection of x = f(gate) * up, whose own gradient is
// dy weight + ds a. It can also make x again, for a weight's gradient. The gradients may take
// the places of `gate` and `up`.
#pragma warpfit in      dy[rows, depth]: Elem strided
#pragma warpfit in      weight[depth, cols]: Elem strided
#pragma warpfit in      gate[rows, cols]: Elem strided
#pragma warpfit in      up[rows, cols]: Elem strided
#pragma warpfit out     dgate[rows, cols]: Elem strided
#pragma warpfit out     dup[rows, cols]: Elem strided
#pragma warpfit option  FUNCTION = 0
#pragma warpfit out     x[rows, cols]: Elem strided optional
#pragma warpfit in      ds[rows, rank]: Elem strided optional
#pragma warpfit in      a[rank, cols]: Elem strided optional
#pragma warpfit work    flops(2 * rows * cols * (depth + rank))
#pragma warpfit require depth > 0 && FUNCTION >= 0 && FUNCTION <= 2 && HAS_DS == HAS_A

#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 2 + HAS_X
#pragma warpfit tune    PINGPONG = 1, 0
#pragma warpfit tune    TILE_M = 128, 256
#pragma warpfit tune    TILE_N = cols > 128 ? 160 : 128, 192, 256, 128
#include "gemm/space.cuh"

#pragma warpfit tma     dy_map = dy box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     ds_map = ds box(TILE_M / A_SHARERS, 64) swizzled
#pragma warpfit tma     weight_map = weight box(64, B_PANEL) swizzled
#pragma warpfit tma     a_map = a box(64, B_PANEL) swizzled
#pragma warpfit tma     gate_map = gate box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     up_map = up box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     dgate_map = dgate box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     dup_map = dup box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     x_map = x box(16, CHUNK_COLS) swizzled

#include "gemm/gemm.cuh"
#include "lib/activation.cuh"

struct GluBackward {
  static constexpr int kInputs = 2, kOutputs = BUFFERS;

  const ChunkMap* inputs[2];
  const ChunkMap* outputs[3];

  __forceinline__ void operator()(int, const Fragment* dx, const Fragment* in,
                                  Fragment* out) const {
    const auto activated = activate<FUNCTION, Elem>(in[0]);
    out[0] = dx[0] * in[1] * activated.slope;
    out[1] = dx[0] * activated.value;
    if constexpr (HAS_X) out[kOutputs - 1] = rounded<Elem>(activated.value) * in[1];
  }
};

__global__ void gemm_glu_backward(const auto& dy_map, const auto& weight_map, const auto& ds_map,
                                  const auto& a_map, const ChunkMap& gate_map,
                                  const ChunkMap& up_map, const ChunkMap& dgate_map,
                                  const ChunkMap& dup_map, const ChunkMap& x_map, i64 down,
                                  i64 across, i64 depth, i64 rank) {
  gemm<kKMajor, kMnMajor>(
      Schedule(down, across), GluBackward{{&gate_map, &up_map}, {&dgate_map, &dup_map, &x_map}},
      product(depth, dy_map, weight_map), product(HAS_DS ? rank : 0, ds_map, a_map));
}
