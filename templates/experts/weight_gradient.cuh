// The arguments of a grouped weight gradient: dweight = dy^T x, over each expert's own rows. The
// one that an option names is gathered by `tokens`.
#pragma once

// clang-format off
#pragma warpfit in      dy[dy_height, ROWS]: Elem
#pragma warpfit in      x[x_height, COLS]: Elem
#pragma warpfit out     dweight[EXPERTS, ROWS, COLS]: Elem
#pragma warpfit in      tokens[depth]: i32 values(0, min(dy_height, x_height))
#pragma warpfit in      offsets[EXPERTS + 1]: i32 values(0, depth / 64) sorted
#pragma warpfit option  GATHERS_DY = 0
#pragma warpfit option  GATHERS_X = 0
#pragma warpfit work    flops(2 * ROWS * COLS * depth)
// clang-format on
