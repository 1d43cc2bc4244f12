// The schedules and the products by which Hopper's GEMM becomes a grouped one.
#pragma once

#include "experts/routing.cuh"
#include "gemm/gemm.cuh"

// Takes each expert's rows as a GEMM of their own. It reads their number on the device, so the grid
// is fixed and a CUDA Graph can hold the launch. Turns must not go back.
class RowSchedule {
 public:
  __forceinline__ explicit RowSchedule(const int* offsets) : offsets_(offsets) {}

  __forceinline__ bool has(int turn) {
    while (Schedule::index(turn) >= earlier_ + own().size()) {
      if (expert_ + 1 == EXPERTS) return false;
      earlier_ += own().size(), ++expert_;
      first_ = offsets_[expert_] * kBlockRows, end_ = offsets_[expert_ + 1] * kBlockRows;
    }
    return true;
  }

  // After has(turn).
  __forceinline__ Place operator[](int turn) const {
    const Place tile = own().at(Schedule::index(turn) - earlier_);
    return {first_ + tile.row, tile.col, expert_, min(end_ - first_ - tile.row, TILE_M)};
  }

 private:
  __forceinline__ Schedule own() const {
    return {int(u32(end_ - first_ + TILE_M - 1) / TILE_M), ACROSS};
  }

  const int* offsets_;
  int expert_ = -1, first_ = 0, end_ = 0;
  u32 earlier_ = 0;  // the tiles of the experts before this one
};

// Takes the tiles of one matrix of HEIGHT rows for each expert.
template <int HEIGHT>
struct StackSchedule {
  static constexpr u32 kDown = (HEIGHT + TILE_M - 1) / TILE_M, kEach = kDown * ACROSS;

  __forceinline__ bool has(int turn) const { return Schedule::index(turn) < EXPERTS * kEach; }

  __forceinline__ Place operator[](int turn) const {
    const Place tile = Schedule(kDown, ACROSS).at(Schedule::index(turn) % kEach);
    const int height = HEIGHT % TILE_M == 0 ? TILE_M : min(HEIGHT - tile.row, TILE_M);
    return {tile.row, tile.col, int(Schedule::index(turn) / kEach), height};
  }
};

// An operand of WIDTH columns whose rows are tokens'. The 128 threads of the producer's warpgroup
// copy it, each 16 bytes at a time from 4 rows of a block.
template <int WIDTH>
struct Gathered {
  Strided<const Elem, 2> matrix;
  const int* tokens;

  __forceinline__ int4 look_up(int first_row, bool is_there) const {
    const int* own = tokens + first_row + threadIdx.x / 8 * 4;
    return is_there ? *reinterpret_cast<const int4*>(own) : int4{-1, -1, -1, -1};
  }

  // Fills a block of the tile's rows, from the matrix's column `left` on.
  template <int TILE_ROWS, int TILE_WIDTH>
  __forceinline__ void copy(SharedTile<Elem, TILE_ROWS, TILE_WIDTH>& tile, int block, int4 found,
                            int left) const {
    const int each[] = {found.x, found.y, found.z, found.w};
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      const Elem* row = matrix.row(max(each[i], 0)) + left;
      WF_UNROLL
      for (int panel = 0; panel < TILE_WIDTH; panel += 64) {
        const int col = panel + threadIdx.x % 8 * 8;
        if (panel + 64 > TILE_WIDTH && col >= TILE_WIDTH) break;
        const bool is_real = each[i] >= 0 && (WIDTH % TILE_WIDTH == 0 || left + col < WIDTH);
        copy_async(tile.at(block * kBlockRows + threadIdx.x / 8 * 4 + i, col), row + col, is_real);
      }
    }
  }
};

template <typename Operand>
constexpr bool kIsGathered = false;
template <int WIDTH>
constexpr bool kIsGathered<Gathered<WIDTH>> = true;

// The one of the two that serves: the gathered rows, or the map of rows that are sorted already.
template <bool GATHERS, int WIDTH>
__forceinline__ auto rows_of(const auto& map, Strided<const Elem, 2> matrix, const int* tokens) {
  if constexpr (GATHERS) {
    return Gathered<WIDTH>{matrix, tokens};
  } else {
    return &map;
  }
}

// The producer's first thread drives TMA, if there is more than one.
template <bool GATHERS>
__forceinline__ bool drives_tma() {
  return !GATHERS || (__shfl_sync(~0u, threadIdx.x / 32, 0) == 0 && is_elected());
}

// Rows times their expert's matrices, one for each of the PARTS. A product of LENGTH 0 is absent.
// IS_SHARED says that all of the producer's threads come here, since some product gathers.
template <int LENGTH, bool IS_SHARED, typename Rows, typename BMap>
struct RowProduct {
  static constexpr bool kGathers = kIsGathered<Rows>;

  Rows a;
  const BMap* b[PARTS];

  __forceinline__ int steps(Place) const { return (LENGTH + kStepDepth - 1) / kStepDepth; }

  template <Major B>
  __forceinline__ void load(Stage<kKMajor, B>& stage, Place tile, int step, auto acquire) const {
    constexpr int kBlocks = TILE_M / kBlockRows;
    const int k = step * kStepDepth;
    int4 found[kBlocks];
    if constexpr (kGathers) {
      WF_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        found[i] = a.look_up(tile.row + i * kBlockRows, i * kBlockRows < tile.height);
      }
    }
    const int blocks = kGathers ? 0 : tile.height / kBlockRows;
    Mbarrier& loaded = acquire(sizeof(stage.b) + blocks * sizeof(stage.a) / kBlocks);
    if (drives_tma<IS_SHARED>()) {
      auto* parts = reinterpret_cast<StepTile<B, TILE_COLS>*>(&stage.b);
      static_assert(StepTile<B, TILE_COLS>::kSpan == StepTile<B, TILE_N>::kSpan);
      const Corner<3> corner{tile.group, B == kKMajor ? tile.col : k, B == kKMajor ? k : tile.col};
      WF_UNROLL
      for (int part = 0; part < PARTS; ++part) load_tile(parts[part], *b[part], corner, loaded);
      if constexpr (!kGathers) {
        WF_UNROLL
        for (int row = 0; row < TILE_M; row += kBlockRows) {
          if (row < tile.height) load_box(stage.a.at(row, 0), *a, {tile.row + row, k}, loaded);
        }
      }
    }
    if constexpr (kGathers) {
      WF_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        if (i * kBlockRows < tile.height) a.copy(stage.a, i, found[i], k);
      }
    }
  }
};

template <int LENGTH, bool IS_SHARED, typename Rows, typename BMap>
__forceinline__ auto row_product(Rows a, const BMap& b, const auto&... other_parts) {
  return RowProduct<LENGTH, IS_SHARED, Rows, BMap>{a, {&b, &other_parts...}};
}
