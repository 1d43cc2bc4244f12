// The keys that one query sees in causal attention: itself, and those within reach before it.
#pragma once

#include "lib/math.cuh"

class Band {
 public:
  // The rows run over sequences, then `tokens`, then `heads`. Token 0 is the key `offset`.
  __forceinline__ Band(u32 row, int offset, u32 tokens, int reach, u32 heads)
      : last_(offset + row / heads % tokens), first_(last_ + 1 - reach) {}

  // Whether it sees any of the N keys from `col` on.
  template <int N>
  __forceinline__ bool touches(int col) const {
    return col + N > first_ && col <= last_;
  }

  // Those keys' scores times `scale`, and minus infinity for the ones that it does not see.
  template <int N>
  __forceinline__ Floats<N> scaled(const float* scores, int col, float scale) const {
    Floats<N> values = load<N>(scores + col) * scale;
    WF_UNROLL
    for (int i = 0; i < N; ++i) {
      if (!touches<1>(col + i)) values[i] = minus_infinity();
    }
    return values;
  }

 private:
  int last_, first_;
};
