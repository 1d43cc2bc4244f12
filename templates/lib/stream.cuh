// Reading weights, which pass once and which no neighbouring kernel writes.
#pragma once

#include "lib/pack.cuh"

// 16 bytes, past the L1. The load stays where it is written: above a wait, or among its fellows.
template <typename T>
__forceinline__ Pack<T, 16 / sizeof(T)> stream_pack(const T* from) {
#if WF_SM >= 80
  uint4 words;
  asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(__cvta_generic_to_global(from))
               : "memory");
  return wf_bit_cast<Pack<T, 16 / sizeof(T)>>(words);
#else
  return load_pack<16 / sizeof(T)>(from);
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
