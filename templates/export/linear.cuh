// The arguments of y = x weight^T + bias + addend, as _gemm.cu has them.
#pragma once

// clang-format off
#pragma warpfit in      x[rows, DEPTH]: Elem strided
#pragma warpfit in      weight[COLS, DEPTH]: Elem strided
#pragma warpfit out     y[rows, COLS]: Elem strided
#pragma warpfit in      bias[COLS]: Elem optional
#pragma warpfit in      addend[rows, COLS]: Elem strided optional
#pragma warpfit work    flops(2 * rows * COLS * DEPTH)
// clang-format on
