// The order in which a persistent grid takes the blocks of resident tokens: the longest first.
#pragma once

#include "attention/mask.cuh"

// A block of BLOCK resident tokens, and all the tokens that they meet.
struct alignas(16) Block {
  int first;
  int zero;  // In place of padding, which would reach memory with no defined value.
  Range partners;
};

template <int BLOCK>
__forceinline__ Block block_at(int first, const auto& mask, auto sample_of) {
  const int last = min(first + BLOCK, mask.tokens) - 1;
  return {first,
          0,
          {mask.partners(first, sample_of(first)).begin, mask.partners(last, sample_of(last)).end}};
}

// For a packed row, by BLOCK threads for each block: notes its tokens' samples, and its own place.
template <Resident RESIDENT, int BLOCK>
__global__ void sort_blocks(const int* offsets, int* samples, int* sorted, i64 bounds, i64 tokens,
                            int window) {
  wait_for_previous_kernel();
  admit_next_kernel();
  const Mask<RESIDENT> mask{nullptr, int(tokens), window};
  const auto sample_of = [&](int token) {
    return find_sample(token, offsets, bounds, mask.tokens);
  };
  const auto length = [](Block block) { return block.partners.end - block.partners.begin; };
  const int token = blockIdx.x * BLOCK + threadIdx.x;
  if (token < mask.tokens) reinterpret_cast<Range*>(samples)[token] = sample_of(token);

  const Block own = block_at<BLOCK>(blockIdx.x * BLOCK, mask, sample_of);
  int rank = 0;
  for (u32 others = 0; others < gridDim.x; others += BLOCK) {
    const u32 other = others + threadIdx.x;
    const int lead = other < gridDim.x
                         ? length(block_at<BLOCK>(other * BLOCK, mask, sample_of)) - length(own)
                         : -1;
    rank += __syncthreads_count(lead > 0 || (lead == 0 && other < blockIdx.x));
  }
  if (threadIdx.x == 0) reinterpret_cast<Block*>(sorted)[rank] = own;
}

struct Work : Block {
  int batch, head;
};

// The grid takes every other round backwards, which evens out its blocks' totals without an atomic
// counter. Rows of the batch go together in sections: enough for that, but few enough for the L2.
template <Resident RESIDENT, int BLOCK, int HEAD_COUNT>
struct Schedule {
  static constexpr u32 kSectionRounds = 8;

  Mask<RESIDENT> mask;
  const Block* sorted;  // If the row is packed.
  u32 batch, blocks, section_rows;

  // `samples` and `sorted` are what sort_blocks has written.
  __forceinline__ Schedule(const int* samples, const int* sorted, u32 batch, u32 blocks, int tokens,
                           int window)
      : mask{reinterpret_cast<const Range*>(samples), tokens, window},
        sorted(reinterpret_cast<const Block*>(sorted)),
        batch(batch),
        blocks(blocks),
        section_rows((kSectionRounds * gridDim.x - 1) / (blocks * HEAD_COUNT) + 1) {}

  __forceinline__ bool has(int round) const { return index(round) < batch * blocks * HEAD_COUNT; }

  __forceinline__ Work operator[](int round) const {
    const u32 top = index(round) / HEAD_COUNT / (section_rows * blocks) * section_rows;
    const u32 within = index(round) / HEAD_COUNT - top * blocks;
    const u32 rows = min(batch - top, section_rows), rank = within / rows;
    const u32 row = top + within - rank * rows;
    const int first = (RESIDENT == kQueries ? blocks - 1 - rank : rank) * BLOCK;
    const auto whole_row = [&](int) { return Range{0, mask.tokens}; };
    return {HAS_OFFSETS ? sorted[rank] : block_at<BLOCK>(first, mask, whole_row), int(row),
            int(index(round) % HEAD_COUNT)};
  }

  __forceinline__ u32 index(int round) const {
    return round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
  }
};
