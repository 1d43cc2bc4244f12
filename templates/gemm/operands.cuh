// What a GEMM multiplies: a sum of products, which are further steps of one main loop.
#pragma once

#include "gemm/schedule.cuh"
#include "lib/tma.cuh"
#include "lib/wgmma.cuh"

constexpr int kStepDepth = 64;

// One step of A or of B, as it lies in a stage.
template <Major MAJOR, int SIZE>
using StepTile = Select<MAJOR == kKMajor, SharedTile<Elem, SIZE, kStepDepth>,
                        SharedTile<Elem, kStepDepth, SIZE>>;

template <Major A, Major B>
struct Stage {
  static constexpr Major kA = A, kB = B;

  StepTile<A, TILE_M> a;
  StepTile<B, TILE_N> b;
};

// A product of A and B, of a depth that is 0 if they are absent. With two PARTS, each half of a
// tile's columns has a B of its own.
template <typename AMap, typename BMap>
struct Product {
  const AMap* a;
  const BMap* b[PARTS];
  i64 depth;

  __forceinline__ int steps(Place) const { return (depth + kStepDepth - 1) / kStepDepth; }

  __forceinline__ int bytes(const auto& stage, Place) const { return sizeof(stage); }

  template <Major A, Major B>
  __forceinline__ void load(Stage<A, B>& stage, Place tile, int step, Mbarrier& loaded) const {
    const int k = step * kStepDepth;
    const auto corner = [&](Major major, int mn) {
      return major == kKMajor ? Corner<2>{mn, k} : Corner<2>{k, mn};
    };
    load_tile<A_SHARERS>(stage.a, *a, corner(A, tile.row), loaded);
    static_assert(PARTS == 1 || B == kKMajor);
    auto* parts = reinterpret_cast<StepTile<B, TILE_COLS>*>(&stage.b);
    WF_UNROLL
    for (int part = 0; part < PARTS; ++part) {
      load_tile<B_SHARERS>(parts[part], *b[part], corner(B, tile.col), loaded);
    }
  }
};

// A product whose `bytes` by TMA are not all of a stage. A warp does its `look_up` and `gather`.
template <typename T>
concept Gathers = requires(T product) { product.look_up(Place{}, 0); };

template <typename AMap, typename BMap>
__forceinline__ auto product(i64 depth, const AMap& a, const BMap& b, const auto&... other_parts) {
  return Product<AMap, BMap>{&a, {&b, &other_parts...}, depth};
}
