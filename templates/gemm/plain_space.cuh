// The configurations of a GEMM that has one result, of about `height` rows.
#pragma once

// clang-format off
#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 1

// The default has the least work in its waves, on an H100's 132 multiprocessors. A low tile reads
// more for each product, so it counts an eighth more.
#pragma warpfit let     wide_work = 256 * 160 * ceil_div(ceil_div(height, 256) * ceil_div(cols, 160), 132)
#pragma warpfit let     narrow_work = 256 * 128 * ceil_div(ceil_div(height, 256) * ceil_div(cols, 128), 132)
#pragma warpfit let     low_work = 144 * 160 * ceil_div(ceil_div(height, 128) * ceil_div(cols, 160), 132)
#pragma warpfit tune    PINGPONG = 0, 1
#pragma warpfit tune    TILE_M = low_work < min(wide_work, narrow_work) ? 128 : 256, 256, 128
#pragma warpfit tune    TILE_N = min(wide_work, low_work) < narrow_work ? 160 : 128, 256, 192, 160, 128
#include "gemm/space.cuh"
// clang-format on
