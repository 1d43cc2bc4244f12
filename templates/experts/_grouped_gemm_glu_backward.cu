// The gradients of `gate`, `up` and the scores, for the experts' last projection of h, which is their
// activation times its row's score. h's gradient is dy weight + ds a, with dy's rows gathered. It
// can also make h, for a weight's gradient. `dgate` and `dup` may be `gate` and `up` themselves.
#pragma warpfit in      dy[height, DEPTH]: Elem
#pragma warpfit in      weight[EXPERTS, DEPTH, COLS]: Elem strided
#pragma warpfit in      gate[rows, COLS]: Elem strided
#pragma warpfit in      up[rows, COLS]: Elem strided
#pragma warpfit out     dgate[rows, COLS]: Elem strided
#pragma warpfit out     dup[rows, COLS]: Elem strided
#pragma warpfit in      offsets[EXPERTS + 1]: i32 values(0, rows / 64) sorted
#pragma warpfit in      tokens[rows]: i32 values(0, height)
#pragma warpfit in      row_scores[rows]: f32
#pragma warpfit in      places[pairs]: i32 values(0, rows / 64 * 64)
#pragma warpfit out     dscores[pairs]: f32
#pragma warpfit out     h[rows, COLS]: Elem strided optional
#pragma warpfit in      ds[rows, RANK]: Elem strided optional
#pragma warpfit in      a[EXPERTS, RANK, COLS]: Elem strided optional
#pragma warpfit work    flops(2 * rows * COLS * (DEPTH + RANK))
#include "experts/gate.cuh"
#pragma warpfit require DEPTH > 0 && HAS_DS == HAS_A && aligned(8, dy)

#pragma warpfit let     cols = COLS
#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 2 + HAS_H
#pragma warpfit tune    PINGPONG = 1, 0
#pragma warpfit let     TILE_M = 128
#pragma warpfit tune    TILE_N = COLS > 128 ? 192 : 128, 256, 160, 128
#include "experts/space.cuh"
#pragma warpfit let     SHARES = ACROSS
#pragma warpfit workspace partial[rows, SHARES]: f32
#pragma warpfit launch  grouped_gemm_glu_backward grid(rows ? processors : 0) block(384) \
                        shared(ALL_BYTES) occupancy(1) dependent
#pragma warpfit launch  score_gradients grid(ceil_div(pairs, 256)) block(256) dependent

#pragma warpfit tma     ds_map = ds box(64, 64) swizzled
#pragma warpfit tma     weight_map = weight box(1, 64, B_PANEL) swizzled
#pragma warpfit tma     a_map = a box(1, 64, B_PANEL) swizzled
#pragma warpfit tma     gate_map = gate box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     up_map = up box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     dgate_map = dgate box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     dup_map = dup box(16, CHUNK_COLS) swizzled
#pragma warpfit tma     h_map = h box(16, CHUNK_COLS) swizzled

#include "experts/grouped.cuh"
#include "experts/score_gradients.cuh"
#include "lib/reduce.cuh"

struct ExpertGluBackward {
  static constexpr int kInputs = 2, kOutputs = BUFFERS;

  const ChunkMap* inputs[2];
  const ChunkMap* outputs[3];
  Gate gate;
  const float* row_scores;
  float* partial;
  Floats<2> scores, dscores;  // of the lane's two rows

  __forceinline__ void start(Place strip) {
    WF_UNROLL
    for (int i = 0; i < 2; ++i) scores[i] = row_scores[strip.row + fragment_row(2 * i)];
    dscores = 0;
  }

  __forceinline__ void operator()(int, const Fragment* dh, const Fragment* in, Fragment* out) {
    const auto gated = gate(in[0], in[1]);
    const Fragment h = gated.value();
    Fragment score;
    WF_UNROLL
    for (int i = 0; i < 8; ++i) {
      score[i] = scores[i / 2 % 2];
      dscores[i / 2 % 2] += dh[0][i] * h[i];
    }
    out[0] = dh[0] * score * gated.by_gate();
    out[1] = dh[0] * score * gated.by_up();
    if constexpr (HAS_H) out[kOutputs - 1] = h * score;
  }

  __forceinline__ void finish(Place strip) {
    dscores = sum_in_warp<4>(dscores);
    if (const int i = threadIdx.x % 4; i < 2) {
      partial[i64{strip.row + fragment_row(2 * i)} * SHARES + strip.col / TILE_N] =
          i ? dscores[1] : dscores[0];
    }
  }
};

__global__ void grouped_gemm_glu_backward(const auto& weight_map, const auto& ds_map,
                                          const auto& a_map, const ChunkMap& gate_map,
                                          const ChunkMap& up_map, const ChunkMap& dgate_map,
                                          const ChunkMap& dup_map, const ChunkMap& h_map,
                                          const Elem* dy, const int* offsets, const int* tokens,
                                          const float* row_scores, float* partial, float limit,
                                          float alpha, float shift) {
  const ExpertGluBackward epilogue{{&gate_map, &up_map},
                                   {&dgate_map, &dup_map, &h_map},
                                   {limit, alpha, shift},
                                   row_scores,
                                   partial};
  gemm<kKMajor, kMnMajor>(RowSchedule(staged(offsets)), epilogue,
                          row_product<DEPTH>(tokens, Gathered<DEPTH>{dy}, weight_map),
                          row_product<HAS_DS ? RANK : 0>(tokens, &ds_map, a_map));
}
