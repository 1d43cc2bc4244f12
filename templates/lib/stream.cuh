// Reading weights, which pass once and which no neighbouring kernel writes.
#pragma once

#include "lib/pack.cuh"

// 16 or 8 bytes, past the L1. The load stays where it is written: above a wait, or among its
// fellows.
template <int N = 8, typename T>
__forceinline__ Pack<T, N> stream_pack(const T* from) {
#if WF_SM >= 80
  Accesses<sizeof(T) * N> loaded;
  auto& words = loaded.each[0];
  if constexpr (sizeof(loaded) == 16) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
                 : "l"(__cvta_generic_to_global(from))
                 : "memory");
  } else {
    static_assert(sizeof(loaded) == 8);
    asm volatile("ld.global.L1::no_allocate.L2::128B.v2.u32 {%0, %1}, [%2];"
                 : "=r"(words.x), "=r"(words.y)
                 : "l"(__cvta_generic_to_global(from))
                 : "memory");
  }
  return wf_bit_cast<Pack<T, N>>(loaded);
#else
  return load_pack<N>(from);
#endif
}

// Starts `bytes` on their way to the L2, on sm_90 and later. Both arguments are multiples of 16.
inline void prefetch_span(const void* start, u32 bytes) {
#if WF_SM >= 90
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;"
               :
               : "l"(__cvta_generic_to_global(start)), "r"(bytes));
#elif defined(WF_EMULATION)
  wf_host_check_alignment(start, 16);
  assert(bytes > 0 && bytes % 16 == 0);
  static_cast<void>(static_cast<const volatile u8*>(start)[bytes - 1] + 0);
#endif
}
