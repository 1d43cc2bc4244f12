// An adapter's products that read a wide matrix x, both in one read of it:
//
//   t = factor * x @ small.T                 sums along the rows: S in the forward pass, and dS
//   da = factor * s.T @ x, or db = x.T @ s   sums down the columns
//
// `small` comes from _low_rank_operands.cu. With a seed, x is read through that dropout mask. Blocks
// leave partial sums for a last launch: no atomics, so every run gives the same bits.
#pragma warpfit in      x[rows, COLS]: Elem
#pragma warpfit in      small[LAYERS, RANK, COLS]: Elem strided optional
#pragma warpfit out     t[rows, RANK]: Narrow strided optional
#pragma warpfit in      s[rows, RANK]: Narrow strided optional
#pragma warpfit out     da[RANK, COLS]: Small optional
#pragma warpfit out     db[COLS, RANK]: Small optional
#pragma warpfit scalar  factor: f32 = 1
#pragma warpfit option  PIECES = 1
#pragma warpfit in      seed[1]: i64 optional values(0, 1000000)
#pragma warpfit scalar  threshold: i32 = 0
#pragma warpfit type    Elem = f16, bf16
#pragma warpfit type    Small = f32, f16, bf16
#pragma warpfit type    Narrow = f32, f16, bf16
#pragma warpfit require SM > 0 "it needs tensor cores, or their emulation"
#pragma warpfit require COLS > 0 && COLS % 8 == 0 && aligned(8, x, small) && RANK > 0 && RANK <= 64
#pragma warpfit require HAS_SMALL == HAS_T && HAS_DA + HAS_DB == HAS_S
#pragma warpfit require PIECES >= 1 && PIECES <= 2 && LAYERS == HAS_T * PIECES

// A taller block leaves fewer partial sums down the columns.
#pragma warpfit tune    WARPS = bucket(rows) < 1024 ? 4 : HAS_S ? 16 : 8, 8, 4
#pragma warpfit tune    STEP = 64, 128
#pragma warpfit tune    STAGES = 4, 3, 2, 6
#pragma warpfit tune    BLOCKS = WARPS == 16 ? 1 : 2, 1, 4
#pragma warpfit let     PADDED = ceil_div(RANK, 16) * 16
#pragma warpfit let     BYTES = 2 * STAGES * (16 * WARPS + PIECES * HAS_T * PADDED) * (STEP + 8) + \
                                32 * PIECES * HAS_S * WARPS * (PADDED + 8)
#pragma warpfit require BYTES <= shared_limit

#pragma warpfit let     bands = ceil_div(rows, 16 * WARPS)
#pragma warpfit let     splits = clamp(BLOCKS * processors / max(bands, 1), 1, ceil_div(COLS, 2 * STEP))
#pragma warpfit workspace along[HAS_T * splits, rows, RANK]: f32
#pragma warpfit workspace down[HAS_S * bands, COLS, RANK]: f32
#pragma warpfit launch  low_rank_partials grid(bands, splits) block(32 * WARPS) shared(BYTES) \
                        dependent
#pragma warpfit launch  low_rank_totals grid(ceil_div((HAS_T * rows + HAS_S * COLS) * RANK, 256)) \
                        block(256) dependent

#include "lib/strip.cuh"
#include "lora/philox.cuh"
#include "lora/pieces.cuh"

constexpr int kRows = 16 * WARPS, kThreads = 32 * WARPS, kSteps = (COLS + STEP - 1) / STEP;

using Tile = RowMajor<Elem, kRows, STEP>;
using Columns = RowMajor<Elem, PADDED, STEP>;  // A step's part of `small`.
using Rows = RowMajor<Elem, kRows, PADDED>;    // A band's part of s.

// Calls `visit(i, row, col)` for this thread's share of a matrix, COUNT elements at a time.
template <int HEIGHT, int WIDTH, int COUNT = 1>
__forceinline__ void for_share(auto visit) {
  WF_UNROLL
  for (int i = 0; i < (HEIGHT * WIDTH / COUNT + kThreads - 1) / kThreads; ++i) {
    const u32 place = (i * kThreads + threadIdx.x) * COUNT;
    if (place < HEIGHT * WIDTH) visit(i, int(place / WIDTH), int(place % WIDTH));
  }
}

// A band's share of da or db for 16 ranks and 16 columns of a tile, which is x's from `left` on.
__forceinline__ void sum_down(const Tile& tile, int left, int col, const Rows* s, int first_rank,
                              float* sums) {
  Strip<16> strip = 0;
  WF_UNROLL
  for (int row = 0; row < kRows; row += 16) {
    const auto columns = load_strip<16>(view(tile, row, col).transposed());
    WF_UNROLL
    for (int piece = 0; piece < PIECES; ++piece) {
      strip = add_product(strip, columns, view(s[piece], row, first_rank));
    }
  }
  for_strip<16>([&](int i, int own, int rank) {
    own += left + col, rank += first_rank;
    if (own < COLS && rank < RANK) sums[HAS_DB ? own * RANK + rank : rank * COLS + own] = strip[i];
  });
}

__global__ void low_rank_partials(const Elem* x, Strided<const Elem, 3> small,
                                  Strided<const Narrow, 2> s, const i64* seed, u32 threshold,
                                  float* __restrict__ along, float* __restrict__ down, i64 rows) {
  Tile* const tiles = dynamic_shared<Tile>();
  Columns* const columns = reinterpret_cast<Columns*>(tiles + STAGES);
  Rows* const band = reinterpret_cast<Rows*>(columns + STAGES * PIECES * HAS_T);
  const i64 top = i64{blockIdx.x} * kRows;
  const int begin = blockIdx.y * kSteps / gridDim.y, end = (blockIdx.y + 1) * kSteps / gridDim.y;
  const int warp = threadIdx.x / 32;

  const auto fetch = [&](int step) {
    for_share<kRows, STEP, 8>([&](int, int row, int col) {
      const int own = step * STEP + col;
      if (step >= end) return;
      copy_async(element(tiles[step % STAGES], row, col), x + (top + row) * COLS + own,
                 top + row < rows && own < COLS);
    });
    for_share<HAS_T * PIECES * PADDED, STEP, 8>([&](int, int row, int col) {
      const int piece = row / PADDED, rank = row % PADDED, own = step * STEP + col;
      if (step >= end) return;
      copy_async(element(columns[step % STAGES * PIECES + piece], rank, col),
                 small.row(piece, rank) + own, rank < RANK && own < COLS);
    });
    end_copy_group();
  };

  wait_for_previous_kernel();
  const Dropout dropout{HAS_SEED ? *seed : 0, threshold};
  Floats<2> held[kRows * PADDED / 2 / kThreads];
  for_share<HAS_S * kRows, PADDED, 2>([&](int i, int row, int rank) {
    WF_UNROLL
    for (int j = 0; j < 2; ++j) {
      held[i][j] = top + row < rows && rank + j < RANK ? float(s.row(top + row)[rank + j]) : 0;
    }
  });
  for (int step = begin; step < begin + STAGES - 1; ++step) fetch(step);
  for_share<HAS_S * kRows, PADDED, 2>([&](int i, int row, int rank) {
    split(held[i],
          [&](int piece, auto pair) { store_pack(element(band[piece], row, rank), pair); });
  });

  Strip<PADDED> sums = 0;
  for (int step = begin; step < end; ++step) {
    Tile& tile = tiles[step % STAGES];
    wait_for_copy_groups<STAGES - 2>();
    if constexpr (HAS_SEED) {  // A thread sees its own copies before the barrier.
      for_share<kRows, STEP, 8>([&](int, int row, int col) {
        Elem* const pack = element(tile, row, col);
        const i64 index = (top + row) * (COLS / 8) + (step * STEP + col) / 8;
        store_pack(pack, dropout(load_pack<8>(pack), index));
      });
    }
    __syncthreads();
    fetch(step + STAGES - 1);

    if constexpr (HAS_S) {
      for (int part = warp; part < STEP / 16 * (PADDED / 16); part += WARPS) {
        sum_down(tile, step * STEP, part % (STEP / 16) * 16, band, part / (STEP / 16) * 16,
                 down + i64{blockIdx.x} * COLS * RANK);
      }
    }
    if constexpr (HAS_T) {
      const auto left = load_strip<STEP>(view(tile, 16 * warp));
      WF_UNROLL
      for (int piece = 0; piece < PIECES; ++piece) {
        sums = add_product(sums, left, view(columns[step % STAGES * PIECES + piece]).transposed());
      }
    }
  }
  admit_next_kernel();
  if constexpr (HAS_T) {
    for_strip<PADDED>([&](int i, int row, int rank) {
      const i64 own = top + 16 * warp + row;
      if (own < rows && rank < RANK) along[(blockIdx.y * rows + own) * RANK + rank] = sums[i];
    });
  }
}

// Latency is the whole cost of this sum, so several loads are in flight together.
__forceinline__ float total_of(const volatile float* first, i64 stride, int parts) {
  constexpr int kInFlight = 16;
  Floats<kInFlight> totals = 0;
  for (int part = 0; part < parts; part += kInFlight) {
    Floats<kInFlight> terms;
    WF_UNROLL
    for (int i = 0; i < kInFlight; ++i)
      terms[i] = part + i < parts ? first[(part + i) * stride] : 0;
    totals += terms;
  }
  return sum(totals);
}

__global__ void low_rank_totals(float* along, float* down, Strided<Narrow, 2> t, Small* da,
                                Small* db, float factor, i64 rows, i64 bands, i64 splits) {
  const i64 i = blockIdx.x * i64{256} + threadIdx.x, in_t = HAS_T * rows * RANK;
  wait_for_previous_kernel();
  admit_next_kernel();
  if (i < in_t) {
    t.row(i / RANK)[i % RANK] = Narrow(factor * total_of(along + i, in_t, splits));
  } else if (HAS_S && i - in_t < COLS * RANK) {
    (HAS_DA ? da : db)[i - in_t] = Small(factor * total_of(down + i - in_t, COLS * RANK, bands));
  }
}
