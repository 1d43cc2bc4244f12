// The configurations and the launch of the written GEMMs.
#pragma once

// clang-format off
#pragma warpfit let     SPARE_BYTES = 0
#include "gemm/tiles.cuh"
#pragma warpfit require SLABS * TILE_N >= 160
#pragma warpfit launch  grid(blocks) block(384) cluster(CLUSTER) shared(SHARED_BYTES) occupancy(1) \
                        dependent
// clang-format on
