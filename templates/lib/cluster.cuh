// Blocks that run together and can read each other's shared memory, on sm_90 and later.
#pragma once

#if WF_SM >= 90

inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Publishes what the block wrote to its own shared memory, and no more. A plain arrival also waits
// for global memory, which costs cross_entropy up to 16%.
inline void cluster_sync() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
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
inline int cluster_rank() { return 0; }
inline void cluster_sync() { __syncthreads(); }
template <typename T>
T* in_block(int, T* own) {
  return own;
}

#else

inline int cluster_rank() { return wf_host_cluster_rank(); }
inline void cluster_sync() { wf_host_cluster_sync(); }
template <typename T>
T* in_block(int rank, T* own) {
  return static_cast<T*>(wf_host_map_shared(own, rank));
}

#endif
