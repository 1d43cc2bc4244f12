// Copies by the Tensor Memory Accelerator, on sm_90 and later. One thread starts each.
//
// A load counts its bytes on an mbarrier, and gives zeros outside the tensor. A store leaves out
// what lies outside, and joins a group that its thread commits and waits for.
#pragma once

#include "lib/barriers.cuh"
#include "lib/tensor_map.cuh"

#if !WF_SM
extern "C" {
void wf_host_tma_load(void* to, const void* map, const int* corner, const void* mbarrier,
                      u32 ranks);
void wf_host_tma_store(const void* map, const int* corner, const void* from);
void wf_host_bulk_load(void* to, const void* from, int bytes, const void* mbarrier);
void wf_host_bulk_add(f32* to, const f32* from, int bytes);
void wf_host_commit_stores();
void wf_host_wait_for_stores(size_t pending);
}
#endif

// The indices of a box's first element, in the order of the tensor's axes.
template <int RANK>
struct Corner {
  int at[RANK];

  // The hardware starts with the innermost axis. Instructions of a lower rank ignore the rest.
  __forceinline__ Corner<5> reversed() const {
    Corner<5> result{};
    WF_UNROLL
    for (int axis = 0; axis < RANK; ++axis) result.at[axis] = at[RANK - 1 - axis];
    return result;
  }
};

// Runs `before.Nd.middle [map, {corner}] after` for N axes. Further operands start at %6.
#define WF_TMA_RANK(N, indices, before, middle, after, ...)                         \
  if constexpr (sizeof...(BOX) == N) {                                              \
    asm volatile(before "." #N "d." middle "[%0, {" indices "}]" after ";"          \
                 :                                                                  \
                 : "l"(&map), "r"(inner.at[0]), "r"(inner.at[1]), "r"(inner.at[2]), \
                   "r"(inner.at[3]), "r"(inner.at[4])__VA_OPT__(, ) __VA_ARGS__     \
                 : "memory");                                                       \
  }
#define WF_TMA(...)                             \
  WF_TMA_RANK(1, "%1", __VA_ARGS__)             \
  WF_TMA_RANK(2, "%1, %2", __VA_ARGS__)         \
  WF_TMA_RANK(3, "%1, %2, %3", __VA_ARGS__)     \
  WF_TMA_RANK(4, "%1, %2, %3, %4", __VA_ARGS__) \
  WF_TMA_RANK(5, "%1, %2, %3, %4, %5", __VA_ARGS__)

// With SHARERS above 1 it is a multicast: to the same place and barrier in that many blocks.
template <int SHARERS = 1, typename T, int SWIZZLE, int... BOX>
__forceinline__ void load_box(T* to, const TensorMap<T, SWIZZLE, BOX...>& map,
                              Corner<sizeof...(BOX)> corner, Mbarrier& loaded) {
  const Corner<5> inner = corner.reversed();
  constexpr u16 kRanks = (1 << SHARERS) - 1;
#if WF_SM
  const u32 place = shared_address(to), barrier = shared_address(&loaded);
  if constexpr (SHARERS > 1) {
    WF_TMA("cp.async.bulk.tensor",
           "shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster [%6], ",
           ", [%7], %8", "r"(place), "r"(barrier), "h"(kRanks))
  } else {
    WF_TMA("cp.async.bulk.tensor", "shared::cluster.global.mbarrier::complete_tx::bytes [%6], ",
           ", [%7]", "r"(place), "r"(barrier))
  }
#else
  wf_host_tma_load(to, &map, inner.at, &loaded, SHARERS > 1 ? kRanks : 1 << cluster_rank());
#endif
}

template <typename T, int SWIZZLE, int... BOX>
__forceinline__ void store_box(const TensorMap<T, SWIZZLE, BOX...>& map,
                               Corner<sizeof...(BOX)> corner, const T* from) {
  const Corner<5> inner = corner.reversed();
#if WF_SM
  WF_TMA("cp.async.bulk.tensor", "global.shared::cta.bulk_group ", ", [%6]",
         "r"(shared_address(from)))
#else
  wf_host_tma_store(&map, inner.at, from);
#endif
}

// Starts a box on its way to the L2.
template <typename T, int SWIZZLE, int... BOX>
__forceinline__ void prefetch_box(const TensorMap<T, SWIZZLE, BOX...>& map,
                                  Corner<sizeof...(BOX)> corner) {
#if WF_SM
  const Corner<5> inner = corner.reversed();
  WF_TMA("cp.async.bulk.prefetch.tensor", "L2.global ", "")
#endif
}

#undef WF_TMA
#undef WF_TMA_RANK

// Fills a tile from as many boxes as cover it. Its rows run along the first axis on which the box
// is larger than 1. The SHARERS blocks of a cluster that all want it each fetch some of the boxes.
template <int SHARERS = 1, typename T, int ROWS, int COLS, int SWIZZLE, int... BOX>
__forceinline__ void load_tile(SharedTile<T, ROWS, COLS>& tile,
                               const TensorMap<T, SWIZZLE, BOX...>& map,
                               Corner<sizeof...(BOX)> corner, Mbarrier& loaded) {
  using Tile = SharedTile<T, ROWS, COLS>;
  constexpr int kBoxRows = (BOX * ...) / Tile::kPanel, kDown = ROWS / kBoxRows;
  static_assert(SWIZZLE == Tile::kSpan && ROWS % kBoxRows == 0 && ((BOX > 1) + ...) == 2,
                "the map's boxes must be swizzled matrices that fit the tile's panels");
  constexpr int kBox[] = {BOX...}, kLast = sizeof...(BOX) - 1;
  WF_UNROLL
  for (int box = 0; box < kDown * (COLS / Tile::kPanel); ++box) {
    if (SHARERS > 1 && box % SHARERS != cluster_rank()) continue;
    const int row = box % kDown * kBoxRows, col = box / kDown * Tile::kPanel;
    auto own = corner;
    WF_UNROLL
    for (int axis = 0; axis <= kLast; ++axis)
      own.at[axis] += axis == kLast ? col : kBox[axis] > 1 ? row : 0;
    load_box<SHARERS>(tile.at(row, col), map, own, loaded);
  }
}

// A plain run of memory, in multiples of 16 bytes.
__forceinline__ void bulk_load(void* to, const void* from, int bytes, Mbarrier& loaded) {
#if WF_SM
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      :
      : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(bytes),
        "r"(shared_address(&loaded))
      : "memory");
#else
  wf_host_bulk_load(to, from, bytes, &loaded);
#endif
}

// A store of such a run that adds atomically.
__forceinline__ void bulk_add(f32* to, const f32* from, int bytes) {
#if WF_SM
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(__cvta_generic_to_global(to)), "r"(shared_address(from)), "r"(bytes)
               : "memory");
#else
  wf_host_bulk_add(to, from, bytes);
#endif
}

// By a whole warp, once its lanes have written what is to leave. One of them runs `start_stores`.
__forceinline__ void send_stores(auto start_stores) {
  fence_async_proxy();
  __syncwarp();
  if (!is_elected()) return;
  start_stores();
#if WF_SM
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
#else
  wf_host_commit_stores();
#endif
}

// By a whole warp: until all that it has sent but the newest PENDING has left shared memory. It
// must wait for all before it ends.
template <int PENDING = 0>
__forceinline__ void wait_for_stores() {
#if WF_SM
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(PENDING) : "memory");
#else
  wf_host_wait_for_stores(PENDING);
#endif
  __syncwarp();
}

// For a warp that sends a run of chunks through BUFFERS buffers in turn: frees this chunk's.
template <int BUFFERS>
__forceinline__ void wait_for_buffer(int chunk) {
  if (chunk == 0) wait_for_stores();
  if (chunk >= BUFFERS) wait_for_stores<BUFFERS - 1>();
}
