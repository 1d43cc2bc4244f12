// A warp's product of up to 8 rows and a tile of one expert's matrix, which it reads once.
//
// The result's COLS columns go in pairs, so that a gate meets what it multiplies: one from each
// half, or neighbours if the matrix is TRANSPOSED. Lane 4 * g + t has PAIRS of them, for rows 2 * t
// and 2 * t + 1. A round takes SLICES times 32 terms of the sum.
#pragma once

#include "lib/mma.cuh"
#include "lib/stream.cuh"

constexpr int kTilePairs = 8 * PAIRS, kRounds = (DEPTH + 32 * SLICES - 1) / (32 * SLICES);

__forceinline__ int column_of(int pair, int half) {
  return TRANSPOSED ? 2 * pair + half : pair + half * (COLS / 2);
}

class Round {
 public:
  __forceinline__ Round(const Elem* matrix, int tile, int round)
      : first_(round * SLICES * 32 + threadIdx.x % 4 * 8) {
    const i64 col = column_of(tile * kTilePairs + threadIdx.x / 4 * PAIRS, 0);
    own_ = matrix + (TRANSPOSED ? first_ * i64{COLS} + col : col * DEPTH + first_);
  }

  // Each lane names the row of its g. The sums are in the order of multiply_add's.
  __forceinline__ void add_to(Floats<4> (&sums)[PAIRS], const Elem* row) const {
    Pack<Elem, kWidth> weights[SLICES][kLoads];
    Pack<Elem, 8> xs[SLICES];
    WF_UNROLL
    for (int i = 0; i < SLICES * kLoads; ++i) {
      if (has(i / kLoads))
        weights[i / kLoads][i % kLoads] = stream_pack<kWidth>(at(i / kLoads, i % kLoads));
    }
    WF_UNROLL
    for (int slice = 0; slice < SLICES; ++slice) {
      if (has(slice)) xs[slice] = load_pack<8>(row + first_ + 32 * slice);
    }
    __syncwarp();  // Or the compiler puts some of the loads off until their first use.
    WF_UNROLL
    for (int slice = 0; slice < SLICES; ++slice) {
      if (!has(slice)) break;
      WF_UNROLL
      for (int pair = 0; pair < PAIRS; ++pair) {
        multiply_add(sums[pair], terms(weights[slice], pair, 0), terms(weights[slice], pair, 1),
                     xs[slice]);
      }
    }
  }

 private:
  // A lane reads a slice as 8 terms of each of two columns, or as all its columns of each term.
  static constexpr int kLoads = TRANSPOSED ? 8 : 2, kWidth = TRANSPOSED ? 2 * PAIRS : 8;

  __forceinline__ bool has(int slice) const {
    return DEPTH % (32 * SLICES) == 0 || first_ + 32 * slice < DEPTH;
  }

  __forceinline__ const Elem* at(int slice, int load) const {
    return own_ +
           (TRANSPOSED ? (32 * slice + load) * COLS : load * i64{COLS / 2} * DEPTH + 32 * slice);
  }

  template <int N>
  static __forceinline__ Pack<Elem, 8> terms(const Pack<Elem, N> (&loaded)[kLoads], int pair,
                                             int half) {
    if constexpr (!TRANSPOSED && N == 8) {
      return loaded[half];
    } else {
      Pack<Elem, 8> column;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        column.words[i] = __byte_perm(loaded[2 * i].words[pair], loaded[2 * i + 1].words[pair],
                                      half ? 0x7632 : 0x5410);
      }
      return column;
    }
  }

  int first_;
  const Elem* own_;
};

// Adds up the warps' sums, and calls `finish(token, pair, sums)` for each pair of the tile.
__forceinline__ void join_warps(const Floats<4> (&sums)[PAIRS], int tile, int batch, auto finish) {
  __shared__ float parts[WARPS][2][8][kTilePairs + 1];
  WF_UNROLL
  for (int i = 0; i < 4 * PAIRS; ++i) {
    parts[threadIdx.y][i % 4 / 2][threadIdx.x % 4 * 2 + i % 2][threadIdx.x / 4 * PAIRS + i / 4] =
        sums[i / 4][i % 4];
  }
  __syncthreads();
  for (int i = threadIdx.y * 32 + threadIdx.x; i < batch * kTilePairs; i += WARPS * 32) {
    const int token = i / kTilePairs, pair = i % kTilePairs;
    Floats<2> total = 0;
    WF_UNROLL
    for (int warp = 0; warp < WARPS; ++warp) {
      total[0] += parts[warp][0][token][pair], total[1] += parts[warp][1][token][pair];
    }
    finish(token, tile * kTilePairs + pair, total);
  }
}
