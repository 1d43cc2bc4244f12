// The norm and the rotation of one head of a new token, by one warp.
#pragma once

#include "lib/pack.cuh"
#include "lib/reduce.cuh"

constexpr int kWarp = THREADS < 32 ? THREADS : 32;

// What happens to a head on its way in. A lane takes RUN neighbouring columns at a time.
struct Entrance {
  const Table *cos, *sin;
  float eps, offset;

  template <bool NORM, bool WEIGHTED, int WIDTH_TURNED>
  __forceinline__ void pass(const Elem* from, const Elem* weight, auto place) const {
    constexpr int kStep = kWarp * RUN, kEach = (DIM + kStep - 1) / kStep, kHalf = WIDTH_TURNED / 2;
    const int first = threadIdx.x % kWarp * RUN;
    const auto factors = [&](int col) {
      return WEIGHTED ? load<RUN>(weight + col) + offset : Floats<RUN>(1);
    };
    // The norm's scale commutes with the rotation, so that all loads can come before the reduction.
    Floats<RUN> turned[kEach], squares = 0;
#if WF_SM
    WF_UNROLL
#endif
    for (int i = 0; i < kEach; ++i) {
      const int col = i * kStep + first;
      if (DIM % kStep != 0 && col >= DIM) break;
      const Floats<RUN> own = load<RUN>(from + col);
      squares += own * own;
      turned[i] = own * factors(col);
      if (WIDTH_TURNED == DIM || col < WIDTH_TURNED) {
        const bool is_low = col < kHalf;
        const int partner = is_low ? col + kHalf : col - kHalf;
        const int angle = HALF_TABLES && !is_low ? partner : col;
        const Floats<RUN> across = load<RUN>(from + partner) * factors(partner);
        turned[i] = turned[i] * load<RUN>(cos + angle) +
                    across * load<RUN>(sin + angle) * (is_low ? -1.f : 1.f);
      }
    }
    const float scale =
        NORM ? rsqrtf(sum_in_warp<kWarp>(Floats<1>(sum(squares)))[0] * (1.f / DIM) + eps) : 1;
    Elem* to = place();  // Only now, so that the loads above do not wait for the position.
#if WF_SM
    WF_UNROLL
#endif
    for (int i = 0; i < kEach; ++i) {
      const int col = i * kStep + first;
      if (DIM % kStep == 0 || col < DIM) store(to + col, turned[i] * scale);
    }
  }
};
