// A ring of stages in shared memory, which one thread fills by TMA and some warps consume.
#pragma once

#include "lib/tma.cuh"

// A place in the ring. The producer and each consumer keep their own, and advance it alike.
template <int STAGES>
struct Slot {
  int stage = 0, parity = 0;

  __forceinline__ void advance() {
    if (++stage < STAGES) return;
    stage = 0;
    parity ^= 1;
  }

  __forceinline__ void skip(u32 stages) {
    parity ^= (stage + stages) / STAGES % 2;
    stage = (stage + stages) % STAGES;
  }
};

// The ring's barriers. In a cluster a block's multicasts fill the others' stages too, so a stage is
// free only when the consumers of all have released it.
template <int STAGES, int CLUSTER = 1>
class Pipeline {
 public:
  // By one thread, with the number of warps in each block that read a stage, and of the threads
  // that fill it by `copy_async`.
  __forceinline__ void init(int warps, int copiers = 0) {
    WF_UNROLL
    for (int stage = 0; stage < STAGES; ++stage) {
      full_[stage].init(1 + copiers);
      empty_[stage].init(warps * CLUSTER);
    }
  }

  // For the producer: waits until the stage is free, and returns the barrier for its loads.
  __forceinline__ Mbarrier& acquire(Slot<STAGES> slot, int bytes) {
    empty_[slot.stage].wait(slot.parity ^ 1);
    full_[slot.stage].arrive_expecting(bytes);
    return full_[slot.stage];
  }

  // That barrier again, for loads which start later.
  __forceinline__ Mbarrier& barrier(Slot<STAGES> slot) { return full_[slot.stage]; }

  // For each copier, before and after its copies. It may skip all but one stage of a lap. Stages
  // fill in order but need not be released so, and the first wait keeps it from being a lap early.
  __forceinline__ void acquire_for_copies(Slot<STAGES> slot) {
    full_[slot.stage].wait(slot.parity ^ 1);
    empty_[slot.stage].wait(slot.parity ^ 1);
  }
  __forceinline__ void commit_copies(Slot<STAGES> slot) { full_[slot.stage].arrive_after_copies(); }

  // For the producer in a cluster, at its end: the block must outlive the others' releases.
  __forceinline__ void drain(Slot<STAGES> slot) {
    for (int i = 0; i < STAGES; ++i, slot.advance()) empty_[slot.stage].wait(slot.parity ^ 1);
  }

  __forceinline__ void wait(Slot<STAGES> slot) { full_[slot.stage].wait(slot.parity); }

  // By a whole warp, after a wgmma_wait or a __syncwarp that follows its last read.
  __forceinline__ void release(Slot<STAGES> slot) {
    const int lane = threadIdx.x % 32;
    if (lane >= CLUSTER) return;
    if constexpr (CLUSTER > 1) {
      empty_[slot.stage].arrive_in(lane);
    } else {
      empty_[slot.stage].arrive();
    }
  }

  // The same for a stage that the lanes have read themselves. Then each counts as a warp for
  // init().
  __forceinline__ void release_by_lane(Slot<STAGES> slot) {
    static_assert(CLUSTER == 1);
    empty_[slot.stage].arrive();
  }

 private:
  Mbarrier full_[STAGES], empty_[STAGES];
};

// Splits a block of 384 threads, launched with occupancy(1), on sm_90. One thread of the first
// warpgroup runs `produce()`, and the other two run `consume(0)` and `consume(1)` on its registers.
// The first one's three other warps run `help(0)` to `help(2)`, if that is given.
template <int PRODUCER_REGISTERS>
__forceinline__ void specialize_warps(auto produce, auto consume, auto... help) {
  // A value that comes from a shuffle is known to be the same in all lanes.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);
  if (warp < 4) {
#if WF_SM
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(PRODUCER_REGISTERS));
#endif
    if (warp > 0) {
      (help(warp - 1), ...);
    } else if (is_elected()) {
      produce();
    }
  } else {
#if WF_SM
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;"
                 :
                 : "n"((504 - PRODUCER_REGISTERS) / 16 * 8));
#endif
    consume(warp / 4 - 1);
  }
}

// Inside `consume`: the warp's number among the eight of both consumers.
__forceinline__ int consumer_warp() { return __shfl_sync(~0u, threadIdx.x / 32 - 4, 0); }
