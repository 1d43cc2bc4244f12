// The arithmetic of RMSNorm, for the templates that have one inside.
#pragma once

#include "lib/row.cuh"

template <typename Row>
__forceinline__ float inverse_rms(const auto& xs, float eps) {
  return rsqrtf(Row::mean([&](Place at) { return xs[at] * xs[at]; }) + eps);
}

// Multiplies by weight + offset, rounding where the model does: with ROUND_FIRST the normalised
// value is rounded to In and the product is PyTorch's; without, it is all done in f32.
template <typename In, typename Weight, bool HAS_WEIGHT, bool ROUND_FIRST>
struct NormWeight {
  using Result = Select<HAS_WEIGHT && ROUND_FIRST, Promoted<In, Weight>, In>;

  const Weight* __restrict__ weight;
  float offset;

  template <int N>
  __forceinline__ Floats<N> factor(Place at) const {
    if constexpr (!HAS_WEIGHT) return 1;
    return load<N>(weight + at.col) + offset;
  }

  // Not yet rounded to Result.
  template <int N>
  __forceinline__ Floats<N> apply(const Floats<N>& weights, const Floats<N>& normed) const {
    if constexpr (!HAS_WEIGHT) return normed;
    if constexpr (!ROUND_FIRST) return normed * (weights + offset);
    return rounded<In>(normed) * (offset == 0 ? weights : rounded<Weight>(weights + offset));
  }

  template <int N>
  __forceinline__ Floats<N> apply(Place at, const Floats<N>& normed) const {
    return HAS_WEIGHT ? apply(load<N>(weight + at.col), normed) : normed;
  }
};

// Calls `emit(place, dx, dweight, normed)` over a row. The scale is found again, within the
// reduction that the gradient needs anyway, so the forward pass saves nothing.
template <typename Row>
__forceinline__ void rms_gradients(const auto& xs, const auto& dys, const auto& weight, float eps,
                                   auto emit) {
  constexpr int kVec = Row::kVec;
  float squares = 0, products = 0;
  Row::each([&](Place at) {
    squares += sum(xs[at] * xs[at]);
    products += sum(xs[at] * dys[at] * weight.template factor<kVec>(at));
  });
  const auto means = team_sums<Row::kLanes>(squares, products) * (1.f / Row::kCols);
  const float scale = rsqrtf(means[0] + eps);
  const float along_x = means[1] * scale;
  Row::each([&](Place at) {
    const auto normed = xs[at] * scale;
    emit(at, (dys[at] * weight.template factor<kVec>(at) - normed * along_x) * scale,
         dys[at] * normed, normed);
  });
}
