// A grouped weight gradient on Hopper's GEMM. An expert's blocks are the steps of its tiles' sums.
#include "experts/weight_gradient.cuh"
#pragma warpfit require aligned(8, dy, x) && aligned(4, tokens)

#pragma warpfit let     rows = ROWS
#pragma warpfit let     cols = COLS
#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 1
#pragma warpfit tune    PINGPONG = 1, 0
#pragma warpfit tune    TILE_M = 128, 256
#pragma warpfit tune    TILE_N = COLS <= 32 ? 32 : COLS <= 64 ? 64 : COLS <= 128 ? 128 : 192, \
                                 COLS <= 128 ? 128 : 256, 128
#include "experts/space.cuh"
#pragma warpfit launch  grid(processors) block(384) shared(SHARED_BYTES) occupancy(1) dependent

#pragma warpfit tma     dy_map = dy box(64, 64) swizzled
#pragma warpfit tma     x_map = x box(64, B_PANEL) swizzled
#pragma warpfit tma     dweight_map = dweight box(1, 16, CHUNK_COLS) swizzled

#include "experts/grouped.cuh"

template <typename Left, typename Right>
struct OuterProduct {
  static constexpr bool kGathers = GATHERS_DY || GATHERS_X;

  Left a;
  Right b;
  const int* offsets;

  __forceinline__ int blocks(Place tile) const {
    return offsets[tile.group + 1] - offsets[tile.group];
  }

  // An expert without rows takes one step, on the zeros that lie outside the operands.
  __forceinline__ int steps(Place tile) const { return max(blocks(tile), 1); }

  __forceinline__ void load(auto& stage, Place tile, int step, auto acquire) const {
    const bool has_rows = blocks(tile) > 0;
    const int k = has_rows ? (offsets[tile.group] + step) * kBlockRows : -kBlockRows;
    int4 found;
    if constexpr (kIsGathered<Left>) found = a.look_up(k, has_rows);
    if constexpr (kIsGathered<Right>) found = b.look_up(k, has_rows);
    Mbarrier& loaded = acquire(!GATHERS_DY * sizeof(stage.a) + !GATHERS_X * sizeof(stage.b));
    if (drives_tma<kGathers>()) {
      if constexpr (!kIsGathered<Left>) load_tile(stage.a, *a, {k, tile.row}, loaded);
      if constexpr (!kIsGathered<Right>) load_tile(stage.b, *b, {k, tile.col}, loaded);
    }
    if constexpr (kIsGathered<Left>) a.copy(stage.a, 0, found, tile.row);
    if constexpr (kIsGathered<Right>) b.copy(stage.b, 0, found, tile.col);
  }
};

template <typename Map>
struct IntoStack {
  static constexpr int kInputs = 0, kOutputs = 1;

  const Map* outputs[1];

  __forceinline__ void operator()(int, const Fragment* sums, const Fragment*, Fragment* out) const {
    out[0] = sums[0];
  }
};

template <typename Map>
__forceinline__ void sum_over_rows(auto left, auto right, const int* offsets, const Map& result) {
  gemm<kMnMajor, kMnMajor>(StackSchedule<ROWS>{}, IntoStack<Map>{{&result}},
                           OuterProduct<decltype(left), decltype(right)>{left, right, offsets});
}

__global__ void grouped_gemm_weight_gradient(const auto& dy_map, const auto& x_map,
                                             const auto& dweight_map, Strided<const Elem, 2> dy,
                                             Strided<const Elem, 2> x, const int* tokens,
                                             const int* offsets) {
  sum_over_rows(rows_of<GATHERS_DY, ROWS>(dy_map, dy, tokens),
                rows_of<GATHERS_X, COLS>(x_map, x, tokens), offsets, dweight_map);
}
