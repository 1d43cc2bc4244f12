// The epilogue of a plain GEMM: the sums, plus a bias and an addend, rounded once.
#pragma once

#include "gemm/epilogue.cuh"

// A fragment of a vector that has an element for each column. `cols` is even.
__forceinline__ Fragment across_rows(const Elem* vector, int col, int cols) {
  return fragment_of_cols([&](int own) { return load<2>(vector + min(col + own, cols - 2)); });
}

// The addend may be the output itself.
template <bool ADDS, bool IS_BIASED = false>
struct Sum {
  static constexpr int kInputs = ADDS, kOutputs = 1;

  const ChunkMap* inputs[1];
  const ChunkMap* outputs[1];
  const Elem* bias;
  int cols;

  __forceinline__ void operator()(int col, const Fragment* sums, const Fragment* in,
                                  Fragment* out) const {
    out[0] = sums[0];
    if constexpr (IS_BIASED) out[0] += across_rows(bias, col, cols);
    if constexpr (ADDS) out[0] += in[0];
  }
};
