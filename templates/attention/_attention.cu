// Flash attention's forward pass on Hopper, with grouped heads (GQA).
#pragma warpfit in      q[batch, tokens, HEADS, DIM]: Elem strided
#pragma warpfit in      k[batch, tokens, GROUPS, DIM]: Elem strided
#pragma warpfit in      v[batch, tokens, GROUPS, DIM]: Elem strided
#pragma warpfit out     y[batch, tokens, HEADS, DIM]: Elem
#pragma warpfit out     log_sums[batch, HEADS, tokens]: f32
#include "attention/options.cuh"
#pragma warpfit work    flops(HAS_OFFSETS || window ? 0 : \
                              4 * batch * HEADS * DIM * tokens * tokens / (CAUSAL ? 2 : 1))

#pragma warpfit let     QUERIES = 128
#pragma warpfit tune    KEYS = DIM == 256 ? 64 : 128, DIM == 64 ? 192 : 160, 96
#pragma warpfit tune    STAGES = 2, 3
#pragma warpfit tune    TAKES_TURNS = 1, 0
#pragma warpfit let     SHARED_BYTES = (QUERIES + 2 * STAGES * KEYS) * DIM * 2 + 8 * 2 * 2048 + 1024
#pragma warpfit tma     q_map = q box(1, QUERIES, 1, 64) swizzled
#pragma warpfit tma     k_map = k box(1, KEYS, 1, 64) swizzled
#pragma warpfit tma     v_map = v box(1, KEYS, 1, 64) swizzled
#pragma warpfit tma     y_map = y box(1, 16, 1, 64) swizzled

#pragma warpfit let     blocks = ceil_div(tokens, QUERIES)
#pragma warpfit workspace samples[HAS_OFFSETS * tokens, 2]: i32
#pragma warpfit workspace sorted[HAS_OFFSETS * blocks, 4]: i32
#pragma warpfit launch  sort_blocks<kQueries, QUERIES> grid(blocks) block(QUERIES) \
                        when(HAS_OFFSETS) dependent
#pragma warpfit launch  attention grid(min(batch * blocks * HEADS, processors)) block(384) \
                        shared(SHARED_BYTES) occupancy(1) dependent

#include "attention/schedule.cuh"
#include "attention/strips.cuh"
#include "lib/pipeline.cuh"
#include "lib/reduce.cuh"

using Order = Schedule<kQueries, QUERIES, HEADS>;

struct Shared {
  SharedTile<Elem, QUERIES, DIM> q;
  SharedTile<Elem, KEYS, DIM> k[STAGES], v[STAGES];
  Chunk buffers[8][2];
  Pipeline<1> queries;
  Pipeline<STAGES> keys, values;
};

// Steps go back from the diagonal, so that only the first and the last few are masked.
__forceinline__ int steps_of(Block block) {
  return u32(block.partners.end - block.partners.begin + KEYS - 1) / KEYS;
}
__forceinline__ int first_key(Block block, int step) {
  return block.partners.end - (step + 1) * KEYS;
}

// The online softmax of a lane's two rows, in powers of two.
struct Softmax {
  Floats<2> most = kLowest;
  Floats<2> total = 0;  // Of this lane's columns alone.

  // Turns scores into weights, and returns what the earlier weights must be multiplied by.
  __forceinline__ Floats<2> weigh(Accumulator<KEYS>& scores, float to_exponent) {
    Floats<2> top = minus_infinity(), shrinkage;
    WF_UNROLL
    for (int i = 0; i < KEYS / 2; ++i) top[i / 2 % 2] = fmaxf(top[i / 2 % 2], scores[i / 8][i % 8]);
    top = reduce_in_warp<4>(top, [](const auto& a, const auto& b) {
      return map([](float x, float y) { return fmaxf(x, y); }, a, b);
    });
    WF_UNROLL
    for (int row = 0; row < 2; ++row) {
      top[row] = fmaxf(top[row] * to_exponent, most[row]);
      shrinkage[row] = power_of_two(most[row] - top[row]);
    }
    most = top;
    total *= shrinkage;
    WF_UNROLL
    for (int i = 0; i < KEYS / 2; ++i) {
      float& score = scores[i / 8][i % 8];
      total[i / 2 % 2] += score = power_of_two(score * to_exponent - most[i / 2 % 2]);
    }
    return shrinkage;
  }
};

// A step's values are wanted one step after its keys, so they are fetched in that order too.
__forceinline__ void produce(Shared& shared, Order order, const auto& q_map, const auto& k_map,
                             const auto& v_map) {
  Slot<1> query_slot;
  Slot<STAGES> key_slot, value_slot;
  for (int round = 0; order.has(round); ++round, query_slot.advance()) {
    const Work work = order[round];
    const auto fetch = [&](auto& tiles, const auto& map, auto& pipeline, auto& slot, int step) {
      load_tile(tiles[slot.stage], map,
                {work.batch, first_key(work, step), work.head / (HEADS / GROUPS), 0},
                pipeline.acquire(slot, sizeof(tiles[0])));
      slot.advance();
    };
    fetch(shared.k, k_map, shared.keys, key_slot, 0);
    load_tile(shared.q, q_map, {work.batch, work.first, work.head, 0},
              shared.queries.acquire(query_slot, sizeof(shared.q)));
#pragma unroll 1
    for (int step = 1; step <= steps_of(work); ++step) {
      if (step < steps_of(work)) fetch(shared.k, k_map, shared.keys, key_slot, step);
      fetch(shared.v, v_map, shared.values, value_slot, step - 1);
    }
  }
}

// Takes 64 of the queries. A step's softmax runs beside the previous step's product with the values
// and, if the two warpgroups take turns, beside both products of the other.
__forceinline__ void consume(Shared& shared, Order order, Scaling scaling, const StripMap& y_map,
                             f32* log_sums, const f32* sinks, int consumer) {
  const int warp = consumer_warp();
  const NamedBarrier<256> own_turn{1 + consumer}, other_turn{2 - consumer};
  if (TAKES_TURNS && consumer == 1) other_turn.arrive();
  Slot<1> query_slot;
  Slot<STAGES> key_slot, value_slot;

  for (int round = 0; order.has(round); ++round, query_slot.advance()) {
    const Work work = order[round];
    const int first = work.first + 16 * warp, steps = steps_of(work);
    const RowMasks masks(order.mask, first);
    Softmax softmax;
    if constexpr (HAS_SINKS) softmax = {fmaxf(sinks[work.head] * Scaling::kLog2E, kLowest), 0.25f};
    Accumulator<KEYS> scores;
    Accumulator<DIM> sums;
    Pack<Elem, 8> weights[KEYS / 16];

    const auto start_scores = [&] {
      wgmma_fence();
      wgmma(scores, operand<kKMajor>(shared.q, 64 * consumer),
            operand<kKMajor>(shared.k[key_slot.stage]), false);
      wgmma_commit();
    };
    const auto weigh_scores = [&](int step) {
      shared.keys.release(key_slot);
      key_slot.advance();
      if (step == steps - 1) shared.queries.release(query_slot);
      scaling.cap(scores);
      masks.apply(scores, first_key(work, step));
      const Floats<2> shrinkage = softmax.weigh(scores, scaling.to_exponent);
      // This wait is a branch, and so keeps ptxas from putting the softmax behind the next
      // wgmma_wait.
      pin(scores);
      if (step + 1 < steps) shared.keys.wait(key_slot);
      return shrinkage;
    };
    const auto round_weights = [&] {
      WF_UNROLL
      for (int j = 0; j < KEYS / 16; ++j) weights[j] = narrow<Elem>(scores[j]);
    };
    const auto start_sums = [&] {
      shared.values.wait(value_slot);
      wgmma_fence(sums, weights);
      wgmma(sums, weights, operand<kMnMajor>(shared.v[value_slot.stage]), true);
      wgmma_commit();
    };
    const auto end_sums = [&] {
      wgmma_wait(sums);
      shared.values.release(value_slot);
      value_slot.advance();
    };

    shared.queries.wait(query_slot);
    shared.keys.wait(key_slot);
    start_scores();
    wgmma_wait(scores);
    weigh_scores(0);
    round_weights();
    WF_UNROLL
    for (int j = 0; j < DIM / 16; ++j) sums[j] = 0;
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      if constexpr (TAKES_TURNS) own_turn.sync();
      start_scores();
      start_sums();
      if constexpr (TAKES_TURNS) other_turn.arrive();
      wgmma_wait<1>(scores);
      const Floats<2> shrinkage = weigh_scores(step);
      end_sums();
      round_weights();
      WF_UNROLL
      for (int j = 0; j < DIM / 16; ++j) sums[j] *= by_row(shrinkage);
    }
    start_sums();

    const Floats<2> totals = sum_in_warp<4>(softmax.total);
    f32* own_sums = log_sums + (i64{work.batch} * HEADS + work.head) * order.mask.tokens;
    WF_UNROLL
    for (int row = 0; row < 2; ++row) {
      const int token = first + fragment_row(2 * row);
      const float log_sum = (softmax.most[row] + __log2f(totals[row])) * (1 / Scaling::kLog2E);
      if (threadIdx.x % 4 == 0 && token < order.mask.tokens) own_sums[token] = log_sum;
    }
    end_sums();
    store_strip(y_map, {work.batch, first, work.head, 0}, sums, map(reciprocal_for<Elem>, totals),
                shared.buffers[warp]);
  }
  if (TAKES_TURNS && consumer == 0) own_turn.sync();
  wait_for_stores();
}

__global__ void attention(const auto& q_map, const auto& k_map, const auto& v_map,
                          const StripMap& y_map, f32* log_sums, const f32* sinks, int* samples,
                          int* sorted, i64 batch, i64 blocks, i64 tokens, float scale, int window,
                          float cap) {
  auto& shared = aligned_shared<Shared>();
  static_assert(sizeof(shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) {
    shared.queries.init(8);
    shared.keys.init(8);
    shared.values.init(8);
  }
  publish_mbarriers();
  wait_for_previous_kernel();
  admit_next_kernel();
  const Order order(samples, sorted, batch, blocks, tokens, window);
  specialize_warps<40>([&] { produce(shared, order, q_map, k_map, v_map); },
                       [&](int consumer) {
                         consume(shared, order, Scaling(scale, cap), y_map, log_sums, sinks,
                                 consumer);
                       });
}
