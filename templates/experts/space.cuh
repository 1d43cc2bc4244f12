// The configurations of the grouped GEMMs. A template first declares what gemm/tiles.cuh asks for.
#pragma once

#include "gemm/tiles.cuh"

// clang-format off
#pragma warpfit require CLUSTER == 1 "gathered rows cannot be multicast"
#pragma warpfit require STAGES == DEEPEST
#pragma warpfit require SLABS * TILE_N >= 256 || cols <= 64
#pragma warpfit let     ACROSS = ceil_div(cols, TILE_COLS)
// clang-format on
