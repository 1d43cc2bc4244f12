// The schedules and the products by which Hopper's GEMM becomes a grouped one.
#pragma once

#include "experts/routing.cuh"
#include "gemm/gemm.cuh"

// Copies the offsets behind the GEMM's own shared memory, since a schedule reads one after the
// other.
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

// The tokens of some blocks of rows. Eight lanes copy a row together, and so the lanes of each
// quarter of the warp have the tokens of every fourth row.
template <int BLOCKS>
struct Tokens {
  int own[2 * BLOCKS];

  __forceinline__ Tokens(const int* tokens, int first_row, int rows) {
    tokens += first_row + threadIdx.x % 8 * 4 + threadIdx.x % 32 / 8;
    WF_UNROLL
    for (int i = 0; i < 2 * BLOCKS; ++i) own[i] = 32 * i < rows ? tokens[32 * i] : -1;
  }
};

// An operand of WIDTH columns whose rows are tokens'.
template <int WIDTH>
struct Gathered {
  const Elem* matrix;

  // A warp fills a block of the tile's rows, from the matrix's column `left` on. It is one warp's
  // latency that limits this, so each copy has as few instructions as can be, and waits for none.
  template <int TILE_ROWS, int TILE_WIDTH>
  __forceinline__ void copy(SharedTile<Elem, TILE_ROWS, TILE_WIDTH>& tile, int block,
                            const auto& tokens, int left) const {
    const int col = threadIdx.x % 8 * 8;
    u32 places[2];  // Rows that are 8 apart are swizzled alike.
    WF_UNROLL
    for (int i = 0; i < 2; ++i) {
      places[i] = reinterpret_cast<u8*>(tile.at(4 * i + threadIdx.x % 32 / 8, col)) - tile.bytes;
    }
    pin(places);  // Or the compiler fills the few registers with all the other places.
    WF_UNROLL
    for (int half = 0; half < 2; ++half) {
      int found[8];
      WF_UNROLL
      for (int i = 0; i < 8; ++i) found[i] = __shfl_sync(~0u, tokens.own[2 * block + half], i, 8);
      WF_UNROLL
      for (int i = 0; i < 8; ++i) {
        const Elem* from = row_of(matrix + left + col, found[i]);
        const int row = block * kBlockRows + 32 * half + i / 2 * 8;
        WF_UNROLL
        for (int panel = 0; panel < TILE_WIDTH; panel += 64) {
          if (panel + 64 > TILE_WIDTH && panel + col >= TILE_WIDTH) break;
          const bool is_inside = WIDTH % TILE_WIDTH == 0 || left + panel + col < WIDTH;
          copy_async(tile.bytes + places[i % 2] + tile.offset(row, panel), from + panel,
                     found[i] >= 0 && is_inside);
        }
      }
    }
  }

  static __forceinline__ const Elem* row_of(const Elem* first, int token) {
#if WF_SM
    asm("mad.wide.s32 %0, %1, %2, %0;" : "+l"(first) : "r"(token), "n"(WIDTH * 2));
    return first;
#else
    return first + token * i64{WIDTH};
#endif
  }
};

template <typename Operand>
constexpr bool kIsGathered = false;
template <int WIDTH>
constexpr bool kIsGathered<Gathered<WIDTH>> = true;

// The one of the two that serves: the gathered rows, or the map of rows that are sorted already.
template <bool GATHERS, int WIDTH>
__forceinline__ auto rows_of(const auto& map, const Elem* matrix) {
  if constexpr (GATHERS) {
    return Gathered<WIDTH>{matrix};
  } else {
    return &map;
  }
}

// Rows times their expert's matrices, one for each of the PARTS. A product of LENGTH 0 is absent.
template <int LENGTH, typename Rows, typename BMap>
struct RowProduct {
  static constexpr int kBlocks = TILE_M / kBlockRows;

  const int* tokens;
  Rows a;
  const BMap* b[PARTS];

  __forceinline__ int steps(Place) const { return (LENGTH + kStepDepth - 1) / kStepDepth; }

  __forceinline__ int bytes(const auto& stage, Place tile) const {
    return sizeof(stage.b) + (kIsGathered<Rows> ? 0 : tile.height * sizeof(stage.a) / TILE_M);
  }

  template <Major B>
  __forceinline__ void load(Stage<kKMajor, B>& stage, Place tile, int step,
                            Mbarrier& loaded) const {
    const int k = step * kStepDepth;
    auto* parts = reinterpret_cast<StepTile<B, TILE_COLS>*>(&stage.b);
    static_assert(PARTS == 1 || B == kKMajor);
    const Corner<3> corner{tile.group, B == kKMajor ? tile.col : k, B == kKMajor ? k : tile.col};
    WF_UNROLL
    for (int part = 0; part < PARTS; ++part) load_tile(parts[part], *b[part], corner, loaded);
    if constexpr (!kIsGathered<Rows>) {
      WF_UNROLL
      for (int row = 0; row < TILE_M; row += kBlockRows) {
        if (row < tile.height) load_box(stage.a.at(row, 0), *a, {tile.row + row, k}, loaded);
      }
    }
  }

  __forceinline__ Tokens<kBlocks> look_up(Place tile, int) const
    requires kIsGathered<Rows>
  {
    return {tokens, tile.row, tile.height};
  }

  __forceinline__ void gather(auto& stage, Place tile, int step, const auto& found) const {
    WF_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      if (block * kBlockRows < tile.height) a.copy(stage.a, block, found, step * kStepDepth);
    }
  }
};

template <int LENGTH, typename Rows, typename BMap>
__forceinline__ auto row_product(const int* tokens, Rows a, const BMap& b,
                                 const auto&... other_parts) {
  return RowProduct<LENGTH, Rows, BMap>{tokens, a, {&b, &other_parts...}};
}
