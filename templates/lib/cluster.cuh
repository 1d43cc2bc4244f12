// Blocks that run together and can read each other's shared memory, on sm_90 and later.
#pragma once

#if WF_SM >= 90

inline int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

inline void cluster_sync() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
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
