// Copies from global to shared memory that pass through no register. They are complete once their
// thread has waited for their group, and other threads see them after the next barrier.
#pragma once

#include "lib/pack.cuh"

// 16 bytes, or zeros unless `is_real`.
__forceinline__ void copy_async(void* to, const void* from, bool is_real = true) {
#if WF_SM >= 80
  asm volatile(
      "{ .reg .pred is_zeros; setp.eq.b32 is_zeros, %2, 0;"
      "cp.async.cg.shared.global [%0], [%1], 16, is_zeros; }"
      :
      : "r"(u32(__cvta_generic_to_shared(to))), "l"(__cvta_generic_to_global(from)),
        "r"(int(is_real))
      : "memory");
#else
  store_pack(static_cast<f16*>(to),
             is_real ? load_pack<8>(static_cast<const f16*>(from)) : Pack<f16, 8>{});
#endif
}

// A whole object, by THREADS threads of which this is number `thread`.
template <int THREADS, typename T>
__forceinline__ void copy_async(T& to, const T& from, int thread) {
  static_assert(alignof(T) == 16);
  constexpr int kPacks = sizeof(T) / 16;
  WF_UNROLL
  for (int first = 0; first < kPacks; first += THREADS) {
    if (const int i = first + thread; first + THREADS <= kPacks || i < kPacks) {
      copy_async(reinterpret_cast<uint4*>(&to) + i, reinterpret_cast<const uint4*>(&from) + i);
    }
  }
}

__forceinline__ void end_copy_group() {
#if WF_SM >= 80
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// For all of this thread's groups but the newest PENDING.
template <int PENDING = 0>
__forceinline__ void wait_for_copy_groups() {
#if WF_SM >= 80
  asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
#endif
}

__forceinline__ void wait_for_copies() {
  end_copy_group();
  wait_for_copy_groups();
}
