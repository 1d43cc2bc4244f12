// The norm and the rotation of one head of a new token, by one warp.
#pragma once

#include "lib/reduce.cuh"

constexpr int kWarp = THREADS < 32 ? THREADS : 32;
constexpr int kTurned = HALF_TABLES ? 2 * ROTATED : ROTATED;

// What happens to a head on its way in. One warp does it.
struct Entrance {
  const Table *cos, *sin;
  float eps, offset;

  template <bool NORM, bool WEIGHTED, int TURNED>
  __forceinline__ void pass(const Elem* from, const Elem* weight, auto place) const {
    constexpr int kEach = (DIM + kWarp - 1) / kWarp;
    const auto weighted = [&](int col) {
      return float(from[col]) * (WEIGHTED ? weight[col] + offset : 1);
    };
    // The norm's scale commutes with the rotation, so that all loads can come before the reduction.
    float turned[kEach], squares = 0;
#if WF_SM
    WF_UNROLL
#endif
    for (int i = 0; i < kEach; ++i) {
      const int col = i * kWarp + threadIdx.x % kWarp;
      if (DIM % kWarp != 0 && col >= DIM) break;
      squares += float(from[col]) * float(from[col]);
      turned[i] = weighted(col);
      if (TURNED == DIM || col < TURNED) {
        const bool is_low = col < TURNED / 2;
        const int partner = is_low ? col + TURNED / 2 : col - TURNED / 2;
        const int angle = HALF_TABLES && !is_low ? partner : col;
        const float across = weighted(partner) * sin[angle];
        turned[i] = turned[i] * cos[angle] + (is_low ? -across : across);
      }
    }
    const float scale =
        NORM ? rsqrtf(sum_in_warp<kWarp>(Floats<1>(squares))[0] * (1.f / DIM) + eps) : 1;
    Elem* to = place();  // Only now, so that the loads above do not wait for the position.
#if WF_SM
    WF_UNROLL
#endif
    for (int i = 0; i < kEach; ++i) {
      const int col = i * kWarp + threadIdx.x % kWarp;
      if (DIM % kWarp == 0 || col < DIM) to[col] = Elem(turned[i] * scale);
    }
  }
};
