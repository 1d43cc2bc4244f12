// Matrices of 16-bit elements for tensor cores to read. Each is made of 16 x 16 blocks, and laid
// out so that the eight lines of 16 bytes in a quarter of a block lie in different banks.
#pragma once

#include "lib/async.cuh"

// Row after row, as tokens come from memory.
template <typename T, int ROWS, int COLS, int PADDING = 8>
struct alignas(16) RowMajor {
  using Element = T;
  T elements[ROWS * (COLS + PADDING)];

  static constexpr bool has_block(int, int) { return true; }
  static constexpr int block(int row, int col) { return within(row, col); }
  static constexpr int within(int row, int col) { return row * (COLS + PADDING) + col; }

  // Starts to fill COUNT rows from `first` on: `real` of them from memory, and the rest with zeros.
  template <int COUNT, int THREADS>
  __forceinline__ void fetch(int first, const T* from, i64 stride, int real, int thread) {
    constexpr int kPerRow = COLS / 8, kPacks = COUNT * kPerRow;
    constexpr bool kIsEven = THREADS % kPerRow == 0;  // Then a thread keeps to its column.
    WF_UNROLL
    for (int start = 0; start < kPacks; start += THREADS) {
      const u32 i = kIsEven ? thread : start + thread;
      const int row = i / kPerRow + (kIsEven ? start / kPerRow : 0), col = i % kPerRow * 8;
      if (start + THREADS > kPacks && row >= COUNT) break;
      copy_async(elements + within(first + row, col), from + row * stride + col, row < real);
    }
  }
};

// Quarter after quarter, as a warp holds them: it writes each with one dense store. A LOWER matrix
// has no blocks above its diagonal.
template <typename T, int ROWS, int COLS, bool LOWER = false>
struct alignas(16) Blocked {
  using Element = T;
  T elements[LOWER ? ROWS * (ROWS + 16) / 2 : ROWS * COLS];

  static constexpr bool has_block(int row, int col) { return !LOWER || col <= row; }
  static constexpr int block(int row, int col) {
    return (LOWER ? row * (row + 16) / 2 : row * COLS) + col * 16;
  }
  static constexpr int within(int row, int col) { return col / 8 * 128 + row * 8 + col % 8; }
};

template <typename Matrix>
__forceinline__ auto* element(Matrix& matrix, int row, int col) {
  return matrix.elements + Matrix::block(row & -16, col & -16) + Matrix::within(row & 15, col & 15);
}

// A word of each of four 8 x 8 matrices in shared memory, whose rows are `line(0)` to `line(31)`.
// Lane 4 * g + t gets columns 2 * t and 2 * t + 1 of row g.
template <typename T, bool TRANSPOSED = false, typename Line>
__forceinline__ Pack<T, 8> load_quarters(Line line) {
  Pack<T, 8> pack;
#if WF_SM >= 75
#define WF_LOAD(order)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" order ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(pack.words[0]), "=r"(pack.words[1]), "=r"(pack.words[2]),            \
                 "=r"(pack.words[3])                                                       \
               : "r"(u32(__cvta_generic_to_shared(line(threadIdx.x % 32))))                \
               : "memory")
  if constexpr (TRANSPOSED) {
    WF_LOAD(".trans");
  } else {
    WF_LOAD("");
  }
#undef WF_LOAD
#else
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const T* first = TRANSPOSED ? line(8 * i + 2 * t) + g : line(8 * i + g) + 2 * t;
    const T* second = TRANSPOSED ? line(8 * i + 2 * t + 1) + g : first + 1;
    pack.words[i] = u32{second->bits} << 16 | first->bits;
  }
#endif
  return pack;
}

// The part of a matrix that starts at a block, or the transpose of that part.
template <typename Matrix, bool TRANSPOSED = false>
struct View {
  using T = typename Matrix::Element;
  const T* start;

  __forceinline__ View<Matrix, !TRANSPOSED> transposed() const { return {start}; }

  static constexpr bool has_block(int row, int col) {
    return TRANSPOSED ? Matrix::has_block(col, row) : Matrix::has_block(row, col);
  }

  // A word of each quarter of a block. The second is below the first, or with ACROSS beside it.
  template <bool ACROSS>
  __forceinline__ Pack<T, 8> quarters(int row, int col) const {
    const T* block = start + (TRANSPOSED ? Matrix::block(col, row) : Matrix::block(row, col));
    return load_quarters<T, TRANSPOSED>([=](u32 lane) {
      const int second = lane / 8 % 2 * 8, third = lane / 16 * 8;
      return block + (ACROSS != TRANSPOSED ? Matrix::within(third + lane % 8, second)
                                           : Matrix::within(second + lane % 8, third));
    });
  }
};

template <typename Matrix>
__forceinline__ View<Matrix> view(const Matrix& matrix, int row = 0, int col = 0) {
  return {matrix.elements + Matrix::block(row, col)};
}
