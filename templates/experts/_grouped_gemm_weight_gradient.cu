// A grouped weight gradient on Hopper's GEMM. An expert's blocks are the steps of its tiles' sums.
#include "experts/weight_gradient.cuh"
#pragma warpfit require aligned(8, dy, x)

#pragma warpfit let     rows = ROWS
#pragma warpfit let     cols = COLS
#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 1
#pragma warpfit let     is_large = bucket(depth) >= 1024 * EXPERTS && ROWS >= 256 && COLS >= 256
#pragma warpfit tune    PINGPONG = !is_large, is_large
#pragma warpfit tune    TILE_M = 128, 256
#pragma warpfit tune    TILE_N = COLS <= 32 ? 32 : COLS <= 64 ? 64 : COLS <= 128 ? 128 : is_large ? 256 : 192, \
                                 COLS <= 128 ? 128 : is_large ? 192 : 256, 128
#include "experts/space.cuh"
#pragma warpfit launch  grid(processors) block(384) shared(ALL_BYTES) occupancy(1) dependent

#pragma warpfit tma     dy_map = dy box(64, 64) swizzled
#pragma warpfit tma     x_map = x box(64, B_PANEL) swizzled
#pragma warpfit tma     dweight_map = dweight box(1, 16, CHUNK_COLS) swizzled

#include "experts/grouped.cuh"

template <typename Left, typename Right>
struct OuterProduct {
  Left a;
  Right b;
  const int *offsets, *tokens;

  __forceinline__ int blocks(Place tile) const {
    return offsets[tile.group + 1] - offsets[tile.group];
  }

  // An expert without rows takes one step, on the zeros that lie outside the operands.
  __forceinline__ int steps(Place tile) const { return max(blocks(tile), 1); }

  __forceinline__ int first_row(Place tile, int step) const {
    return (blocks(tile) > 0 ? offsets[tile.group] + step : -1) * kBlockRows;
  }

  __forceinline__ int bytes(const auto& stage, Place) const {
    return !GATHERS_DY * sizeof(stage.a) + !GATHERS_X * sizeof(stage.b);
  }

  __forceinline__ void load(auto& stage, Place tile, int step, Mbarrier& loaded) const {
    const int k = first_row(tile, step);
    if constexpr (!kIsGathered<Left>) load_tile(stage.a, *a, {k, tile.row}, loaded);
    if constexpr (!kIsGathered<Right>) load_tile(stage.b, *b, {k, tile.col}, loaded);
  }

  __forceinline__ Tokens<1> look_up(Place tile, int step) const
    requires(kIsGathered<Left> || kIsGathered<Right>)
  {
    return {tokens, first_row(tile, step), blocks(tile) * kBlockRows};
  }

  __forceinline__ void gather(auto& stage, Place tile, int, const auto& found) const {
    if constexpr (kIsGathered<Left>) a.copy(stage.a, 0, found, tile.row);
    if constexpr (kIsGathered<Right>) b.copy(stage.b, 0, found, tile.col);
  }
};

using StackMap = TensorMap<Elem, CHUNK_COLS * sizeof(Elem), 1, 16, CHUNK_COLS>;

struct IntoStack {
  static constexpr int kInputs = 0, kOutputs = 1;

  const StackMap* outputs[1];

  __forceinline__ void operator()(int, const Fragment* sums, const Fragment*, Fragment* out) const {
    out[0] = sums[0];
  }
};

__global__ void grouped_gemm_weight_gradient(const auto& dy_map, const auto& x_map,
                                             const StackMap& dweight_map, const Elem* dy,
                                             const Elem* x, const int* tokens, const int* offsets) {
  auto left = rows_of<GATHERS_DY, ROWS>(dy_map, dy);
  auto right = rows_of<GATHERS_X, COLS>(x_map, x);
  gemm<kMnMajor, kMnMajor>(
      StackSchedule<ROWS>{}, IntoStack{{&dweight_map}},
      OuterProduct<decltype(left), decltype(right)>{left, right, staged(offsets), tokens});
}
