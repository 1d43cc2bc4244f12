// Elements as they lie in memory, moved in accesses of up to 16 bytes.
#pragma once

#include "lib/floats.cuh"

template <typename A, typename B>
constexpr bool kSame = false;
template <typename T>
constexpr bool kSame<T, T> = true;

template <bool CONDITION, typename Then, typename Else>
struct Choice {
  using Type = Then;
};
template <typename Then, typename Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
template <bool CONDITION, typename Then, typename Else>
using Select = typename Choice<CONDITION, Then, Else>::Type;

// Before 12.9, NVRTC's builtin takes a type that has not been instantiated yet for one of size 0.
template <typename To, typename From>
__forceinline__ To wf_bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  return __builtin_bit_cast(To, from);
}

// The dtype that PyTorch gives to arithmetic on an A and a B.
template <typename A, typename B>
using Promoted = Select<kSame<A, B>, A, f32>;

// N elements of f32, f16 or bf16. Halves stay in pairs, since each would take a register of its
// own.
template <typename T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack {
  static constexpr bool kPaired = sizeof(T) == 2 && N > 1;
  static constexpr int kWords = kPaired ? N / 2 : N;

  Select<kPaired, u32, T> words[kWords];
};

template <typename T>
__forceinline__ u32 join_pair(float low, float high) {
#if WF_SM >= 80
  u32 pair;
  if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
#else
  return u32{T(high).bits} << 16 | T(low).bits;
#endif
}

template <typename T>
__forceinline__ float half_of_pair(u32 pair, bool high) {
  if constexpr (kSame<T, bf16>) return __uint_as_float(high ? pair & 0xffff0000 : pair << 16);
  T half;
  half.bits = high ? pair >> 16 : pair;
  return half;
}

template <typename T, int N>
__forceinline__ Floats<N> widen(const Pack<T, N>& pack) {
  Floats<N> result;
  WF_UNROLL
  for (int i = 0; i < N; ++i) {
    if constexpr (Pack<T, N>::kPaired) {
      result[i] = half_of_pair<T>(pack.words[i / 2], i % 2);
    } else {
      result[i] = pack.words[i];
    }
  }
  return result;
}

template <typename T, int N>
__forceinline__ Pack<T, N> narrow(const Floats<N>& values) {
  Pack<T, N> pack;
  WF_UNROLL
  for (int i = 0; i < Pack<T, N>::kWords; ++i) {
    if constexpr (Pack<T, N>::kPaired) {
      pack.words[i] = join_pair<T>(values[2 * i], values[2 * i + 1]);
    } else {
      pack.words[i] = T(values[i]);
    }
  }
  return pack;
}

// The values that a tensor of T would hold.
template <typename T, int N>
__forceinline__ Floats<N> rounded(const Floats<N>& values) {
  return widen(narrow<T>(values));
}

// The compiler may split the copy of a struct, but keeps one of its own vector types whole.
template <int BYTES>
struct Accesses {
  using Access =
      Select<(BYTES >= 16), uint4, Select<BYTES == 8, uint2, Select<BYTES == 4, u32, u16>>>;
  Access each[BYTES / sizeof(Access)];
};

template <int N, typename T>
__forceinline__ Pack<T, N> load_pack(const T* from) {
#if WF_SM
  return wf_bit_cast<Pack<T, N>>(*reinterpret_cast<const Accesses<sizeof(T) * N>*>(from));
#else
  Pack<T, N> pack;
  wf_host_check_alignment(from, alignof(Pack<T, N>));
  __builtin_memcpy(&pack, static_cast<const void*>(from), sizeof(pack));
  return pack;
#endif
}

// For data that is not wanted again, which the caches then give up first.
template <int N, typename T>
__forceinline__ Pack<T, N> load_pack_once(const T* from) {
#if WF_SM
  using Access = typename Accesses<sizeof(T) * N>::Access;
  Accesses<sizeof(T) * N> loaded;
  WF_UNROLL
  for (int i = 0; i < sizeof(loaded) / sizeof(Access); ++i) {
    loaded.each[i] = __ldcs(reinterpret_cast<const Access*>(from) + i);
  }
  return wf_bit_cast<Pack<T, N>>(loaded);
#else
  return load_pack<N>(from);
#endif
}

template <int N, typename T>
__forceinline__ void store_pack(T* to, const Pack<T, N>& pack) {
#if WF_SM
  *reinterpret_cast<Accesses<sizeof(pack)>*>(to) = wf_bit_cast<Accesses<sizeof(pack)>>(pack);
#else
  wf_host_check_alignment(to, alignof(Pack<T, N>));
  __builtin_memcpy(static_cast<void*>(to), &pack, sizeof(pack));
#endif
}

template <int N, typename T>
__forceinline__ Floats<N> load(const T* from) {
  return widen(load_pack<N>(from));
}

template <int N, typename T>
__forceinline__ void store(T* to, const Floats<N>& values) {
  store_pack(to, narrow<T>(values));
}

// Starts a line on its way to the L2, which takes no register and makes no thread wait.
inline void prefetch(const void* address) {
#if WF_SM
  asm volatile("prefetch.global.L2 [%0];" : : "l"(__cvta_generic_to_global(address)));
#endif
}
