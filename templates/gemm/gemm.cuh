// A persistent, warp-specialised GEMM for Hopper. tiles.cuh declares its constants.
//
// One thread feeds a ring of stages by TMA, and two warpgroups multiply, each SLABS times 64 rows.
// They share a tile, or with PINGPONG take tiles in turn, so that one's epilogue runs beside the
// other's products. The two blocks of a cluster fetch half of their larger operand each. TMA cannot
// gather rows, so three more warps copy those.
#pragma once

#include "gemm/epilogue.cuh"
#include "gemm/operands.cuh"
#include "lib/async.cuh"
#include "lib/pipeline.cuh"

template <typename Stage>
struct Shared {
  Stage stages[STAGES];
  Chunk sets[8][SETS][BUFFERS];
  Pipeline<STAGES, CLUSTER> pipeline;
  Mbarrier loaded[8][SETS];
};

template <typename Stage>
__forceinline__ void produce(Shared<Stage>& shared, auto schedule, const auto&... products) {
  Slot<STAGES> slot;
  for (int turn = 0; schedule.has(turn); ++turn) {
    const Place tile = schedule[turn];
    const auto feed = [&](const auto& product) {
      const int steps = product.steps(tile);
#pragma unroll 1
      for (int step = 0; step < steps; ++step, slot.advance()) {
        Stage& stage = shared.stages[slot.stage];
        product.load(stage, tile, step, shared.pipeline.acquire(slot, product.bytes(stage, tile)));
      }
    };
    (feed(products), ...);
  }
  if constexpr (CLUSTER > 1) shared.pipeline.drain(slot);
}

// The warps take whole steps in turn. One warp needs longer to go through a step's barriers and
// copies than the consumers need to multiply it, however few of the copies are its own.
template <typename Stage>
__forceinline__ void gather(Shared<Stage>& shared, auto schedule, int warp,
                            const auto&... products) {
  constexpr int kWarps = 3;
  static_assert(STAGES >= kWarps, "a parity names a phase only within one lap of the ring");
  Slot<STAGES> slot{warp};
  int step = warp;
  for (int turn = 0; schedule.has(turn); ++turn) {
    const Place tile = schedule[turn];
    const auto feed = [&](const auto& product) {
      const int steps = product.steps(tile);
#pragma unroll 1
      for (; step < steps; step += kWarps, slot.skip(kWarps)) {
        if constexpr (Gathers<decltype(product)>) {
          const auto tokens = product.look_up(tile, step);
          shared.pipeline.acquire_for_copies(slot);
          product.gather(shared.stages[slot.stage], tile, step, tokens);
        } else {
          shared.pipeline.acquire_for_copies(slot);
        }
        shared.pipeline.commit_copies(slot);
      }
      step -= steps;
    };
    (feed(products), ...);
  }
  wait_for_copies();
}

// Takes a tile through its steps, on the first LIVE of the consumer's slabs, or on fewer if it has
// only `live`. `halfway` and `when_issued` run while the products do.
template <int LIVE, typename Stage>
__forceinline__ void sum_steps(Shared<Stage>& shared, Accumulator<TILE_N> (&sums)[SLABS], int live,
                               int first_row, int steps, Slot<STAGES>& slot, auto halfway,
                               auto when_issued) {
  if constexpr (LIVE > PINGPONG) {
    if (live < LIVE) {
      return sum_steps<LIVE - 1>(shared, sums, live, first_row, steps, slot, halfway, when_issued);
    }
  }
  Slot<STAGES> previous;
  int step = 0;
#pragma unroll 1
  do {
    const Stage& stage = shared.stages[slot.stage];
    shared.pipeline.wait(slot);
    wgmma_fence();
    WF_UNROLL
    for (int slab = 0; slab < LIVE; ++slab) {
      wgmma(sums[slab], operand<Stage::kA>(stage.a, first_row + 64 * slab),
            operand<Stage::kB>(stage.b), step > 0);
    }
    wgmma_commit();
    if (step == steps / 2) halfway();
    wgmma_wait<1>();
    if (step > 0) shared.pipeline.release(previous);
    previous = slot;
    slot.advance();
  } while (++step < steps);

  when_issued();
  wgmma_wait(sums);
  shared.pipeline.release(previous);
}

template <typename Stage, typename Epilogue>
__forceinline__ void consume(Shared<Stage>& shared, auto schedule, auto steps_of,
                             const Epilogue& epilogue, int consumer) {
  const int warp = consumer_warp();
  const int first_row = PINGPONG ? 0 : consumer * SLABS * 64;
  const NamedBarrier<256> own_turn{1 + consumer}, other_turn{2 - consumer};
  ChunkStream stream(epilogue, shared.sets[warp], shared.loaded[warp]);
  Slot<STAGES> slot;
  if (PINGPONG && consumer == 1 && schedule.has(0)) slot.skip(steps_of(schedule[0]));

  for (int turn = PINGPONG ? consumer : 0; schedule.has(turn); turn += 1 + PINGPONG) {
    Place strip = schedule[turn];
    const int steps = steps_of(strip);
    const bool other_follows = PINGPONG && schedule.has(turn + 1);
    const int others_steps = other_follows ? steps_of(schedule[turn + 1]) : 0;
    const int live =
        strip.height == TILE_M ? SLABS : min(max((strip.height - first_row + 63) >> 6, 0), SLABS);
    strip.row += first_row + warp % 4 * 16;
    // A parity names a phase only within one lap of the ring, so the other must have had its turn.
    if (PINGPONG && turn > 0) own_turn.sync();

    Accumulator<TILE_N> sums[SLABS];
    sum_steps<SLABS>(
        shared, sums, live, first_row, steps, slot,
        [&] { stream.prepare(strip, live); },  // By now the last tile's stores have left.
        [&] {
          if (other_follows) other_turn.arrive();
        });
    if (PINGPONG) slot.skip(others_steps);
    stream.run(sums, strip, live);
  }
  wait_for_stores();
}

// Sums the products, which have at least one step for every tile, and hands that to the epilogue.
template <Major A, Major B, typename... Products>
__forceinline__ void gemm(auto schedule, const auto& epilogue, const Products&... products) {
  constexpr bool kGathers = (Gathers<Products> || ...);
  auto& shared = aligned_shared<Shared<Stage<A, B>>>();
  static_assert(sizeof(shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) shared.pipeline.init(PINGPONG ? 4 : 8, kGathers ? 32 : 0);
  if (threadIdx.x < 8 * SETS) shared.loaded[threadIdx.x / SETS][threadIdx.x % SETS].init(1);
  publish_mbarriers<CLUSTER>();
  wait_for_previous_kernel();
  admit_next_kernel();
  const auto steps_of = [&](Place tile) { return (products.steps(tile) + ...); };
  specialize_warps<40>(
      [&] { produce(shared, schedule, products...); },
      [&](int consumer) { consume(shared, schedule, steps_of, epilogue, consumer); },
      [&](int warp) {
        if constexpr (kGathers) gather(shared, schedule, warp, products...);
      });
}
