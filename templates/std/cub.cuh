// Stands for <cub/cub.cuh>, without the device-wide algorithms, which are host code.
#pragma once

// In CUDA 12 these bring in Thrust's host code if the sorts have come before them.
#include <cub/block/block_load.cuh>
#include <cub/block/block_store.cuh>
// The rest may come in any order.
#include <cub/block/block_discontinuity.cuh>
#include <cub/block/block_exchange.cuh>
#include <cub/block/block_histogram.cuh>
#include <cub/block/block_merge_sort.cuh>
#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cub/warp/warp_reduce.cuh>
#include <cub/warp/warp_scan.cuh>
