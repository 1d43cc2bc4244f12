// A matrix in shared memory, swizzled as TMA writes it and wgmma reads it, on sm_90 and later.
#pragma once

#include "lib/pack.cuh"

#if !WF_SM
extern "C" u8* wf_host_aligned_shared();
#endif

// The memory that a launch asks for with shared(bytes), aligned for tiles.
template <typename T>
__forceinline__ T& aligned_shared() {
#if WF_SM
  extern __shared__ __align__(1024) u8 wf_aligned_shared[];
  return *reinterpret_cast<T*>(wf_aligned_shared);
#else
  return *reinterpret_cast<T*>(wf_host_aligned_shared());
#endif
}

// What an instruction calls a place in that memory.
__forceinline__ u32 shared_address(const void* place) {
#if WF_SM
  return __cvta_generic_to_shared(place);
#else
  return static_cast<const u8*>(place) - wf_host_aligned_shared();
#endif
}

// The tile is cut into panels whose rows have 128 bytes, or else 64 or 32. Within eight rows, the
// 16-byte pieces of each are permuted so that a column of pieces touches every bank.
template <typename T, int ROWS, int COLS>
struct SharedTile {
  static constexpr int kRows = ROWS, kCols = COLS, kRowBytes = COLS * sizeof(T);
  static constexpr int kSpan = kRowBytes % 128 == 0 ? 128 : kRowBytes % 64 == 0 ? 64 : 32;
  static constexpr int kPanel = kSpan / sizeof(T);
  static_assert(ROWS % 8 == 0 && COLS % kPanel == 0);

  alignas(8 * kSpan) u8 bytes[ROWS * kRowBytes];

  // Before the swizzle, which leaves every eighth row as it is.
  static __forceinline__ constexpr u32 offset(u32 row, u32 col) {
    return (col / kPanel * ROWS + row) * kSpan + col % kPanel * sizeof(T);
  }

  __forceinline__ T* at(u32 row, u32 col) {
    const u32 turn = row * kSpan / 8 & (kSpan - 16);
    return reinterpret_cast<T*>(bytes + (offset(row, col) ^ turn));
  }
};

// A fragment is a warp's 16 x 16 elements, eight to a lane, as wgmma takes A and gives its sums.
// These say where a lane's i-th lies.
__forceinline__ int fragment_row(int i) { return threadIdx.x % 32 / 4 + i / 2 % 2 * 8; }
__forceinline__ int fragment_col(int i) { return threadIdx.x % 4 * 2 + i / 4 * 8 + i % 2; }

// A fragment that has one value in each column. `pair_at(col)` gives those of two neighbours.
__forceinline__ Floats<8> fragment_of_cols(auto pair_at) {
  Floats<8> fragment;
  WF_UNROLL
  for (int i = 0; i < 8; i += 2) {
    const Floats<2> pair = pair_at(fragment_col(i));
    fragment[i] = pair[0];
    fragment[i + 1] = pair[1];
  }
  return fragment;
}

// The row of eight elements that this lane names to stmatrix or ldmatrix.
template <typename T, int ROWS, int COLS>
__forceinline__ T* wf_fragment_piece(SharedTile<T, ROWS, COLS>& tile, int row, int col) {
  static_assert(sizeof(T) == 2);
  return tile.at(row + threadIdx.x % 16, col + threadIdx.x % 32 / 16 * 8);
}

#if !WF_SM
__forceinline__ u32& wf_fragment_word(void* piece, int word) {
  const int lane = threadIdx.x % 32;
  return static_cast<u32*>(__shfl_sync(~0u, piece, 8 * word + lane / 4))[lane % 4];
}
#endif

template <typename T, int ROWS, int COLS>
__forceinline__ void store_fragment(SharedTile<T, ROWS, COLS>& tile, int row, int col,
                                    const Pack<T, 8>& fragment) {
  T* piece = wf_fragment_piece(tile, row, col);
  const u32* words = fragment.words;
#if WF_SM
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(piece)), "r"(words[0]), "r"(words[1]), "r"(words[2]),
                 "r"(words[3])
               : "memory");
#else
  for (int i = 0; i < 4; ++i) wf_fragment_word(piece, i) = words[i];
#endif
}

template <typename T, int ROWS, int COLS>
__forceinline__ Pack<T, 8> load_fragment(SharedTile<T, ROWS, COLS>& tile, int row, int col) {
  T* piece = wf_fragment_piece(tile, row, col);
  Pack<T, 8> fragment;
  u32* words = fragment.words;
#if WF_SM
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(piece))
               : "memory");
#else
  for (int i = 0; i < 4; ++i) words[i] = wf_fragment_word(piece, i);
#endif
  return fragment;
}

// TMA and wgmma see a thread's stores to shared memory only after this, and then a barrier.
__forceinline__ void fence_async_proxy() {
#if WF_SM
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}
