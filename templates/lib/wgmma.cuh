// Hopper's asynchronous products of f16 or bf16. Four warps multiply 64 rows, 16 each.
//
// A batch goes: wgmma_fence, some calls of wgmma, wgmma_commit. Its registers may be used, and its
// tiles overwritten, after wgmma_wait.
#pragma once

#include "lib/shared_tile.cuh"

#if WF_SM
#include "lib/wgmma_shapes.cuh"
#else
struct wf_host_product {
  float* sums;
  const u32* a_registers;
  unsigned long long a, b;
  int columns;
  bool is_bf16, is_a_mn_major, is_b_mn_major, adds;
};
extern "C" {
void wf_host_wgmma(const wf_host_product& instruction);
void wf_host_wgmma_commit();
void wf_host_wgmma_wait(size_t pending);
}

template <typename T, bool IS_A_MN_MAJOR, bool IS_B_MN_MAJOR, int FRAGMENTS, typename A>
void wf_wgmma(Floats<8> (&sums)[FRAGMENTS], const A& a, unsigned long long b, bool adds) {
  wf_host_product product{sums[0].values, nullptr,       0,   b, 16 * FRAGMENTS, kSame<T, bf16>,
                          IS_A_MN_MAJOR,  IS_B_MN_MAJOR, adds};
  if constexpr (kSame<A, Pack<T, 8> >) {
    product.a_registers = a.words;
  } else {
    product.a = a;
  }
  wf_host_wgmma(product);
}
#endif

// A warp's 16 x N sums as fragments, from left to right. N is a multiple of 32.
template <int N>
using Accumulator = Floats<8>[N / 16];

// The axis of a product that runs along a tile's rows: the summed one, or the other.
enum Major { kKMajor, kMnMajor };

// The part of a tile that a product reads.
template <Major MAJOR, typename T, int ROWS, int COLS>
struct Operand {
  using Tile = SharedTile<T, ROWS, COLS>;
  static constexpr Major kMajor = MAJOR;
  static constexpr int kDepth = MAJOR == kKMajor ? COLS : ROWS;

  u32 start;  // In units of 16 bytes.

  static __forceinline__ constexpr u32 offset(u32 mn, u32 k) {
    return (MAJOR == kKMajor ? Tile::offset(mn, k) : Tile::offset(k, mn)) / 16;
  }

  // For the 16 terms from k on. It has the steps to the next panel and to the next eight rows.
  __forceinline__ unsigned long long descriptor(int k) const {
    constexpr u32 kToPanel = MAJOR == kKMajor ? 1 : ROWS * Tile::kSpan / 16;
    constexpr u32 kSwizzle = Tile::kSpan == 128 ? 1 : Tile::kSpan == 64 ? 2 : 3;
    constexpr unsigned long long kHigh = kSwizzle << 30 | 8 * Tile::kSpan / 16;
    return kHigh << 32 | (start + (offset(0, k) + (kToPanel << 16)));
  }
};

// From `first` on, along the axis that is not summed: a multiple of 8 rows, or of a panel's
// columns.
template <Major MAJOR, typename T, int ROWS, int COLS>
__forceinline__ auto operand(const SharedTile<T, ROWS, COLS>& tile, int first = 0) {
  using Result = Operand<MAJOR, T, ROWS, COLS>;
  // In a cluster, an address has its block's rank in the upper bits.
  return Result{(shared_address(&tile) & 0x3ffff) / 16 + Result::offset(first, 0)};
}

// Starts `sums = A * B`, or `sums += A * B`, over the whole depth of B. A is an operand too, or an
// array of fragments.
template <int FRAGMENTS, typename A, Major B_MAJOR, typename T, int ROWS, int COLS>
__forceinline__ void wgmma(Floats<8> (&sums)[FRAGMENTS], const A& a,
                           Operand<B_MAJOR, T, ROWS, COLS> b, bool adds) {
  WF_UNROLL
  for (int k = 0; k < b.kDepth; k += 16) {
    if constexpr (requires { A::kDepth; }) {
      static_assert(A::kDepth == b.kDepth);
      wf_wgmma<T, A::kMajor, B_MAJOR>(sums, a.descriptor(k), b.descriptor(k), adds || k > 0);
    } else {
      static_assert(kSame<A, Pack<T, 8>[b.kDepth / 16]>);
      wf_wgmma<T, false, B_MAJOR>(sums, a[k / 16], b.descriptor(k), adds || k > 0);
    }
  }
}

// Keeps the compiler from moving work on these registers across this point.
template <typename T>
__forceinline__ void pin(T& registers) {
#if WF_SM
  if constexpr (kSame<T, float>) {
    asm volatile("" : "+f"(registers) : : "memory");
  } else if constexpr (kSame<T, u32>) {
    asm volatile("" : "+r"(registers) : : "memory");
  } else if constexpr (requires { registers.values; }) {
    pin(registers.values);
  } else if constexpr (requires { registers.words; }) {
    pin(registers.words);
  } else {
    WF_UNROLL
    for (int i = 0; i < sizeof(registers) / sizeof(*registers); ++i) pin(registers[i]);
  }
#endif
}

// Opens a batch. Name the sums and fragments in it that other instructions have written.
__forceinline__ void wgmma_fence(auto&... registers) {
  (pin(registers), ...);
#if WF_SM
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#endif
}

__forceinline__ void wgmma_commit() {
#if WF_SM
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
#else
  wf_host_wgmma_commit();
#endif
}

// For all batches but the newest PENDING. Name the sums that are read next.
template <int PENDING = 0>
__forceinline__ void wgmma_wait(auto&... registers) {
#if WF_SM
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(PENDING) : "memory");
#else
  wf_host_wgmma_wait(PENDING);
#endif
  (pin(registers), ...);
}
