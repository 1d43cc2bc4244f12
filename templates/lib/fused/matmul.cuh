// A tiled matrix product with f32 sums. A block leaves its tile in shared memory, so that the
// epilogue is one short loop over whole rows.
#pragma once

#include "warp_tile.cuh"
#include "warpgroup_tile.cuh"

template <Method METHOD, int TILE, int DEPTH, int THREADS, int VEC, typename Index>
class Matmul {
  using Tile = Select<METHOD == kWarpgroups, WarpgroupTile<TILE, Index>,
                      WarpTile<METHOD, TILE, DEPTH, THREADS, Index>>;
  static constexpr bool kSplits = METHOD == kThreeTf32 || METHOD == kWarpgroups;
  // Blocks that run together share this many tiles of A, which then stay in the L2.
  static constexpr int kBand = 8;

 public:
  // `finish(batch, row, column, sums)` takes VEC neighbouring results.
  template <typename A, typename B, typename Finish>
  static __forceinline__ void run(const A& a, const B& b, Index terms, Finish finish) {
    const Index down = (a.rows + TILE - 1) / TILE, across = (b.rows + TILE - 1) / TILE;
    const Index batch = Index(blockIdx.x) / (down * across),
                tile = Index(blockIdx.x) % (down * across);
    const Index band = tile / (kBand * across) * kBand, within = tile % (kBand * across);
    const Index height = min(down - band, Index{kBand});
    const Index row = (band + within % height) * TILE, column = within / height * TILE;

    f32* shared = dynamic_shared<f32>();
    if constexpr (THREADS > 1) Tile::multiply(a, b, batch, row, column, terms, shared);
    for (int i = threadIdx.x * VEC; i < TILE * TILE; i += THREADS * VEC) {
      const Index own_row = row + i / TILE, own_column = column + i % TILE;
      if (own_row >= a.rows || own_column >= b.rows) continue;
      auto sums = read_shared<VEC>(shared + i / TILE * kResultPitch<TILE> + i % TILE);
      WF_UNROLL
      for (int lane = 0; lane < VEC; ++lane) {
        // The host's one thread has no use for tiles, and an infinity cannot be split in two.
        if (THREADS == 1 || (kSplits && !(fabsf(sums.of[lane]) < WF_INFINITY))) {
          sums.of[lane] = dot(a, b, batch, own_row, own_column + lane, terms);
        }
      }
      finish(batch, own_row, own_column, sums);
    }
  }

 private:
  template <typename A, typename B>
  static __forceinline__ f32 dot(const A& a, const B& b, Index batch, Index row, Index column,
                                 Index terms) {
    f32 sum = 0;
#if WF_SM
#pragma unroll 1
#endif
    for (Index term = 0; term < terms; ++term) {
      sum += read(a.at(batch, row, term)) * read(b.at(batch, column, term));
    }
    return sum;
  }
};
