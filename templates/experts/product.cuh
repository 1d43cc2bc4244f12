// The arguments of a grouped product: y = x weight^T + s b^T + bias, with each expert's own
// matrices on its rows. With `tokens`, those are gathered from x. `s` and `b` are a low-rank
// adapter's. TRANSPOSED says how `weight` and `b` lie in memory.
#pragma once

// clang-format off
#pragma warpfit option  TRANSPOSED = 0
#pragma warpfit in      x[height, DEPTH]: Elem
#pragma warpfit out     y[rows, COLS]: Elem strided
#pragma warpfit in      weight[EXPERTS, (TRANSPOSED ? DEPTH : COLS), (TRANSPOSED ? COLS : DEPTH)]: Elem strided
#pragma warpfit in      offsets[EXPERTS + 1]: i32 values(0, rows / 64) sorted
#pragma warpfit in      tokens[rows]: i32 optional values(0, height)
#pragma warpfit in      bias[EXPERTS, COLS]: Elem optional
#pragma warpfit in      s[rows, RANK]: Elem strided optional
#pragma warpfit in      b[EXPERTS, (TRANSPOSED ? RANK : COLS), (TRANSPOSED ? COLS : RANK)]: Elem strided optional
#pragma warpfit work    flops(2 * rows * COLS * (DEPTH + RANK))
#pragma warpfit require DEPTH > 0 && HAS_S == HAS_B
// clang-format on
