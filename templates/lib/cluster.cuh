// Blocks that run together and can read each other's shared memory, on sm_90 and later.
#pragma once

#if WF_SM >= 90

// Orders accesses to shared memory only. A plain arrival also waits for global memory's.
inline void cluster_sync() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile(
      "fence.release.sync_restrict::shared::cta.cluster;"
      "barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
          : "memory");
#else
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same shared variable, in the block of another rank.
template <typename T>
T* in_block(int rank, T* own) {
  T* other;
  asm("mapa.u64 %0, %1, %2;" : "=l"(other) : "l"(own), "r"(rank));
  return other;
}

#elif WF_SM

// Here every cluster is one block.
inline void cluster_sync() { __syncthreads(); }
template <typename T>
T* in_block(int, T* own) {
  return own;
}

#else

inline void cluster_sync() { wf_host_cluster_sync(); }
template <typename T>
T* in_block(int rank, T* own) {
  return static_cast<T*>(wf_host_map_shared(own, rank));
}

#endif
