// An expert's gated activation, f(gate) * up, with FUNCTION as in activation.cu.
//
// With CLAMP, `up` is clamped to the limit on both sides and then shifted. The limit also bounds
// the gate from above, before f or after it, and f(x) becomes f(alpha x) / alpha.
#pragma once

// clang-format off
#pragma warpfit option  FUNCTION = 0
#pragma warpfit option  CLAMP = 0
#pragma warpfit scalar  limit: f32 = 7
#pragma warpfit scalar  alpha: f32 = 1
#pragma warpfit scalar  shift: f32 = 0
#pragma warpfit require FUNCTION >= 0 && FUNCTION <= 2 && CLAMP >= 0 && CLAMP <= 2
// clang-format on

#include "lib/activation.cuh"

enum { kUnclamped, kClampedBefore, kClampedAfter };

// Its two factors, each with its derivative.
template <int N>
struct Gated {
  Activated<N> gate, up;

  // Models hold the activation in a tensor of its own, which rounds it.
  __forceinline__ Floats<N> value() const { return rounded<Elem>(gate.value) * up.value; }
  __forceinline__ Floats<N> by_gate() const { return gate.slope * up.value; }
  __forceinline__ Floats<N> by_up() const { return gate.value * up.slope; }
};

struct Gate {
  float limit, alpha, shift;

  template <int N>
  __forceinline__ Gated<N> operator()(const Floats<N>& gate, const Floats<N>& up) const {
    if constexpr (CLAMP == kUnclamped) {
      return {activate<FUNCTION, Elem>(gate), {up, 1}};
    } else {
      Activated<N> left{gate, 1}, right{up, 1};
      if (CLAMP == kClampedBefore) clamp<false>(left);
      const Activated<N> inner = activate<FUNCTION, Elem>(left.value * alpha);
      left = {inner.value * (1 / alpha), inner.slope * left.slope};
      if (CLAMP == kClampedAfter) clamp<false>(left);
      clamp<true>(right);
      return {left, {right.value + shift, right.slope}};
    }
  }

 private:
  // As in PyTorch, a NaN stays, and a value at the limit has a gradient.
  template <bool BOTH_SIDES, int N>
  __forceinline__ void clamp(Activated<N>& x) const {
    WF_UNROLL
    for (int i = 0; i < N; ++i) {
      if ((BOTH_SIDES ? fabsf(x.value[i]) : x.value[i]) > limit) {
        x.value[i] = BOTH_SIDES ? copysignf(limit, x.value[i]) : limit, x.slope[i] = 0;
      }
    }
  }
};
