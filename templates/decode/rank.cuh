// A value and its place in a row, as one number that orders them.
#pragma once

using Rank = unsigned long long;

// Orders as the values do, with NaN above all, and then by the earlier place.
__forceinline__ Rank rank_of(float value, u32 place) {
  const u32 bits = value == 0 ? 0 : __float_as_uint(value);
  const u32 ordered = value != value ? ~0u : bits >> 31 ? ~bits : bits | 0x80000000;
  return Rank{ordered} << 32 | ~place;
}

__forceinline__ u32 place_of(Rank rank) { return ~u32(rank); }

__forceinline__ float value_of(Rank rank) {
  const u32 ordered = rank >> 32;
  return __uint_as_float(ordered >> 31 ? ordered & 0x7fffffff : ~ordered);
}

__forceinline__ Rank higher(Rank a, Rank b) { return a > b ? a : b; }

// Over a warp or a block of so many threads, all of which get the result.
template <int COUNT>
__forceinline__ Rank highest(Rank own) {
  for (int flip = (COUNT < 32 ? COUNT : 32) / 2; flip > 0; flip /= 2) {
    own = higher(own, __shfl_xor_sync(~0u, own, flip));
  }
  if constexpr (COUNT > 32) {
    __shared__ Rank of_warp[COUNT / 32];
    __syncthreads();  // The last call may still be reading.
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = own;
    __syncthreads();
    own = highest<32>(of_warp[threadIdx.x % 32 % (COUNT / 32)]);
  }
  return own;
}
