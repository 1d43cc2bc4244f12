// A large transpose, through shared memory. Each warp then reads and writes whole lines of memory,
// where those of `for_tiles` take only whole sectors.
#pragma once

#include "totals.cuh"

// A block's tile of a sheet. Stores run along its rows, and the staged inputs down its columns.
template <int THREADS, int ROWS, int COLUMNS, typename Index>
class StagedTile {
 public:
  template <typename T>
  struct alignas(16) Stage {
    static constexpr int kPack = 16 / sizeof(T);
    static_assert(COLUMNS % (8 * kPack) == 0);
    T elements[ROWS * COLUMNS];

    // The swizzle puts the eight packs of one line of the input into eight groups of banks.
    __forceinline__ T* at(int row, int column) {
      return elements + row * COLUMNS + (column ^ (row / kPack % 8 * kPack));
    }
  };

  __forceinline__ StagedTile(Index rows, Index columns) : rows_(rows), columns_(columns) {
    const Index down = (rows + ROWS - 1) / ROWS, across = (columns + COLUMNS - 1) / COLUMNS;
    const Index block = blockIdx.x;
    sheet_ = block / down / across;
    top_ = block % down * ROWS;
    left_ = block / down % across * COLUMNS;
  }

  __forceinline__ Index sheet() const { return sheet_; }

  // Copies the tile of a sheet whose columns start every `step` elements, RUN rows to an access.
  template <int RUN, typename T>
  __forceinline__ void load(Stage<T>& stage, const T* sheet, Index step) const {
    constexpr int kLine = ROWS < 8 * Stage<T>::kPack ? ROWS : 8 * Stage<T>::kPack;
    constexpr int kRuns = kLine / RUN;
    each_of<ROWS / RUN * COLUMNS>([&](u32 run) {
      const int row = run / kRuns / COLUMNS * kLine + run % kRuns * RUN;
      const int column = run / kRuns % COLUMNS;
      // Past the edge it reads the edge again, since a branch would keep the loads apart.
      const Index from = min(left_ + column, columns_ - 1) * step + min(top_ + row, rows_ - RUN);
      const auto elements = read_as_stored<RUN>(sheet + from);
      WF_UNROLL
      for (int i = 0; i < RUN; ++i) *stage.at(row + i, column) = elements.of[i];
    });
  }

  // Calls `visit(row, column)` for each VEC neighbours in a row, once all stages are loaded.
  template <int VEC, typename Visit>
  __forceinline__ void each(Visit visit) const {
    __syncthreads();
    const auto visit_all = [&](bool is_whole) {
      each_of<ROWS * COLUMNS / VEC>([&](u32 pack) {
        const Index row = top_ + pack * VEC / COLUMNS, column = left_ + pack * VEC % COLUMNS;
        if (is_whole || (row < rows_ && column < columns_)) visit(row, column);
      });
    };
    // With no branch between the visits, all their other loads are in flight together.
    if (top_ + ROWS <= rows_ && left_ + COLUMNS <= columns_) return visit_all(true);
    visit_all(false);
  }

  template <int VEC, typename T>
  __forceinline__ Lanes<Wide<T>, VEC> read(Stage<T>& stage, Index row, Index column) const {
    constexpr int kRun = VEC < Stage<T>::kPack ? VEC : Stage<T>::kPack;
    using Access = typename Run<T, kRun>::Access;
    Lanes<Wide<T>, VEC> values;
    WF_UNROLL
    for (int first = 0; first < VEC; first += kRun) {
      const T* from = stage.at(u32(row) % ROWS, u32(column) % COLUMNS + first);
      const Access access = *reinterpret_cast<const Access*>(from);
      const auto elements = bit_cast<typename Run<T, kRun>::Elements>(access);
      WF_UNROLL
      for (int i = 0; i < kRun; ++i) values.of[first + i] = Wide<T>(elements.of[i]);
    }
    return values;
  }

 private:
  template <int COUNT, typename Visit>
  static __forceinline__ void each_of(Visit visit) {
    static_assert(COUNT % THREADS == 0);
#if WF_SM
#pragma unroll 8
#endif
    for (u32 first = 0; first < COUNT; first += THREADS) visit(first + threadIdx.x);
  }

  Index rows_, columns_, sheet_, top_, left_;
};
