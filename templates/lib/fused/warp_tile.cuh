// A tile of a matrix product, in which each warp multiplies for itself. While a block works on one
// slice of its operands in shared memory, the next is on its way through registers to a second
// buffer.
#pragma once

#include "operands.cuh"

// TILE x TILE results, from slices of DEPTH terms.
template <Method METHOD, int TILE, int DEPTH, int THREADS, typename Index>
class WarpTile {
  // These pitches keep the banks apart for each method's loads.
  static constexpr int kPitch = METHOD == kFma ? DEPTH + 4 : DEPTH | 16;
  // Warps lie 2 down and kWarpsAcross across, each on kDown x kAcross fragments of 16 x 8.
  static constexpr int kWarpsAcross = THREADS / 64;
  static constexpr int kDown = TILE / 32, kAcross = TILE / kWarpsAcross / 8;

  using Four = Lanes<f32, 4>;
  using Parts = Tf32Parts<METHOD == kTf32>;
  using Sums = f32[kDown][kAcross][4];

  // A thread's share of one operand's slice.
  template <typename Source>
  struct Slice {
    static constexpr int kVec = Source::kVec, kPacks = TILE * DEPTH / kVec / THREADS;
    static constexpr int kPerRow = Source::kByRows ? DEPTH / kVec : DEPTH;
    static_assert(kPacks > 0);
    Lanes<f32, kVec> packs[kPacks];

    static __forceinline__ int row_of(int i) {
      return (i * THREADS + int(threadIdx.x)) / kPerRow * (Source::kByRows ? 1 : kVec);
    }
    static __forceinline__ int term_of(int i) {
      return (i * THREADS + int(threadIdx.x)) % kPerRow * (Source::kByRows ? kVec : 1);
    }

    // Rows past the end repeat the last, and their results are dropped.
    __forceinline__ void fetch(const Source& source, Index batch, Index row, Index term,
                               Index terms) {
      WF_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        const Index own_row = min(row + row_of(i), source.rows - (Source::kByRows ? 1 : kVec));
        packs[i] = 0.f;
        if (terms % DEPTH == 0 || term + term_of(i) < terms) {
          packs[i] = read<kVec>(source.at(batch, own_row, term + term_of(i)));
        }
      }
    }

    __forceinline__ void put(f32* shared) const {
      WF_UNROLL
      for (int i = 0; i < kPacks; ++i) {
        f32* to = shared + row_of(i) * kPitch + term_of(i);
        if constexpr (Source::kByRows) {
          write<kVec>(to, packs[i]);
        } else {
          scatter<kVec>(to, packs[i], [](int lane) { return lane * kPitch; });
        }
      }
    }
  };

 public:
  template <typename A, typename B>
  static __forceinline__ void multiply(const A& a, const B& b, Index batch, Index row, Index column,
                                       Index terms, f32* shared) {
    const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const int warp_row = warp / kWarpsAcross * kDown * 16;
    const int warp_column = warp % kWarpsAcross * kAcross * 8;
    Slice<A> next_a;
    Slice<B> next_b;
    next_a.fetch(a, batch, row, 0, terms);
    next_b.fetch(b, batch, column, 0, terms);
    Sums sums = {};
#if WF_SM
#pragma unroll 1
#endif
    for (Index term = 0; term < terms; term += DEPTH) {
      f32* as = shared + term / DEPTH % 2 * (2 * TILE * kPitch);
      f32* bs = as + TILE * kPitch;
      next_a.put(as);
      next_b.put(bs);
      __syncthreads();
      if (term + DEPTH < terms) {
        next_a.fetch(a, batch, row, term + DEPTH, terms);
        next_b.fetch(b, batch, column, term + DEPTH, terms);
      }
      as += (warp_row + g) * kPitch;
      WF_UNROLL
      for (int at = 0; at < DEPTH; at += METHOD == kFma ? 4 : 16) {
        if constexpr (METHOD == kFma) {
          add_by_fma(sums, as + at, bs + (warp_column + 2 * t) * kPitch + at);
        } else {
          add_by_tensor_cores(sums, as + at + 4 * t, bs + (warp_column + g) * kPitch + at + 4 * t);
        }
      }
    }

    __syncthreads();
    f32* results = shared + (warp_row + g) * kResultPitch<TILE> + warp_column + 2 * t;
    WF_UNROLL
    for (int i = 0; i < 2 * kDown; ++i) {
      WF_UNROLL
      for (int j = 0; j < kAcross; ++j) {
        write<2>(results + 8 * i * kResultPitch<TILE> + 8 * j,
                 by_lane<2>([&](int lane) { return sums[i / 2][j][i % 2 * 2 + lane]; }));
      }
    }
    __syncthreads();
  }

 private:
  static __forceinline__ Four four(const f32* rows, int row) {
    return read_shared<4>(rows + row * kPitch);
  }

  static __forceinline__ void add_by_fma(Sums& sums, const f32* as, const f32* bs) {
    Four b[2 * kAcross];
    WF_UNROLL
    for (int j = 0; j < 2 * kAcross; ++j) b[j] = four(bs, j / 2 * 8 + j % 2);
    WF_UNROLL
    for (int i = 0; i < 2 * kDown; ++i) {
      const Four a = four(as, 8 * i);
      WF_UNROLL
      for (int term = 0; term < 4; ++term) {
        WF_UNROLL
        for (int j = 0; j < 2 * kAcross; ++j) {
          sums[i / 2][j / 2][i % 2 * 2 + j % 2] += a.of[term] * b[j].of[term];
        }
      }
    }
  }

  // A lane takes four neighbouring terms, which is one load.
  static __forceinline__ void add_by_tensor_cores(Sums& sums, const f32* as, const f32* bs) {
    Parts b[kAcross];
    WF_UNROLL
    for (int j = 0; j < kAcross; ++j) b[j] = four(bs, 8 * j);
    WF_UNROLL
    for (int i = 0; i < kDown; ++i) {
      const Parts upper = four(as, 16 * i), lower = four(as, 16 * i + 8);
      // Tensor cores round their sums towards zero, which would build up over a long one.
      f32 recent[kAcross][4] = {};
      add_tf32_products<METHOD == kThreeTf32>(recent, upper, lower, b);
      WF_UNROLL
      for (int j = 0; j < 4 * kAcross; ++j) sums[i][j / 4][j % 4] += recent[j / 4][j % 4];
    }
  }
};
