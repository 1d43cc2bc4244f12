// The main loop of attention's backward pass: a block keeps its keys, and streams their queries.
//
// Scores are computed transposed, with a row for each key. The weights P and the scores' gradients
// dS are then A operands of dV and dK, straight from registers. dQ needs dS the other way round,
// and of both warpgroups, so that goes through shared memory.
//
// A warpgroup has 64 of the keys. WIDE heads have too many sums for that: there it has half of the
// columns of dK and dV, and computes the scores of half of the queries for both.
#pragma once

#include "attention/schedule.cuh"
#include "attention/strips.cuh"
#include "lib/pipeline.cuh"

using Order = Schedule<kKeys, KEYS, SHARES>;

constexpr int kOwnQueries = WIDE ? QUERIES / 2 : QUERIES;
constexpr int kOwnCols = WIDE ? DIM / 2 : DIM;
constexpr int kDqCols = QUERIES * DIM / 128;  // Of the 64 rows of dQ that a warpgroup has.

// For each query: the base-2 logarithm of its softmax's sum, and the sum of dy * y.
struct alignas(16) Statistics {
  f32 exponents[QUERIES], deltas[QUERIES];
};

struct Shared {
  SharedTile<Elem, KEYS, DIM> k, v;
  SharedTile<Elem, QUERIES, DIM> q[STAGES], dy[STAGES];
  // dS of this step and of the last, which the other warpgroup may still read. If WIDE, dS and P.
  SharedTile<Elem, KEYS, QUERIES> scores[2];
  Chunk buffers[8][BUFFERS];
  Statistics statistics[STAGES];
  Pipeline<1> keys;
  Pipeline<STAGES> queries;
};

// Calls `visit(head, first query, number of that block of queries)` for each step of the work.
__forceinline__ void for_each_step(const Work& work, u32 query_blocks, auto visit) {
  constexpr int kHeads = HEADS / SHARES;
  const u32 begin = u32(work.partners.begin) / QUERIES, last = u32(work.partners.end - 1) / QUERIES;
  int head = work.head * kHeads;
  u32 block = begin;
#pragma unroll 1
  do {
    visit(head, int(block * QUERIES), (work.batch * HEADS + head) * query_blocks + block);
    head += block == last;
    block = block == last ? begin : block + 1;
  } while (block != begin || head % kHeads != 0);
}

__forceinline__ void produce(Shared& shared, Order order, u32 query_blocks, const auto& q_map,
                             const auto& dy_map, const auto& k_map, const auto& v_map,
                             const Statistics* statistics) {
  Slot<1> key_slot;
  Slot<STAGES> slot;
  for (int round = 0; order.has(round); ++round, key_slot.advance()) {
    const Work work = order[round];
    bool has_keys = false;
    for_each_step(work, query_blocks, [&](int head, int first, u32 block) {
      Mbarrier& loaded = shared.queries.acquire(slot, 2 * sizeof(shared.q[0]) + sizeof(Statistics));
      load_tile(shared.q[slot.stage], q_map, {work.batch, first, head, 0}, loaded);
      load_tile(shared.dy[slot.stage], dy_map, {work.batch, first, head, 0}, loaded);
      bulk_load(&shared.statistics[slot.stage], statistics + block, sizeof(Statistics), loaded);
      slot.advance();
      // The keys' place is free only when the last work is over, so the first queries go before.
      if (has_keys) return;
      has_keys = true;
      const Corner<4> corner{work.batch, work.first, work.head / (SHARES / GROUPS), 0};
      Mbarrier& keys_loaded = shared.keys.acquire(key_slot, 2 * sizeof(shared.k));
      load_tile(shared.k, k_map, corner, keys_loaded);
      load_tile(shared.v, v_map, corner, keys_loaded);
    });
  }
}

__forceinline__ Floats<8> by_col(const f32* values) {
  return fragment_of_cols([&](int col) { return load<2>(values + col); });
}

// Adds a warp's dQ to the sums, which lie as its lanes hold them: 16 x 8 elements at a time.
__forceinline__ void add_dq(f32* to, const Accumulator<kDqCols>& dq, Chunk (&buffers)[BUFFERS]) {
  WF_UNROLL
  for (int chunk = 0; chunk < kDqCols / 32; ++chunk, to += 512) {
    f32* buffer = reinterpret_cast<f32*>(&buffers[chunk % BUFFERS]);
    if constexpr (BULK_ADDS) wait_for_buffer<BUFFERS>(chunk);
    WF_UNROLL
    for (int j = 0; j < 4; ++j) {
      const float* own = dq[2 * chunk + j / 2].values + j % 2 * 4;
      const int place = 128 * j + threadIdx.x % 32 * 4;
      if constexpr (BULK_ADDS) {
        store_pack(buffer + place, Pack<f32, 4>{own[0], own[1], own[2], own[3]});
      } else {
#if WF_SM
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                     :
                     : "l"(__cvta_generic_to_global(to + place)), "f"(own[0]), "f"(own[1]),
                       "f"(own[2]), "f"(own[3]));
#else
        for (int i = 0; i < 4; ++i) atomicAdd(to + place + i, own[i]);
#endif
      }
    }
    if constexpr (BULK_ADDS) send_stores([&] { bulk_add(to, buffer, sizeof(Chunk)); });
  }
}

__forceinline__ void consume(Shared& shared, Order order, u32 query_blocks, float scale, float cap,
                             const StripMap& dk_map, const StripMap& dv_map, f32* dq_sums,
                             int consumer) {
  const int warp = consumer_warp();
  const int own_key = WIDE ? 0 : 64 * consumer, own_row = own_key + warp % 4 * 16;
  const int own_query = WIDE ? kOwnQueries * consumer : 0, own_col = WIDE ? kOwnCols * consumer : 0;
  const int dq_row = QUERIES > 64 ? 64 * consumer : 0,
            dq_col = QUERIES > 64 ? 0 : kDqCols * consumer;
  const NamedBarrier<256> both_warpgroups{1};
  const Scaling scaling(scale, cap);
  Slot<1> key_slot;
  Slot<STAGES> slot;
  int side = 0;

  for (int round = 0; order.has(round); ++round, key_slot.advance()) {
    const Work work = order[round];
    const RowMasks masks(order.mask, work.first + own_row);
    Accumulator<kOwnCols> dk, dv;
    WF_UNROLL
    for (int j = 0; j < kOwnCols / 16; ++j) dk[j] = dv[j] = 0;
    shared.keys.wait(key_slot);

    for_each_step(work, query_blocks, [&](int, int first, u32 block) {
      const auto &q = shared.q[slot.stage], &dy = shared.dy[slot.stage];
      const Statistics& statistics = shared.statistics[slot.stage];
      auto &ds_tile = shared.scores[side], &p_tile = shared.scores[1];
      Accumulator<kOwnQueries> s, dp;
      Pack<Elem, 8> p[kOwnQueries / 16], ds[kOwnQueries / 16];
      Accumulator<kDqCols> dq;

      shared.queries.wait(slot);
      wgmma_fence();
      wgmma(s, operand<kKMajor>(shared.k, own_key), operand<kKMajor>(q, own_query), false);
      wgmma_commit();
      wgmma(dp, operand<kKMajor>(shared.v, own_key), operand<kKMajor>(dy, own_query), false);
      wgmma_commit();

      // Leaves P, times the cap's slope, in the place of the scores.
      wgmma_wait<1>(s);
      scaling.cap(s);
      masks.apply(s, first + own_query);
      WF_UNROLL
      for (int j = 0; j < kOwnQueries / 16; ++j) {
        const Floats<8> exponents = by_col(statistics.exponents + own_query + 16 * j);
        const Floats<8> weights = map(power_of_two, s[j] * scaling.to_exponent - exponents);
        const auto slope = [](float x) { return CAPPED ? fmaxf(1 - x * x, 0) : 1; };
        p[j] = narrow<Elem>(weights);
        s[j] = weights * map(slope, s[j]);
      }

      if constexpr (!WIDE) {
        wgmma_fence(dv, p);
        wgmma(dv, p, operand<kMnMajor>(dy), true);
        wgmma_commit();
      }
      wgmma_wait<!WIDE>(dp);
      if constexpr (WIDE) both_warpgroups.sync();
      WF_UNROLL
      for (int j = 0; j < kOwnQueries / 16; ++j) {
        ds[j] = narrow<Elem>(s[j] * (dp[j] - by_col(statistics.deltas + own_query + 16 * j)));
        store_fragment(ds_tile, own_row, own_query + 16 * j, ds[j]);
        if constexpr (WIDE) store_fragment(p_tile, own_row, own_query + 16 * j, p[j]);
      }
      fence_async_proxy();
      both_warpgroups.sync();

      // dQ comes first, so that it leaves while the rest is multiplied.
      wgmma_fence(dk, ds);
      wgmma(dq, operand<kMnMajor>(ds_tile, dq_row), operand<kMnMajor>(shared.k, dq_col), false);
      wgmma_commit();
      if constexpr (WIDE) {
        wgmma(dv, operand<kKMajor>(p_tile), operand<kMnMajor>(dy, own_col), true);
        wgmma(dk, operand<kKMajor>(ds_tile), operand<kMnMajor>(q, own_col), true);
      } else {
        wgmma(dk, ds, operand<kMnMajor>(q), true);
      }
      wgmma_commit();

      wgmma_wait<1>(dq);
      add_dq(dq_sums + (i64{block} * QUERIES + dq_row + warp % 4 * 16) * DIM + 16 * dq_col, dq,
             shared.buffers[warp]);
      wgmma_wait(dk, dv);
      shared.queries.release_by_lane(slot);
      slot.advance();
      side ^= !WIDE;
    });

    shared.keys.release(key_slot);
    const Corner<4> corner{work.batch, work.first + own_row, work.head, own_col};
    store_strip(dv_map, corner, dv, 1, shared.buffers[warp]);
    store_strip(dk_map, corner, dk, scale, shared.buffers[warp]);
  }
  wait_for_stores();
}
