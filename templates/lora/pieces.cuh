// Tensor cores take 16 bits. With PIECES = 2 a small operand is split into its rounded value and
// the rest, which keeps f32 adapters precise.
#pragma once

#include "lib/pack.cuh"

// Calls `take(piece, rounded)` for pieces whose sum is the values.
template <int N>
__forceinline__ void split(Floats<N> values, auto take) {
  WF_UNROLL
  for (int piece = 0; piece < PIECES; ++piece) {
    take(piece, narrow<Elem>(values));
    values -= rounded<Elem>(values);
  }
}
