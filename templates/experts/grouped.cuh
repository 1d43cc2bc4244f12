// The schedules and the products by which Hopper's GEMM becomes a grouped one.
#pragma once

#include "experts/routing.cuh"
#include "gemm/gemm.cuh"

// Copies the offsets behind the GEMM's own shared memory. A load from global memory, even one that
// hits the L1, would return only after all the gathered rows that are on their way.
__forceinline__ const int* staged(const int* offsets) {
  int* own = reinterpret_cast<int*>(&aligned_shared<u8>() + SHARED_BYTES);
  wait_for_previous_kernel();
  for (int i = threadIdx.x; i <= EXPERTS; i += blockDim.x) own[i] = offsets[i];
  return own;  // The GEMM starts with a barrier.
}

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

// The 128 threads of the producer's warpgroup gather 16 bytes at a time, each from 4 rows of a
// block. These are 16 apart, and so are swizzled alike.
struct OwnTokens {
  u32 each[4];

  // This is done seldom, for the same reason that the offsets are staged.
  __forceinline__ void look_up(const int* tokens, int first_row, bool is_there) {
    WF_UNROLL
    for (int i = 0; i < 4; ++i)
      each[i] = is_there ? tokens[first_row + threadIdx.x / 8 + 16 * i] : -1;
  }
};

// An operand of WIDTH columns whose rows are tokens'.
template <int WIDTH>
struct Gathered {
  const Elem* matrix;
  const int* tokens;

  // Fills a block of the tile's rows, from the matrix's column `left` on.
  template <int TILE_ROWS, int TILE_WIDTH>
  __forceinline__ void copy(SharedTile<Elem, TILE_ROWS, TILE_WIDTH>& tile, int block, OwnTokens own,
                            int left) const {
    const int col = threadIdx.x % 8 * 8;
    u8* first = reinterpret_cast<u8*>(tile.at(threadIdx.x / 8, col));
    WF_UNROLL
    for (int i = 0; i < 4; ++i) {
      pin(own.each[i]);  // The producer has too few registers to keep whole addresses.
      const Elem* row = matrix + left + col + int(own.each[i]) * i64{WIDTH};
      WF_UNROLL
      for (int panel = 0; panel < TILE_WIDTH; panel += 64) {
        if (panel + 64 > TILE_WIDTH && panel + col >= TILE_WIDTH) break;
        const bool is_inside = WIDTH % TILE_WIDTH == 0 || left + panel + col < WIDTH;
        copy_async(first + tile.offset(block * kBlockRows + 16 * i, panel), row + panel,
                   int(own.each[i]) >= 0 && is_inside);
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
__forceinline__ auto rows_of(const auto& map, const Elem* matrix, const int* tokens) {
  if constexpr (GATHERS) {
    return Gathered<WIDTH>{matrix, tokens};
  } else {
    return &map;
  }
}

// Rows times their expert's matrices, one for each of the PARTS. A product of LENGTH 0 is absent.
// IS_SHARED says that all of the producer's threads come here, since some product gathers.
template <int LENGTH, bool IS_SHARED, typename Rows, typename BMap>
struct RowProduct {
  static constexpr bool kGathers = kIsGathered<Rows>;

  Rows a;
  const BMap* b[PARTS];

  __forceinline__ int steps(Place) const { return (LENGTH + kStepDepth - 1) / kStepDepth; }

  __forceinline__ auto loader(Place tile) const {
    constexpr int kBlocks = TILE_M / kBlockRows;
    OwnTokens found[kBlocks] = {};
    if constexpr (kGathers) {
      WF_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        found[i].look_up(a.tokens, tile.row + i * kBlockRows, i * kBlockRows < tile.height);
      }
    }
    return [this, tile, found]<Major B>(Stage<kKMajor, B>& stage, int step, auto acquire) {
      const int k = step * kStepDepth, blocks = tile.height / kBlockRows;
      Mbarrier& loaded = acquire(sizeof(stage.b) + !kGathers * blocks * sizeof(stage.a) / kBlocks);
      const bool drives = !IS_SHARED || threadIdx.x == 0;
      if (drives) {
        auto* parts = reinterpret_cast<StepTile<B, TILE_COLS>*>(&stage.b);
        static_assert(PARTS == 1 || B == kKMajor);
        const Corner<3> corner{tile.group, B == kKMajor ? tile.col : k,
                               B == kKMajor ? k : tile.col};
        WF_UNROLL
        for (int part = 0; part < PARTS; ++part) load_tile(parts[part], *b[part], corner, loaded);
      }
      WF_UNROLL
      for (int i = 0; i < kBlocks; ++i) {
        if (i > 0 && i >= blocks) break;
        if constexpr (kGathers) {
          a.copy(stage.a, i, found[i], k);
        } else if (drives) {
          load_box(stage.a.at(i * kBlockRows, 0), *a, {tile.row + i * kBlockRows, k}, loaded);
        }
      }
    };
  }
};

template <int LENGTH, bool IS_SHARED, typename Rows, typename BMap>
__forceinline__ auto row_product(Rows a, const BMap& b, const auto&... other_parts) {
  return RowProduct<LENGTH, IS_SHARED, Rows, BMap>{a, {&b, &other_parts...}};
}
