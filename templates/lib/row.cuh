// A row that a team works through. Neighbouring threads take neighbouring packs.
#pragma once

#include "lib/pack.cuh"
#include "lib/reduce.cuh"

// One of a thread's packs.
struct Place {
  int pack;  // Among the thread's own.
  int col;
};

// With HELD, a thread keeps its packs in registers, and the row is read once. A row that is too
// wide for that is read again on each pass, from the cache.
template <int COLS, int VEC, int LANES, bool HELD>
struct RowOf {
  static constexpr int kCols = COLS, kVec = VEC, kLanes = LANES;
  static constexpr bool kHeld = HELD;
  static constexpr int kStep = LANES * VEC;
  static constexpr int kPacks = (COLS + kStep - 1) / kStep;

  static __forceinline__ int first_col() { return threadIdx.x * VEC; }

  template <typename Visit>
  static __forceinline__ void each(Visit visit) {
    if constexpr (HELD) {
      WF_UNROLL
      for (int pack = 0; pack < kPacks; ++pack) {
        const int col = pack * kStep + first_col();
        if (pack < COLS / kStep || col < COLS) visit(Place{pack, col});
      }
    } else {
#if WF_SM
#pragma unroll 4
#endif
      for (int col = first_col(); col < COLS; col += kStep) visit(Place{0, col});
    }
  }

  // Over the whole row, of the values that `term(place)` gives.
  static __forceinline__ float mean(auto term) {
    float total = 0;
    each([&](Place at) { total += sum(term(at)); });
    return team_sums<LANES>(total)[0] * (1.f / COLS);
  }

  // This thread's share of the row whose packs `produce(place)` gives.
  template <typename Produce>
  class Share {
   public:
    __forceinline__ explicit Share(Produce produce) : produce_(produce) {
      if constexpr (HELD) each([&](Place at) { held_[at.pack] = produce(at); });
    }
    __forceinline__ auto pack(Place at) const {
      if constexpr (HELD) {
        return held_[at.pack];
      } else {
        return produce_(at);
      }
    }
    __forceinline__ Floats<VEC> operator[](Place at) const { return widen(pack(at)); }

   private:
    Produce produce_;
    decltype(produce_(Place{})) held_[HELD ? kPacks : 1];
  };

  template <typename Produce>
  static __forceinline__ auto hold(Produce produce) {
    return Share<Produce>(produce);
  }

  // An optional tensor that is not PRESENT reads as zeros.
  template <bool PRESENT = true, typename T>
  static __forceinline__ auto read(const T* row) {
    return hold(
        [row](Place at) { return PRESENT ? load_pack<VEC>(row + at.col) : Pack<T, VEC>{}; });
  }

  // As `read`, for a row that is not wanted again soon. It leaves the L2 to what the kernel writes.
  template <bool PRESENT = true, typename T>
  static __forceinline__ auto read_once(const T* row) {
    if constexpr (PRESENT && HELD) {
      return hold([row](Place at) { return load_pack_once<VEC>(row + at.col); });
    } else {
      return read<PRESENT>(row);
    }
  }

  static __forceinline__ void fetch_ahead(const auto* row) {
    each([&](Place at) { prefetch(row + at.col); });
  }
};

// The row of this thread's team, where a block has ROWS teams. Those past the end repeat the last
// row, to keep in step at barriers, and must write nothing.
struct TeamRow {
  i64 index;
  bool live;

  template <int ROWS>
  static __forceinline__ TeamRow of(i64 block, i64 rows) {
    const i64 wanted = block * ROWS + threadIdx.y;
    return {min(wanted, rows - 1), ROWS == 1 || wanted < rows};
  }
};

// Calls `visit(col)` for this thread's packs of a row whose width is known only at run time.
template <int LANES, int VEC>
__forceinline__ void for_columns(i64 cols, auto visit) {
#if WF_SM
#pragma unroll 4
#endif
  for (i64 col = threadIdx.x * VEC; col < cols; col += LANES * VEC) visit(col);
}
