// What the decoding products share about their weights and results.
#pragma once

#include "lib/activation.cuh"

// What belongs to the weight in this place. An index would put an array in local memory.
template <typename T>
__forceinline__ T one_of(int place, T first, T second, T third) {
  return ROWS3 && place == 2 ? third : ROWS2 && place == 1 ? second : first;
}

// The products, or with GATED f(products) * ups. It rounds wherever a model holds a tensor.
template <int N>
__forceinline__ Floats<N> gated(const Floats<N>& products, const Floats<N>& ups) {
  const Floats<N> results = rounded<Elem>(products);
  if (!GATED) return results;
  return rounded<Elem>(rounded<Elem>(activate<FUNCTION, Elem>(results).value) * rounded<Elem>(ups));
}
