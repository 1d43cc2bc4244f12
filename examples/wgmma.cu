// y = a b^T on Hopper's tensor cores: the least that TMA, a pipeline and wgmma take.
#pragma warpfit in      a[rows, depth]: Elem strided
#pragma warpfit in      b[cols, depth]: Elem strided
#pragma warpfit out     y[rows, cols]: f32
#pragma warpfit type    Elem = bf16, f16
#pragma warpfit require SM == 90 && depth > 0
#pragma warpfit tune    TILE = 128, 64, 256
#pragma warpfit tune    STAGES = 3, 4
#pragma warpfit tma     a_map = a box(128, 64) swizzled
#pragma warpfit tma     b_map = b box(TILE, 64) swizzled
#pragma warpfit launch  grid(ceil_div(rows, 128), ceil_div(cols, TILE)) block(384) occupancy(1) \
                        shared(STAGES * (128 + TILE) * 128 + 1024)

#include "lib/pipeline.cuh"
#include "lib/wgmma.cuh"

struct Shared {
  SharedTile<Elem, 128, 64> a[STAGES];
  SharedTile<Elem, TILE, 64> b[STAGES];
  Pipeline<STAGES> pipeline;
};

__global__ void multiply(const auto& a_map, const auto& b_map, f32* y, i64 rows, i64 cols,
                         i64 depth) {
  Shared& shared = aligned_shared<Shared>();
  if (threadIdx.x == 0) shared.pipeline.init(8);
  publish_mbarriers();
  const int top = blockIdx.x * 128, left = blockIdx.y * TILE;
  Slot<STAGES> slot;

  const auto produce = [&] {
    for (int k = 0; k < depth; k += 64, slot.advance()) {
      Mbarrier& loaded = shared.pipeline.acquire(slot, sizeof(shared.a[0]) + sizeof(shared.b[0]));
      load_tile(shared.a[slot.stage], a_map, {top, k}, loaded);
      load_tile(shared.b[slot.stage], b_map, {left, k}, loaded);
    }
  };
  const auto consume = [&](int half) {
    Accumulator<TILE> sums;
    for (int k = 0; k < depth; k += 64, slot.advance()) {
      shared.pipeline.wait(slot);
      wgmma_fence();
      wgmma(sums, operand<kKMajor>(shared.a[slot.stage], 64 * half),
            operand<kKMajor>(shared.b[slot.stage]), k > 0);
      wgmma_commit();
      wgmma_wait(sums);
      shared.pipeline.release(slot);
    }
    WF_UNROLL
    for (int i = 0; i < TILE / 2; ++i) {
      const int row = top + (threadIdx.x / 32 - 4) * 16 + fragment_row(i % 8);
      const int col = left + i / 8 * 16 + fragment_col(i % 8);
      if (row < rows && col < cols) y[row * cols + col] = sums[i / 8][i % 8];
    }
  };
  specialize_warps<40>(produce, consume);
}
