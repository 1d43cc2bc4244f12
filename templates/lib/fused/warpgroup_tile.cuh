// A tile of a matrix product with f32's accuracy, on Hopper's asynchronous tensor cores.
//
// Four warps take 64 rows. A goes from global memory straight into their registers. B is split into
// its TF32 parts once for the block, and lies in shared memory as 8 x 4 matrices of 128 bytes.
#pragma once

#include "operands.cuh"

namespace warpgroup {

constexpr int kMatrixWords = 8 * 4;
// The matrices of the same 8 rows are neighbours, and cover a slice of this many terms.
constexpr int kDepth = 32;

// Lane 4 * g + t has rows g and g + 8 of its warp's 16, in columns 2t and 2t + 1 of every 8.
using Sums = f32[8][4];

// Starts a wgmma.m64n64k8, which adds to `sums` or else replaces them. Lane 4 * g + t gives terms t
// and t + 4 of rows g and g + 8 of A. B's first two matrices are at `b + offset`.
__forceinline__ void start_product(Sums& sums, const f32* upper, const f32* lower, const f32* b,
                                   int offset, bool adds) {
#if WF_SM == 90
  // In units of 16 bytes: the address, the step along the terms, and the step to the next 8 rows.
  const u32 start = u32(__cvta_generic_to_shared(b)) / 16 + offset / 4 + (kMatrixWords / 4 << 16);
  const unsigned long long descriptor = start | 8ull * kDepth / 4 << 32;
#define WF_FOUR(j) "+f"(sums[j][0]), "+f"(sums[j][1]), "+f"(sums[j][2]), "+f"(sums[j][3])
  asm volatile(
      "{ .reg .pred adds; setp.ne.b32 adds, %37, 0;"
      "wgmma.mma_async.sync.aligned.m64n64k8.f32.tf32.tf32 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, "
      "{%32, %33, %34, %35}, %36, adds, 1, 1; }"
      : WF_FOUR(0), WF_FOUR(1), WF_FOUR(2), WF_FOUR(3), WF_FOUR(4), WF_FOUR(5), WF_FOUR(6),
        WF_FOUR(7)
      : "r"(__float_as_uint(upper[0])), "r"(__float_as_uint(lower[0])),
        "r"(__float_as_uint(upper[1])), "r"(__float_as_uint(lower[1])), "l"(descriptor),
        "r"(int(adds)));
#undef WF_FOUR
#else
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  if (!adds) memset(sums, 0, sizeof(sums));
  for (int part = 0; part < 4; ++part) {
    const float2 as[] = {tf32_pair_of(upper, 4 * g + part), tf32_pair_of(lower, 4 * g + part)};
    for (int i = 0; i < 32; ++i) {
      const f32* own = b + offset + i / 4 * 8 * kDepth + (2 * t + i % 2) * 4 + part;
      const float2 a = as[i / 2 % 2];
      sums[i / 4][i % 4] += a.x * cut_to_tf32(own[0]) + a.y * cut_to_tf32(own[kMatrixWords]);
    }
  }
#endif
}

// In emulation a product is over at once, and nothing needs ordering.
#if WF_SM == 90
#define WF_ORDER(instruction, ...) asm volatile(instruction : __VA_ARGS__ : : "memory")
#else
#define WF_ORDER(...)
#endif

__forceinline__ void open_batch() { WF_ORDER("wgmma.fence.sync.aligned;"); }
__forceinline__ void close_batch() { WF_ORDER("wgmma.commit_group.sync.aligned;"); }

// Keeps the compiler from moving work on these registers across this point.
__forceinline__ void pin(f32 (&registers)[4]) {
  WF_UNROLL
  for (int i = 0; i < 4; ++i) WF_ORDER("", "+f"(registers[i]));
}

// Waits for the batch that writes `sums`: the last, or else the one before it.
__forceinline__ void wait_for(Sums& sums, bool is_last) {
  if (is_last) {
    WF_ORDER("wgmma.wait_group.sync.aligned 0;");
  } else {
    WF_ORDER("wgmma.wait_group.sync.aligned 1;");
  }
  WF_UNROLL
  for (auto& four : sums) pin(four);
}

// Tensor cores see a thread's stores to shared memory only after this, and then a barrier.
__forceinline__ void fence_stores() { WF_ORDER("fence.proxy.async.shared::cta;"); }

#undef WF_ORDER

}  // namespace warpgroup

// TILE x TILE results, by 2 * TILE threads. TILE is 64 or 128.
template <int TILE, typename Index>
class WarpgroupTile {
  static constexpr int kDepth = warpgroup::kDepth, kMatrixWords = warpgroup::kMatrixWords;
  static constexpr int kStrips = TILE / 64;  // Of 64 columns, which one instruction covers.
  // A buffer has B's high parts and then its low parts. A warp may fill the next while others still
  // read the last, so there are three.
  static constexpr int kPartWords = TILE * kDepth, kBuffers = 3;

  using Parts = Tf32Parts<false>;
  using Sums = warpgroup::Sums;

  static __forceinline__ int own_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }

  // A thread's share of either operand's slice: terms 4t to 4t + 3 of each half, in two rows.
  // The instruction takes them for others, but a sum has no order as long as A and B agree.
  struct Share {
    Lanes<f32, 4> of[2][2];  // By half, and by row.

    // Rows past the end repeat the last, and their results are dropped.
    template <typename Source>
    __forceinline__ void fetch(const Source& source, Index batch, Index row, Index term,
                               Index terms) {
      // So do slices past the end: under a condition, the loads would be issued much later.
      term = min(term, (terms - 1) / kDepth * kDepth);
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Index own = min(row + own_row() + i / 2 * 8, source.rows - 1);
        const Index first = term + i % 2 * 16 + Index(threadIdx.x) % 4 * 4;
        const auto exists = [&](int lane) { return terms % kDepth == 0 || first + lane < terms; };
        if constexpr (Source::kByRows && Source::kVec == 4) {
          of[i % 2][i / 2] = exists(0) ? read<4>(source.at(batch, own, first)) : 0.f;
        } else {
          of[i % 2][i / 2] = by_lane<4>([&](int lane) {
            return exists(lane) ? read(source.at(batch, own, first + lane)) : 0.f;
          });
        }
      }
    }

    __forceinline__ void split(Parts (&parts)[2][2]) const {
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        Parts& own = parts[i % 2][i / 2] = of[i % 2][i / 2];
        warpgroup::pin(own.high);
        warpgroup::pin(own.low);
      }
    }

    // Each of a warp's stores is one whole matrix.
    __forceinline__ void put(f32* buffer) const {
      f32* own = buffer + threadIdx.x / 32 * 16 * kDepth + threadIdx.x % 32;
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Parts parts = of[i % 2][i / 2];
        WF_UNROLL
        for (int lane = 0; lane < 4; ++lane) {
          own[(4 * i + lane) * kMatrixWords] = parts.high[lane];
          own[(4 * i + lane) * kMatrixWords + kPartWords] = parts.low[lane];
        }
      }
    }
  };

  // Tensor cores round their sums towards zero. So those cover one slice only, small terms first.
  static __forceinline__ void start_strip(Sums& recent, const Parts (&a)[2][2], const f32* b) {
    warpgroup::open_batch();
    WF_UNROLL
    for (int step = 0; step < 12; ++step) {
      const bool low_a = step / 4 == 0, low_b = step / 4 == 1;
      const auto terms_of = [&](const Parts& own) {
        return (low_a ? own.low : own.high) + step % 2 * 2;
      };
      const Parts* half = a[step % 4 / 2];
      warpgroup::start_product(recent, terms_of(half[0]), terms_of(half[1]), b,
                               low_b * kPartWords + step % 4 * 2 * kMatrixWords, step > 0);
    }
    warpgroup::close_batch();
  }

  static __forceinline__ void add_strip(Sums& sums, Sums& recent, bool is_last) {
    warpgroup::wait_for(recent, is_last);
    WF_UNROLL
    for (int i = 0; i < 32; ++i) sums[i / 4][i % 4] += recent[i / 4][i % 4];
  }

 public:
  template <typename A, typename B>
  static __forceinline__ void multiply(const A& a, const B& b, Index batch, Index row, Index column,
                                       Index terms, f32* shared) {
    Share next_a, next_b;
    next_b.fetch(b, batch, column, 0, terms);
    next_a.fetch(a, batch, row, 0, terms);
    next_b.put(shared);
    next_b.fetch(b, batch, column, kDepth, terms);
    warpgroup::fence_stores();
    __syncthreads();

    Sums sums[kStrips] = {}, recent[kStrips] = {};
    const auto buffer = [&](Index term) {
      return shared + term / kDepth % kBuffers * 2 * kPartWords;
    };
#if WF_SM
#pragma unroll 1
#endif
    for (Index term = 0; term < terms; term += kDepth) {
      Parts parts[2][2];
      next_a.split(parts);
      next_a.fetch(a, batch, row, term + kDepth, terms);
      next_b.put(buffer(term + kDepth));
      next_b.fetch(b, batch, column, term + 2 * kDepth, terms);
      start_strip(recent[0], parts, buffer(term));
      warpgroup::fence_stores();
      __syncthreads();
      if constexpr (kStrips > 1) start_strip(recent[1], parts, buffer(term) + 64 * kDepth);
      add_strip(sums[0], recent[0], kStrips == 1);
      if constexpr (kStrips > 1) add_strip(sums[1], recent[1], true);
    }

    __syncthreads();
    f32* results = shared + own_row() * kResultPitch<TILE> + threadIdx.x % 4 * 2;
    WF_UNROLL
    for (int j = 0; j < TILE / 8; ++j) {
      WF_UNROLL
      for (int i = 0; i < 2; ++i) {
        write<2>(results + 8 * i * kResultPitch<TILE> + 8 * j,
                 by_lane<2>([&](int lane) { return sums[j / 8][j % 8][2 * i + lane]; }));
      }
    }
    __syncthreads();
  }
};
