// A matrix product in 16 bits on the written GEMMs' main loop, with a generated epilogue.
//
// The template declares its operands `a` and `b` as they lie in memory, whether each IS_K_MAJOR,
// and ROWS, TERMS and COLS. The launch is not `dependent`: an epilogue's loads may move above a
// wait.
#pragma once

#include "functions.cuh"
#include "lib/tensor_map.cuh"

// clang-format off
#pragma warpfit let     rows = ROWS
#pragma warpfit let     cols = COLS
#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 2
#pragma warpfit tune    PINGPONG = 1, 0
#pragma warpfit let     TILE_M = PINGPONG ? 128 : 256
#pragma warpfit tune    TILE_N = 128, 160
#pragma warpfit let     SPARE_BYTES = 0
#include "gemm/tiles.cuh"
#pragma warpfit tma     a_map = a box(A_IS_K_MAJOR ? TILE_M / A_SHARERS : 64, 64) swizzled
#pragma warpfit tma     b_map = b box(B_IS_K_MAJOR ? TILE_N / B_SHARERS : 64, \
                                      B_IS_K_MAJOR ? 64 : B_PANEL) swizzled
#pragma warpfit launch  grid(blocks) block(384) cluster(CLUSTER) shared(SHARED_BYTES) occupancy(1)
// clang-format on

// The two families of headers have some names in common.
namespace hopper {

#include "gemm/gemm.cuh"

// `finish(row, column, sums)` takes VEC neighbouring results.
template <typename Finish>
struct Generated {
  Finish finish;
};

// A warp turns each chunk through shared memory in f32, so that a lane has neighbours in a row.
template <typename Finish>
class ChunkStream<Generated<Finish>> {
 public:
  __forceinline__ ChunkStream(const Generated<Finish>& epilogue, Chunk (&sets)[SETS][BUFFERS],
                              Mbarrier (&)[SETS])
      : epilogue_(epilogue), staged_(reinterpret_cast<f32*>(sets)) {}

  __forceinline__ void prepare(Place, int) {}

  __forceinline__ void run(const Accumulator<TILE_N> (&sums)[SLABS], Place strip, int) {
    WF_UNROLL
    for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const int slab = chunk / kAcross, left = chunk % kAcross * CHUNK_COLS;
      __syncwarp();
      WF_UNROLL
      for (int i = 0; i < CHUNK_COLS / 2; i += 2) {
        const float* pair = sums[slab][left / 16 + i / 8].values + i % 8;
        store_pack(at(fragment_row(i % 8), i / 8 * 16 + fragment_col(i % 8)),
                   Pack<f32, 2>{pair[0], pair[1]});
      }
      __syncwarp();
      finish({strip.row + 64 * slab, strip.col + left});
    }
  }

 private:
  static constexpr int kAcross = TILE_N / CHUNK_COLS;
  static_assert(CHUNK_COLS == 32 && sizeof(Chunk) * BUFFERS == 16 * CHUNK_COLS * sizeof(f32));

  // Four rows that are written together start in different banks.
  __forceinline__ f32* at(int row, int col) const {
    return staged_ + row * CHUNK_COLS + (col ^ row % 4 * 8);
  }

  __forceinline__ void finish(Place corner) const {
#pragma unroll(VEC >= 4 ? 16 / VEC : 1)
    for (int turn = 0; turn < 16 / VEC; ++turn) {
      const int place = (32 * turn + threadIdx.x % 32) * VEC;
      const int row = place / CHUNK_COLS, col = place % CHUNK_COLS;
      const auto sums = load_pack<VEC>(at(row, col));
      // Where whole tiles cover the result there is no branch, and so loads can start early.
      if (ROWS % (TILE_M * B_SHARERS) != 0 && corner.row + row >= ROWS) continue;
      if (COLS % (TILE_N * A_SHARERS) != 0 && corner.col + col >= COLS) continue;
      epilogue_.finish(corner.row + row, corner.col + col,
                       by_lane<VEC>([&](int lane) { return sums.words[lane]; }));
    }
  }

  const Generated<Finish>& epilogue_;
  f32* staged_;
};

template <typename Finish>
__forceinline__ void multiply(const auto& a_map, const auto& b_map, i64 down, i64 across,
                              Finish finish) {
  gemm<A_IS_K_MAJOR ? kKMajor : kMnMajor, B_IS_K_MAJOR ? kKMajor : kMnMajor>(
      Schedule(down, across), Generated<Finish>{finish}, product(TERMS, a_map, b_map));
}

}  // namespace hopper
