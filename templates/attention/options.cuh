// The last arguments of both of attention's passes, and the limits that they share.
//
// If CAUSAL, a token sees itself and the `window - 1` before it, or all before it if `window` is 0.
// `offsets` cut the only row into samples that do not see each other. If CAPPED, a score s becomes
// cap * tanh(s / cap). A head's sink is one more score in each softmax, with no value.
#pragma once

// clang-format off
#pragma warpfit in      offsets[bounds]: i32 optional values(0, tokens) sorted
#pragma warpfit in      sinks[HEADS]: f32 optional
#pragma warpfit scalar  scale: f32 = 1
#pragma warpfit scalar  window: i32 = 0
#pragma warpfit option  CAUSAL = 1
#pragma warpfit option  CAPPED = 0
#pragma warpfit scalar  cap: f32 = 1
#pragma warpfit type    Elem = bf16, f16
#pragma warpfit require SM == 90 "wgmma is Hopper's alone"
#pragma warpfit require (DIM == 64 || DIM == 128 || DIM == 256) && GROUPS > 0 && HEADS % GROUPS == 0
#pragma warpfit require (batch == 1 || !HAS_OFFSETS) && tokens < 1073741824
#pragma warpfit require CAUSAL || window == 0
// clang-format on
