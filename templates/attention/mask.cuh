// Which keys a query sees. That is always one run of tokens, and so are the queries that see a key.
//
// A packed row is therefore cut into tiles like any other, and its samples are only in the mask.
#pragma once

#include "lib/math.cuh"
#include "lib/wgmma.cuh"

struct alignas(8) Range {
  int begin, end;
};

// A token outside all samples is one of its own. Whatever the offsets, the range is in the row.
__forceinline__ Range find_sample(int token, const int* offsets, int bounds, int tokens) {
  int passed = 0;
  for (int left = bounds; passed < left;) {
    const int middle = (passed + left) / 2;
    if (offsets[middle] <= token) {
      passed = middle + 1;
    } else {
      left = middle;
    }
  }
  if (passed == 0 || passed == bounds) return {token, token + 1};
  return {max(offsets[passed - 1], 0), min(offsets[passed], tokens)};
}

// The forward pass keeps a block of queries and streams their keys. The backward pass keeps keys.
enum Resident { kQueries, kKeys };

template <Resident RESIDENT>
struct Mask {
  const Range* samples;  // For each token, if the row is packed.
  int tokens, window;    // A window of 0 hides nothing.

  __forceinline__ Range partners(int token, Range sample) const {
    const int reach = window > 0 ? min(window, tokens) : tokens;
    if constexpr (!CAUSAL) return sample;
    if constexpr (RESIDENT == kQueries) return {max(sample.begin, token + 1 - reach), token + 1};
    return {token, min(sample.end, token + reach)};
  }

  __forceinline__ Range partners(int token) const {
    if (token >= tokens) return {0, 0};
    return partners(token, HAS_OFFSETS ? samples[token] : Range{0, tokens});
  }
};

// The mask of a lane's two rows of scores.
struct RowMasks {
  Range rows[2];

  // `first` is the token of the warp's first row.
  __forceinline__ RowMasks(const auto& mask, int first)
      : rows{mask.partners(first + fragment_row(0)), mask.partners(first + fragment_row(2))} {}

  // Puts minus infinity in the place of what is hidden. `first` is the token of the first column.
  template <int FRAGMENTS>
  __forceinline__ void apply(Floats<8> (&scores)[FRAGMENTS], int first) const {
    const bool is_cut = max(rows[0].begin, rows[1].begin) > first ||
                        min(rows[0].end, rows[1].end) < first + 16 * FRAGMENTS;
    if (!__any_sync(~0u, is_cut)) return;
    // The compiler moves a word's bits into predicates seven at a time, where comparisons would
    // take two instructions for each score.
    u32 seen[2][(FRAGMENTS + 7) / 8];
    WF_UNROLL
    for (int i = 0; i < (FRAGMENTS + 7) / 8 * 2; ++i) {
      const int start = first + i / 2 * 128;
      seen[i % 2][i / 2] = before(rows[i % 2].end - start) & ~before(rows[i % 2].begin - start);
    }
    WF_UNROLL
    for (int i = 0; i < 8 * FRAGMENTS; ++i) {
      const u32 bit = 1u << (i / 4 % 16 * 2 + i % 2);
      if (!(seen[i / 2 % 2][i / 64] & bit)) scores[i / 8][i % 8] = minus_infinity();
    }
  }

 private:
  // A bit for each of the lane's 32 columns among 128, which is set if it lies before `col`.
  static __forceinline__ u32 before(int col) {
    const int ahead = max(col - fragment_col(0), 0);
    const int count = ahead / 8 * 2 + min(ahead % 8, 2);
    return count < 32 ? (1u << count) - 1 : ~0u;
  }
};

// How a product of a query and a key becomes a power of two's exponent.
struct Scaling {
  float to_tanh, to_exponent;

  __forceinline__ Scaling(float scale, float cap)
      : to_tanh(CAPPED ? scale / cap : 1), to_exponent((CAPPED ? cap : scale) * kLog2E) {}

  template <int FRAGMENTS>
  __forceinline__ void cap(Floats<8> (&products)[FRAGMENTS]) const {
    WF_UNROLL
    for (int j = 0; j < FRAGMENTS && CAPPED; ++j) {
      products[j] = map(tanh_for<Elem>, products[j] * to_tanh);
    }
  }

  static constexpr float kLog2E = 1.44269504f;
};

__forceinline__ float power_of_two(float x) {
#if WF_SM
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return exp2f(x);
#endif
}
