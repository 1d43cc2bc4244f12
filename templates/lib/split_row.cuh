// A row that is too wide for registers. Each block of a cluster takes one span of it, and there
// neighbouring threads take neighbouring packs.
#pragma once

#include "lib/async.cuh"
#include "lib/cluster.cuh"

template <int COLS, int SPAN, int VEC, int LANES, int CLUSTER>
class SplitRow {
  static constexpr int kStep = LANES * VEC;
  // The last span is the shortest.
  static constexpr int kWholeSteps = (COLS - (CLUSTER - 1) * SPAN) / kStep;
  static constexpr int kInFlight = VEC < 4 ? 16 : 4;

  static __forceinline__ int start() { return CLUSTER > 1 ? cluster_rank() * SPAN : 0; }
  static __forceinline__ int end() { return min(start() + SPAN, COLS); }

 public:
  // Calls `visit(col)` for this thread's packs.
  static __forceinline__ void each(auto visit) {
    const int first = start() + threadIdx.x * VEC;
#if WF_SM
#pragma unroll kInFlight
#endif
    for (int step = 0; step < kWholeSteps; ++step) visit(first + step * kStep);
    WF_UNROLL
    for (int skipped = kWholeSteps * kStep; skipped < SPAN; skipped += kStep) {
      if (first + skipped < end()) visit(first + skipped);
    }
  }

  static __forceinline__ bool owns(int col) {
    return col >= start() && col < end() && (col - start()) % kStep / VEC == threadIdx.x;
  }

  // Copies this thread's packs to the block's dynamic shared memory, which must hold SPAN elements.
  // No other thread reads them, so it takes no barrier.
  template <typename T>
  static __forceinline__ void stage(const T* row) {
    each([&](int col) {
      if constexpr (sizeof(T) * VEC == 16) {
        copy_async(staged<T>(col), row + col);
      } else {
        store_pack(staged<T>(col), load_pack<VEC>(row + col));
      }
    });
    end_copy_group();
    wait_for_copy_groups();
  }

  template <typename T>
  static __forceinline__ T* staged(int col) {
    return dynamic_shared<T>() + (col - start());
  }
};
