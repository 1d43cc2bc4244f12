// Barriers for some of a block's warps, and for copies, on sm_90 and later.
#pragma once

#include "lib/cluster.cuh"
#include "lib/shared_tile.cuh"

#if !WF_SM
extern "C" {
void wf_host_mbarrier_init(const void* mbarrier, int arrivals);
void wf_host_mbarrier_arrive(const void* mbarrier, int bytes);
void wf_host_mbarrier_wait(const void* mbarrier, int parity);
void wf_host_named_barrier(int name, int threads, bool waits);
}
#endif

// A phase ends when all its arrivals have come, and all the bytes that they announced.
class Mbarrier {
 public:
  // By one thread, before publish_mbarriers().
  __forceinline__ void init(int arrivals) {
#if WF_SM
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(arrivals)
                 : "memory");
#else
    wf_host_mbarrier_init(this, arrivals);
#endif
  }

  __forceinline__ void arrive() {
#if WF_SM
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
#else
    wf_host_mbarrier_arrive(this, 0);
#endif
  }

  // At the same barrier in the cluster's block of this rank.
  __forceinline__ void arrive_in(int rank) {
#if WF_SM
    asm volatile(
        "{ .reg .b32 there; mapa.shared::cluster.u32 there, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [there]; }"
        :
        : "r"(shared_address(this)), "r"(rank)
        : "memory");
#else
    in_block(rank, this)->arrive();
#endif
  }

  // Once all that this thread has started by `copy_async` is there.
  __forceinline__ void arrive_after_copies() {
#if WF_SM
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                 :
                 : "r"(shared_address(this))
                 : "memory");
#else
    arrive();
#endif
  }

  __forceinline__ void arrive_expecting(int bytes) {
#if WF_SM
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :
                 : "r"(shared_address(this)), "r"(bytes)
                 : "memory");
#else
    wf_host_mbarrier_arrive(this, bytes);
#endif
  }

  // For the end of the phase with this parity. The first has 0, and a wait for 1 returns before it.
  __forceinline__ void wait(int parity) {
#if WF_SM
    asm volatile(
        "{ .reg .pred is_over; WAIT: mbarrier.try_wait.parity.shared::cta.b64 is_over, [%0], %1;"
        "@!is_over bra WAIT; }"
        :
        : "r"(shared_address(this)), "r"(parity)
        : "memory");
#else
    wf_host_mbarrier_wait(this, parity);
#endif
  }

 private:
  unsigned long long state_;
};

// By all threads of the cluster, between the last init and the first use.
template <int CLUSTER = 1>
__forceinline__ void publish_mbarriers() {
#if WF_SM
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
  fence_async_proxy();
  if constexpr (CLUSTER > 1) {
    cluster_sync();
  } else {
    __syncthreads();
  }
}

// Opens when THREADS threads, in whole warps, have come. Names go from 1 to 15.
template <int THREADS>
struct NamedBarrier {
  int name;

  __forceinline__ void sync() const {
#if WF_SM
    asm volatile("bar.sync %0, %1;" : : "r"(name), "n"(THREADS) : "memory");
#else
    wf_host_named_barrier(name, THREADS, true);
#endif
  }

  // Counts as present, and goes on.
  __forceinline__ void arrive() const {
#if WF_SM
    asm volatile("bar.arrive %0, %1;" : : "r"(name), "n"(THREADS) : "memory");
#else
    wf_host_named_barrier(name, THREADS, false);
#endif
  }
};

// True in one lane of the warp, the same each time. Unlike a test of the lane's number, it tells
// the compiler that the branch has one thread, which can then use the uniform registers.
__forceinline__ bool is_elected() {
#if WF_SM
  int is_this;
  asm volatile(
      "{ .reg .pred is_this; elect.sync _|is_this, 0xffffffff; selp.b32 %0, 1, 0, is_this; }"
      : "=r"(is_this));
  return is_this;
#else
  __syncwarp();
  return threadIdx.x % 32 == 0;
#endif
}
