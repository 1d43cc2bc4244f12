// The configurations of the grouped GEMMs. A template first declares what gemm/tiles.cuh asks for.
//
// With hundreds of rows an expert, ping-pong wins, since it hides the epilogues. With thousands,
// both warpgroups are faster on one wider tile, which loads less for each product.
#pragma once

// clang-format off
#pragma warpfit let     SPARE_BYTES = 4 * (EXPERTS + 1)
#include "gemm/tiles.cuh"
#pragma warpfit let     ALL_BYTES = SHARED_BYTES + SPARE_BYTES
#pragma warpfit require CLUSTER == 1 "gathered rows cannot be multicast"
#pragma warpfit require STAGES == DEEPEST
#pragma warpfit require SLABS * TILE_N >= 256 || cols <= 64
#pragma warpfit let     ACROSS = ceil_div(cols, TILE_COLS)
// clang-format on
