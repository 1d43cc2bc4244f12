// The epilogue of a plain GEMM: the sums, plus a bias and an addend, rounded once.
#pragma once

#include "gemm/epilogue.cuh"

// A fragment of a vector that has an element for each column. `cols` is even.
__forceinline__ Fragment across_rows(const Elem* vector, int col, int cols) {
  Fragment fragment;
  WF_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const Floats<2> pair = load<2>(vector + min(col + fragment_col(i), cols - 2));
    fragment[i] = pair[0];
    fragment[i + 1] = pair[1];
  }
  return fragment;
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
