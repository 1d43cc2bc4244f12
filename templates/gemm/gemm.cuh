// A persistent, warp-specialised GEMM for Hopper. tiles.cuh declares its constants.
//
// One thread feeds a ring of stages by TMA, and two warpgroups multiply, each SLABS times 64 rows.
// They share a tile, or with PINGPONG take tiles in turn, so that one's epilogue runs beside the
// other's products. The two blocks of a cluster fetch half of their larger operand each.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/operands.cuh"
#include "lib/pipeline.cuh"

template <typename Stage>
struct Shared {
  Stage stages[STAGES];
  Chunk sets[8][SETS][BUFFERS];
  Pipeline<STAGES, CLUSTER> pipeline;
  Mbarrier loaded[8][SETS];
};

template <typename Stage>
__forceinline__ void produce(Shared<Stage>& shared, Schedule schedule, const auto&... products) {
  Slot<STAGES> slot;
  for (int turn = 0; schedule.has(turn); ++turn) {
    const Place tile = schedule[turn];
    const auto feed = [&](const auto& product) {
#pragma unroll 1
      for (int step = 0; step < product.steps(); ++step, slot.advance()) {
        Mbarrier& loaded = shared.pipeline.acquire(slot, sizeof(Stage));
        product.load(shared.stages[slot.stage], tile, step, loaded);
      }
    };
    (feed(products), ...);
  }
  if constexpr (CLUSTER > 1) shared.pipeline.drain(slot);
}

template <typename Stage, typename Epilogue>
__forceinline__ void consume(Shared<Stage>& shared, Schedule schedule, int steps,
                             const Epilogue& epilogue, int consumer) {
  const int warp = consumer_warp();
  const int first_row = PINGPONG ? 0 : consumer * SLABS * 64;
  const NamedBarrier<256> own_turn{1 + consumer}, other_turn{2 - consumer};
  ChunkStream stream(epilogue, shared.sets[warp], shared.loaded[warp]);
  Slot<STAGES> slot;
  if (PINGPONG && consumer == 1) slot.skip(steps);

  for (int turn = PINGPONG ? consumer : 0; schedule.has(turn); turn += 1 + PINGPONG) {
    Place strip = schedule[turn];
    strip.row += first_row + warp % 4 * 16;
    // A parity names a phase only within one lap of the ring, so the other must have had its turn.
    if (PINGPONG && turn > 0) own_turn.sync();

    Accumulator<TILE_N> sums[SLABS];
    Slot<STAGES> previous;
    int step = 0;
#pragma unroll 1
    do {
      const Stage& stage = shared.stages[slot.stage];
      shared.pipeline.wait(slot);
      wgmma_fence();
      WF_UNROLL
      for (int slab = 0; slab < SLABS; ++slab) {
        wgmma(sums[slab], operand<Stage::kA>(stage.a, first_row + 64 * slab),
              operand<Stage::kB>(stage.b), step > 0);
      }
      wgmma_commit();
      // By now the last tile's stores have left their buffers.
      if (step == steps / 2) stream.prepare(strip);
      wgmma_wait<1>();
      if (step > 0) shared.pipeline.release(previous);
      previous = slot;
      slot.advance();
    } while (++step < steps);

    if (PINGPONG && schedule.has(turn + 1)) other_turn.arrive();
    wgmma_wait(sums);
    shared.pipeline.release(previous);
    if (PINGPONG) slot.skip(steps);
    stream.run(sums, strip);
  }
  wait_for_stores();
}

// Sums the products, of which at least one has some depth, and hands that to the epilogue.
template <Major A, Major B>
__forceinline__ void gemm(Schedule schedule, const auto& epilogue, const auto&... products) {
  auto& shared = aligned_shared<Shared<Stage<A, B>>>();
  static_assert(sizeof(shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) shared.pipeline.init(PINGPONG ? 4 : 8);
  if (threadIdx.x < 8 * SETS) shared.loaded[threadIdx.x / SETS][threadIdx.x % SETS].init(1);
  publish_mbarriers<CLUSTER>();
  wait_for_previous_kernel();
  admit_next_kernel();
  specialize_warps<40>([&] { produce(shared, schedule, products...); },
                       [&](int consumer) {
                         consume(shared, schedule, (products.steps() + ...), epilogue, consumer);
                       });
}
