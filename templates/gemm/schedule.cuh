// The order in which a persistent grid takes the tiles of a GEMM's result.
#pragma once

#include "lib/cluster.cuh"

// A tile's first element. In a grouped GEMM, a tile that ends its group may lack some rows.
struct Place {
  int row, col;
  int group = 0, height = TILE_M;
};

// Clusters take groups of tiles in turn. Their blocks lie side by side if they share A, and
// one above the other if they share B. A tile may lie outside the result, where TMA ignores it.
class Schedule {
 public:
  __forceinline__ Schedule(int down, int across) : down_(down), across_(across) {}

  __forceinline__ bool has(int turn) const { return index(turn) < size(); }
  __forceinline__ Place operator[](int turn) const { return at(index(turn)); }

  static __forceinline__ u32 index(int turn) { return (turn * gridDim.x + blockIdx.x) / CLUSTER; }
  __forceinline__ u32 size() const { return down_ * across_; }

  __forceinline__ Place at(u32 index) const {
    const u32 top = index / (kBand * across_) * kBand, within = index - top * across_;
    const u32 height = min(down_ - top, kBand);
    const int rank = CLUSTER > 1 ? cluster_rank() : 0;
    return {int((top + within % height) * B_SHARERS + rank % B_SHARERS) * TILE_M,
            int(within / height * A_SHARERS + rank % A_SHARERS) * TILE_COLS};
  }

 private:
  // Tiles that run together cover a band of 2048 rows, and about as many columns. That is the least
  // of A and B that they can bring into the L2.
  static constexpr u32 kBand = 2048 / (TILE_M * B_SHARERS);

  u32 down_, across_;
};
