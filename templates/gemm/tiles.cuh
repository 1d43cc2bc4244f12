// The configurations that all the GEMMs share.
//
// A template first declares `rows` and `cols` of its results, the tunables PINGPONG, TILE_M and
// TILE_N, and of its epilogue how many PARTS of the tile's columns make one result, and through how
// many BUFFERS each chunk of that passes. SPARE_BYTES of shared memory are left to it. gemm.cuh
// explains the rest.
#pragma once

// clang-format off
#pragma warpfit type    Elem = bf16, f16
#pragma warpfit require SM == 90 "wgmma is Hopper's alone"
#pragma warpfit require rows < 2147483136 && cols < 2147483136

#pragma warpfit let     SLABS = TILE_M / (PINGPONG ? 64 : 128)
#pragma warpfit let     TILE_COLS = TILE_N / PARTS
#pragma warpfit require SLABS * TILE_N <= 384 && TILE_COLS % 32 == 0

#pragma warpfit tune    CLUSTER = 2, 1
#pragma warpfit let     A_SHARERS = TILE_M > TILE_N ? CLUSTER : 1
#pragma warpfit let     B_SHARERS = CLUSTER / A_SHARERS
#pragma warpfit let     B_PANEL = TILE_N % 64 == 0 ? 64 : 32

#pragma warpfit let     CHUNK_COLS = TILE_COLS % 64 == 0 && BUFFERS == 1 ? 64 : 32
#pragma warpfit let     CHUNKS = SLABS * TILE_COLS / CHUNK_COLS
#pragma warpfit let     STAGE_BYTES = (TILE_M + TILE_N) * 64 * 2
#pragma warpfit let     SET_BYTES = 8 * BUFFERS * 16 * CHUNK_COLS * 2
#pragma warpfit let     ROOM = 226 * 1024 - SPARE_BYTES
#pragma warpfit let     DEEPEST = (ROOM - 2 * SET_BYTES) / STAGE_BYTES
#pragma warpfit tune    STAGES = DEEPEST, DEEPEST - 1
#pragma warpfit require STAGES >= 3
#pragma warpfit let     SETS = min(CHUNKS, (ROOM - STAGES * STAGE_BYTES) / SET_BYTES)
#pragma warpfit let     SHARED_BYTES = STAGES * STAGE_BYTES + SETS * SET_BYTES + 1024

#pragma warpfit let     down = ceil_div(rows, TILE_M * B_SHARERS)
#pragma warpfit let     across = ceil_div(cols, TILE_COLS * A_SHARERS)
#pragma warpfit let     blocks = min(down * across, processors / CLUSTER) * CLUSTER
// clang-format on
