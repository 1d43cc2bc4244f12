// As matvec.cu without its norm, for up to SAMPLES rows of x, on Hopper.
//
// The operands swap places: a tile of the weights is wgmma's 64 rows, and the batch its columns. The
// blocks of a cluster split K, and sum their parts through each other's shared memory. A block takes
// BATCH of the samples.
#pragma warpfit option  SAMPLES = 32
#pragma warpfit in      x[batch, COLS]: Elem strided
#pragma warpfit in      weight[ROWS, COLS]: Elem
#pragma warpfit in      weight2[ROWS2, COLS]: Elem optional
#pragma warpfit in      weight3[ROWS3, COLS]: Elem optional
#pragma warpfit option  GATED = 0
#pragma warpfit option  FUNCTION = 0
#pragma warpfit out     y[batch, (ROWS + ROWS2 + ROWS3) / (GATED ? 2 : 1)]: Elem
#pragma warpfit in      residual[batch, (ROWS + ROWS2 + ROWS3) / (GATED ? 2 : 1)]: Elem optional
#pragma warpfit in      bias[ROWS]: Elem optional
#pragma warpfit in      bias2[ROWS2]: Elem optional
#pragma warpfit in      bias3[ROWS3]: Elem optional
#pragma warpfit in      b[ROWS, RANK]: Factor optional
#pragma warpfit in      b2[ROWS2, RANK2]: Factor optional
#pragma warpfit in      b3[ROWS3, RANK3]: Factor optional
#pragma warpfit in      s[batch, RANK + RANK2 + RANK3]: f32 optional
#pragma warpfit type    Elem = bf16, f16
#pragma warpfit type    Factor = f32, f16, bf16
#pragma warpfit let     RANKS = RANK + RANK2 + RANK3
#pragma warpfit let     WIDTH = (ROWS + ROWS2 + ROWS3) / (GATED ? 2 : 1)
#pragma warpfit require SM == 90 "wgmma is Hopper's alone"
#pragma warpfit require HAS_S == (RANKS > 0) "an adapter needs both s and its b"
#pragma warpfit require SAMPLES % 32 == 0 && SAMPLES > 0 && SAMPLES <= 128 && batch <= SAMPLES
#pragma warpfit require COLS > 0 && ROWS > 0 && ROWS % 8 == 0 && ROWS2 % 8 == 0 && ROWS3 % 8 == 0
#pragma warpfit require FUNCTION >= 0 && FUNCTION <= 2 && aligned(4, y, residual)
#pragma warpfit require !GATED || (ROWS3 == 0 && (ROWS2 == 0 || ROWS2 == ROWS)) \
                        "a gate needs two equal halves"

// A small weight is better read again from the L2 than split along K into a few steps each.
#pragma warpfit tune    BATCH = (ROWS + ROWS2 + ROWS3) * COLS <= 2097152 ? 32 : SAMPLES, SAMPLES
#pragma warpfit let     COPIES = SAMPLES / BATCH
// Every block reads its part of x from the L2, so a larger batch takes taller tiles.
#pragma warpfit tune    TILE = BATCH > 64 ? 128 : 64, 128, 64
#pragma warpfit let     BOX = GATED ? TILE / 2 : TILE
#pragma warpfit let     TILES = GATED ? ceil_div(WIDTH, BOX) : \
                                ceil_div(ROWS, BOX) + ceil_div(ROWS2, BOX) + ceil_div(ROWS3, BOX)
#pragma warpfit let     STEPS = ceil_div(COLS, 64)
// Blocks that all run at once share the bandwidth evenly. If a few would be left over for a second
// wave, many waves of deep blocks do better.
#pragma warpfit let     IS_UNEVEN = TILES > (TILE > 64 ? 264 : 396) && TILES < 1024
#pragma warpfit let     FILLING = TILE > 64 && TILES > 33 ? 132 / TILES : min(264 / TILES, TILE / 16)
#pragma warpfit tune    SPLITS = clamp(IS_UNEVEN ? 2 : COPIES > 1 ? 132 / COPIES / TILES : FILLING, 1, STEPS), clamp(132 / TILES, 1, 8), 2
#pragma warpfit require SPLITS <= STEPS
#pragma warpfit let     BLOCKS = TILES * SPLITS * COPIES
#pragma warpfit let     STAGE_BYTES = (TILE + BATCH) * 64 * 2
#pragma warpfit tune    KIB = IS_UNEVEN || BLOCKS <= 132 ? 200 : BLOCKS > 264 && TILE == 64 ? 72 : 108, \
                              108, 72, 200
#pragma warpfit let     STAGES = KIB * 1024 / STAGE_BYTES
#pragma warpfit require STAGES >= 3
#pragma warpfit let     SHARED_BYTES = max(STAGES * STAGE_BYTES, BATCH * (TILE + 4) * 4) + 1024
#pragma warpfit launch  grid(TILES * SPLITS, ceil_div(batch, BATCH)) block(2 * TILE + 32) \
                        cluster(SPLITS) shared(SHARED_BYTES) dependent

#pragma warpfit tma     x_map = x box(BATCH, 64) swizzled
#pragma warpfit tma     map = weight box(BOX, 64) swizzled
#pragma warpfit tma     map2 = weight2 box(BOX, 64) swizzled
#pragma warpfit tma     map3 = weight3 box(BOX, 64) swizzled

#include "decode/epilogue.cuh"
#include "lib/mma.cuh"
#include "lib/pipeline.cuh"
#include "lib/wgmma.cuh"

constexpr int kConsumers = 2 * TILE, kBoxes = TILE / BOX, kLastSteps = 5;
using WeightMap = TensorMap<Elem, 128, BOX, 64>;

struct Stage {
  SharedTile<Elem, TILE, 64> weights;
  SharedTile<Elem, BATCH, 64> x;
};

struct Shared {
  union {
    Stage stages[STAGES];
    float sums[BATCH][TILE + 4];  // The padding spreads a fragment over all banks.
  };
  Pipeline<STAGES> pipeline;
};

// BOX rows of one weight. A gated tile has two, so that a gate meets what it multiplies.
struct Box {
  int place, first, count;  // Which weight, and which of its rows.
  int column;               // Where its results start in y.

  static __forceinline__ Box of(int tile, int half) {
    if (GATED) {
      const int column = tile * BOX;
      return {ROWS2 ? half : 0, ROWS2 ? column : half * WIDTH + column, WIDTH - column, column};
    }
    constexpr int kSecond = (ROWS + BOX - 1) / BOX, kThird = kSecond + (ROWS2 + BOX - 1) / BOX;
    const int place = (tile >= kSecond) + (tile >= kThird);
    const int first = (tile - one_of(place, 0, kSecond, kThird)) * BOX;
    return {place, first, one_of(place, ROWS, ROWS2, ROWS3) - first,
            first + one_of(place, 0, ROWS, ROWS + ROWS2)};
  }
};

__forceinline__ int first_sample() { return COPIES > 1 ? blockIdx.y * BATCH : 0; }

struct Share {
  int tile, first_step, steps;

  __forceinline__ Share()
      : tile(blockIdx.x / SPLITS),
        first_step(blockIdx.x % SPLITS * STEPS / SPLITS),
        steps((blockIdx.x % SPLITS + 1) * STEPS / SPLITS - first_step) {}
};

// The first lap's weights are on their way before the previous kernel has ended.
__forceinline__ void produce(Shared& shared, Share share, const auto& x_map, auto map_of) {
  const auto load_weights = [&](int step, Slot<STAGES> slot) {
    Mbarrier& loaded = shared.pipeline.acquire(slot, sizeof(Stage));
    WF_UNROLL
    for (int half = 0; half < kBoxes; ++half) {
      const Box box = Box::of(share.tile, half);
      load_box(shared.stages[slot.stage].weights.at(half * BOX, 0), *map_of(box.place),
               {box.first, (share.first_step + step) * 64}, loaded);
    }
  };

  for (int step = 0; step < min(share.steps, STAGES); ++step) load_weights(step, {step});
  wait_for_previous_kernel();
  Slot<STAGES> slot;
#pragma unroll 1
  for (int step = 0; step < share.steps; ++step, slot.advance()) {
    if (step >= STAGES) load_weights(step, slot);
    // The next kernel's first loads then fill the pause between the two.
    if (step + kLastSteps >= share.steps) admit_next_kernel();
    load_tile(shared.stages[slot.stage].x, x_map, {first_sample(), (share.first_step + step) * 64},
              shared.pipeline.barrier(slot));
  }
}

// A lane's part of 16 columns of a factor's row, with zeros past its rank.
__forceinline__ Floats<4> four_of(const auto* row, int first, int rank) {
  Floats<4> values;
  WF_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int col = first + threadIdx.x % 4 * 4 + i;
    values[i] = col < rank ? float(row[col]) : 0;
  }
  return values;
}

// Each value as the sum of two, so that an adapter in float32 loses nothing that would show.
__forceinline__ Pack<Elem, 4> piece_of(const Floats<4>& values, bool is_low) {
  return narrow<Elem>(is_low ? values - rounded<Elem>(values) : values);
}

// Adds B S^T for a warp's 16 rows. The sums of mma lie in the lanes as those of wgmma do.
__forceinline__ void add_low_rank_term(Accumulator<BATCH>& sums, Box box, int first_row,
                                       const Factor* b, const f32* s, int batch) {
  constexpr int kTogether = BATCH % 64 == 0 ? 8 : 4;
  const int rank = one_of(box.place, RANK, RANK2, RANK3), g = fragment_row(0);
  const auto row_of_b = [&](int row) {
    return b + i64{box.first + min(row, box.count - 1)} * rank;
  };
  s += one_of(box.place, 0, RANK, RANK + RANK2);
  for (int first = 0; first < rank; first += 16) {
    const Floats<4> upper = four_of(row_of_b(first_row + g), first, rank);
    const Floats<4> lower = four_of(row_of_b(first_row + g + 8), first, rank);
    WF_UNROLL
    for (int start = 0; start < BATCH / 8; start += kTogether) {
      Floats<4> samples[kTogether];
      WF_UNROLL
      for (int i = 0; i < kTogether; ++i) {
        samples[i] =
            four_of(s + min(first_sample() + 8 * (start + i) + g, batch - 1) * RANKS, first, rank);
      }
      __syncwarp();  // Or the compiler puts most of the loads off until their first use.
      WF_UNROLL
      for (int i = 0; i < 3 * kTogether; ++i) {
        const int tile = start + i / 3;
        const auto top = piece_of(upper, i % 3 == 1), bottom = piece_of(lower, i % 3 == 1);
        const u32 left[] = {top.words[0], bottom.words[0], top.words[1], bottom.words[1]};
        multiply_fragments<Elem>(sums[tile / 2].values + tile % 2 * 4, left,
                                 piece_of(samples[i / 3], i % 3 == 2).words);
      }
    }
  }
}

__forceinline__ void consume(Shared& shared, Share share, Accumulator<BATCH>& sums, int slab) {
  Slot<STAGES> slot;
#pragma unroll 1
  for (int step = 0; step < share.steps; ++step, slot.advance()) {
    const Stage& stage = shared.stages[slot.stage];
    shared.pipeline.wait(slot);
    wgmma_fence(sums);
    wgmma(sums, operand<kKMajor>(stage.weights, 64 * slab), operand<kKMajor>(stage.x), true);
    wgmma_commit();
    wgmma_wait(sums);  // The memory is the limit, so a stage is better freed than overlapped.
    shared.pipeline.release(slot);
  }
}

// A thread takes four neighbours in y, for every few samples of its block's share.
__forceinline__ void finish(Shared& shared, int tile, auto bias_of, const Elem* residual, Elem* y,
                            int batch) {
  constexpr int kAcross = BOX / 4, kDown = kConsumers / kAcross;
  const int row = threadIdx.x % kAcross * 4, count = min(batch - first_sample(), int(BATCH));
  if (row >= Box::of(tile, 0).count) return;
  Floats<4> biases[kBoxes];
  for (int half = 0; half < kBoxes; ++half) {
    const Box box = Box::of(tile, half);
    const Elem* bias = bias_of(box.place);
    for (int i = 0; i < 4; ++i) biases[half][i] = bias ? float(bias[box.first + row + i]) : 0;
  }
#pragma unroll 4
  for (int sample = threadIdx.x / kAcross * SPLITS + blockIdx.x % SPLITS; sample < count;
       sample += kDown * SPLITS) {
    const i64 at = i64{first_sample() + sample} * WIDTH + Box::of(tile, 0).column + row;
    const Floats<4> added = HAS_RESIDUAL ? load<4>(residual + at) : Floats<4>(0);
    Floats<4> totals[kBoxes];
    WF_UNROLL
    for (int half = 0; half < kBoxes; ++half) {
      float* own = &shared.sums[sample][half * BOX + row];
      totals[half] = biases[half];
      WF_UNROLL
      for (int rank = 0; rank < SPLITS; ++rank) {
        totals[half] += load<4>(SPLITS > 1 ? in_block(rank, own) : own);
      }
    }
    store(y + at, gated(totals[0], totals[kBoxes - 1]) + added);
  }
}

__forceinline__ void sync_splits() { SPLITS > 1 ? cluster_sync() : __syncthreads(); }

__global__ void skinny_gemm(const auto& x_map, const WeightMap& map, const WeightMap& map2,
                            const WeightMap& map3, Elem* y, const Elem* residual, const Elem* bias,
                            const Elem* bias2, const Elem* bias3, const Factor* b, const Factor* b2,
                            const Factor* b3, const f32* s, int batch) {
  Shared& shared = aligned_shared<Shared>();
  static_assert(sizeof(Shared) <= SHARED_BYTES);
  if (threadIdx.x == 0) shared.pipeline.init(kConsumers / 32);
  publish_mbarriers();
  const Share share;
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  const bool is_consumer = warp < kConsumers / 32;

  if (is_consumer) {
    Accumulator<BATCH> sums;
    for (auto& fragment : sums) fragment = 0;
    wait_for_previous_kernel();
    if (HAS_S && blockIdx.x % SPLITS == 0) {
      const Box box = Box::of(share.tile, warp * 16 / BOX);
      add_low_rank_term(sums, box, warp * 16 % BOX, one_of(box.place, b, b2, b3), s, batch);
    }
    consume(shared, share, sums, warp / 4);
    NamedBarrier<kConsumers>{1}.sync();  // The sums take the stages' place.
    WF_UNROLL
    for (int i = 0; i < BATCH / 2; ++i) {
      shared.sums[i / 8 * 16 + fragment_col(i % 8)][warp * 16 + fragment_row(i % 8)] =
          sums[i / 8][i % 8];
    }
  } else if (is_elected()) {
    produce(shared, share, x_map, [&](int place) { return one_of(place, &map, &map2, &map3); });
  }
  __syncwarp();
  sync_splits();
  if (is_consumer) {
    const auto bias_of = [&](int place) { return one_of(place, bias, bias2, bias3); };
    finish(shared, share.tile, bias_of, residual, y, batch);
  }
  __syncwarp();
  if (SPLITS > 1) cluster_sync();  // A block's shared memory ends with it.
}
