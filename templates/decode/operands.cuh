// The arguments that follow the weights in matvec.cu and _matvec_4bit.cu, and their launch's sizes.
#pragma once

// clang-format off
#pragma warpfit option  GATED = 0
#pragma warpfit option  FUNCTION = 0
#pragma warpfit out     y[batch..., (ROWS + ROWS2 + ROWS3) / (GATED ? 2 : 1)]: Elem
#pragma warpfit in      residual[batch..., (ROWS + ROWS2 + ROWS3) / (GATED ? 2 : 1)]: Elem optional
#pragma warpfit option  NORM = 0
#pragma warpfit in      norm_weight[COLS]: Elem optional
#pragma warpfit scalar  eps: f32 = 1e-6
#pragma warpfit scalar  offset: f32 = 0
#pragma warpfit in      bias[ROWS]: Elem optional
#pragma warpfit in      bias2[ROWS2]: Elem optional
#pragma warpfit in      bias3[ROWS3]: Elem optional
#pragma warpfit in      b[ROWS, RANK]: Factor optional
#pragma warpfit in      b2[ROWS2, RANK2]: Factor optional
#pragma warpfit in      b3[ROWS3, RANK3]: Factor optional
#pragma warpfit in      s[batch..., RANK + RANK2 + RANK3]: f32 optional
#pragma warpfit type    Elem = f32, f16, bf16
#pragma warpfit type    Factor = f32, f16, bf16
#pragma warpfit let     RANKS = RANK + RANK2 + RANK3
#pragma warpfit let     RANK_VEC = SM ? alignment(4, s, b, b2, b3) : 1
#pragma warpfit require HAS_S == (RANKS > 0) "an adapter needs both s and its b"
#pragma warpfit let     HEIGHT = ROWS + ROWS2 + ROWS3
#pragma warpfit require COLS > 0 && ROWS > 0 && COLS <= 16777216 && HEIGHT <= 1073741824
#pragma warpfit require FUNCTION >= 0 && FUNCTION <= 2
#pragma warpfit require !GATED || HEIGHT % 2 == 0 "a gate needs two equal halves"
#pragma warpfit require NORM || !HAS_NORM_WEIGHT "norm_weight needs NORM"
#pragma warpfit require batch <= 8 "larger batches are a GEMM's work"
#pragma warpfit let     PAIRS = ceil_div(HEIGHT, 2)
#pragma warpfit let     LANES = SM ? 32 : 1
// clang-format on
