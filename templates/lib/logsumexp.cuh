// The denominator of a softmax in one pass, for results of type T.
#pragma once

#include "lib/math.cuh"
#include "lib/reduce.cuh"

// The sum of e^x over the values seen so far is `scaled` * e^`peak`.
template <typename T>
struct ExpSum {
  float peak = kLowest;
  float scaled = 0;

  template <int N>
  __forceinline__ void add(const Floats<N>& x) {
    const float higher = fmaxf(peak, largest(x));
    scaled = scaled * exp_for<T>(peak - higher) + sum(exp_for<T>(x - higher));
    peak = higher;
  }

  // Merges the team's sums, and returns the team's total of `rider`, which travels with them.
  template <int LANES, int CLUSTER = 1>
  __forceinline__ float merge(float rider = 0) {
    const auto state = [](float peak, float scaled, float rider) {
      Floats<3> values;
      values[0] = peak, values[1] = scaled, values[2] = rider;
      return values;
    };
    const auto merged = reduce<LANES, CLUSTER>(
        state(peak, scaled, rider), state(kLowest, 0, 0), [&](const auto& a, const auto& b) {
          const float higher = fmaxf(a[0], b[0]);
          return state(higher, a[1] * exp_for<T>(a[0] - higher) + b[1] * exp_for<T>(b[0] - higher),
                       a[2] + b[2]);
        });
    peak = merged[0], scaled = merged[1];
    return merged[2];
  }
};
