// The configurations of a GEMM that has one result, with a row for each token.
#pragma once

// clang-format off
#pragma warpfit let     PARTS = 1
#pragma warpfit let     BUFFERS = 1
#pragma warpfit tune    PINGPONG = 0, 1
#pragma warpfit tune    TILE_M = bucket(rows) > 128 ? 256 : 128, 128
// The default has the least work in its waves, on an H100's 132 multiprocessors.
#pragma warpfit tune    TILE_N = 160 * ceil_div(ceil_div(bucket(rows), 256) * ceil_div(cols, 160), 132) < \
                                 128 * ceil_div(ceil_div(bucket(rows), 256) * ceil_div(cols, 128), 132) \
                                 ? 160 : 128, 256, 192, 160, 128
#include "gemm/space.cuh"
// clang-format on
