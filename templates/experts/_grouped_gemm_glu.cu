// The experts' first projections and their gated activation, on rows that are gathered from x. The
// gate and `up` are written only for a backward pass. Their adapters share `s`.
#pragma warpfit in      x[height, DEPTH]: Elem
#pragma warpfit in      gate_weight[EXPERTS, COLS, DEPTH]: Elem strided
#pragma warpfit in      up_weight[EXPERTS, COLS, DEPTH]: Elem strided
#pragma warpfit out     h[rows, COLS]: Elem strided
#pragma warpfit in      offsets[EXPERTS + 1]: i32 values(0, rows / 64) sorted
#pragma warpfit in      tokens[rows]: i32 values(0, height)
#pragma warpfit out     gate[rows, COLS]: Elem strided optional
#pragma warpfit out     up[rows, COLS]: Elem strided optional
#pragma warpfit in      s[rows, RANK]: Elem strided optional
#pragma warpfit in      gate_b[EXPERTS, COLS, RANK]: Elem strided optional
#pragma warpfit in      up_b[EXPERTS, COLS, RANK]: Elem strided optional
#pragma warpfit work    flops(4 * rows * COLS * (DEPTH + RANK))
#include "experts/gate.cuh"
#pragma warpfit require DEPTH > 0 && aligned(8, x)
#pragma warpfit require HAS_GATE == HAS_UP && HAS_S == HAS_GATE_B && HAS_S == HAS_UP_B

#pragma warpfit let     cols = COLS
#pragma warpfit let     PARTS = 2
#pragma warpfit let     BUFFERS = HAS_GATE ? 3 : 1
#pragma warpfit let     is_large = bucket(rows) >= 1024 * EXPERTS && COLS >= 128
#pragma warpfit tune    PINGPONG = !is_large, is_large
#pragma warpfit let     TILE_M = 128
#pragma warpfit tune    TILE_N = is_large ? 256 : COLS > 64 ? 192 : 128, is_large ? 192 : 256, 128
#include "experts/space.cuh"
#pragma warpfit launch  grid(rows ? processors : 0) block(384) shared(ALL_BYTES) occupancy(1) dependent

#pragma warpfit tma     s_map = s box(64, 64) swizzled
#pragma warpfit tma     gate_weight_map = gate_weight box(1, TILE_COLS, 64) swizzled
#pragma warpfit tma     up_weight_map = up_weight box(1, TILE_COLS, 64) swizzled
#pragma warpfit tma     gate_b_map = gate_b box(1, TILE_COLS, 64) swizzled
#pragma warpfit tma     up_b_map = up_b box(1, TILE_COLS, 64) swizzled
#pragma warpfit tma     h_map = h box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     gate_map = gate box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     up_map = up box(16, CHUNK_COLS) swizzled

#include "experts/grouped.cuh"

struct ExpertGlu {
  static constexpr int kInputs = 0, kOutputs = BUFFERS;

  const ChunkMap* outputs[3];
  Gate gate;

  __forceinline__ void operator()(int, const Fragment* sums, const Fragment*, Fragment* out) const {
    // The backward pass sees the rounded ones, and must find the same activation.
    out[0] = gate(rounded<Elem>(sums[0]), rounded<Elem>(sums[1])).value();
    if constexpr (HAS_GATE) {
      out[kOutputs - 2] = sums[0];
      out[kOutputs - 1] = sums[1];
    }
  }
};

__global__ void grouped_gemm_glu(const auto& gate_weight_map, const auto& up_weight_map,
                                 const auto& s_map, const auto& gate_b_map, const auto& up_b_map,
                                 const ChunkMap& h_map, const ChunkMap& gate_map,
                                 const ChunkMap& up_map, const Elem* x, const int* offsets,
                                 const int* tokens, float limit, float alpha, float shift) {
  gemm<kKMajor, kKMajor>(
      RowSchedule(staged(offsets)), ExpertGlu{{&h_map, &gate_map, &up_map}, {limit, alpha, shift}},
      row_product<DEPTH>(tokens, Gathered<DEPTH>{x}, gate_weight_map, up_weight_map),
      row_product<HAS_S ? RANK : 0>(tokens, &s_map, gate_b_map, up_b_map));
}
