// A tile of 64 x 128 of a grouped product, for any card. With MMA, four warps take 32 columns each
// on tensor cores. Without, each thread sums whole results, which serves the CPU.
#pragma once

#include "experts/routing.cuh"
#include "lib/matrix.cuh"
#include "lib/mma.cuh"

constexpr int kTileRows = kBlockRows, kTileCols = 128, kTileDepth = 32, kStages = 3;

// An operand as it lies in memory, with zeros around it. Its lines are the result's rows or
// columns, or if TURNED the terms of the sum. With `tokens` they are gathered.
template <bool TURNED>
struct Lines {
  const Elem* data;
  i64 stride, count;
  int width;
  const int* tokens = nullptr;

  __forceinline__ const Elem* find(i64 line, int col) const {
    if (line >= count || col >= width) return nullptr;
    if (tokens != nullptr) line = tokens[line];
    return line < 0 ? nullptr : data + line * stride + col;
  }

  __forceinline__ float at(i64 mn, i64 k) const {
    const Elem* found = TURNED ? find(k, mn) : find(mn, k);
    return found ? float(*found) : 0;
  }

  template <int SIZE>
  using Tile = Select<TURNED, RowMajor<Elem, kTileDepth, SIZE>, RowMajor<Elem, SIZE, kTileDepth>>;

  template <int SIZE>
  __forceinline__ void fetch(Tile<SIZE>& tile, i64 mn, i64 k) const {
    constexpr int kPerLine = (TURNED ? SIZE : kTileDepth) / 8;
    WF_UNROLL
    for (int first = 0; first < SIZE * kTileDepth / 8; first += THREADS) {
      const int line = (first + threadIdx.x) / kPerLine, col = threadIdx.x % kPerLine * 8;
      const Elem* found = TURNED ? find(k + line, mn + col) : find(mn + line, k + col);
      copy_async(tile.elements + tile.within(line, col), found ? found : data, found);
    }
  }

  // The tile from `first` on, with the summed axis along its rows.
  static __forceinline__ auto read(const auto& tile, int first) {
    if constexpr (TURNED) {
      return view(tile, 0, first).transposed();
    } else {
      return view(tile, first, 0);
    }
  }
};

template <bool A_TURNED, bool B_TURNED>
struct Term {
  using A = Lines<A_TURNED>;
  using B = Lines<B_TURNED>;

  A a;
  B b;
  i64 first, end;  // of the summed axis
};

template <typename Term>
struct Stages {
  typename Term::A::template Tile<kTileRows> a[kStages];
  typename Term::B::template Tile<kTileCols> b[kStages];
};

template <typename Term>
__forceinline__ void add_term(Floats<4> (&sums)[4][4], Stages<Term>& stages, const Term& term,
                              i64 top, int left) {
  const int steps = (term.end - term.first + kTileDepth - 1) / kTileDepth;
  const auto fetch = [&](int step) {
    if (step < steps) {
      const i64 k = term.first + step * kTileDepth;
      term.a.template fetch<kTileRows>(stages.a[step % kStages], top, k);
      term.b.template fetch<kTileCols>(stages.b[step % kStages], left, k);
    }
    end_copy_group();
  };
  if (steps == 0) return;
  __syncthreads();  // The last term may still be read.
  for (int step = 0; step < kStages - 1; ++step) fetch(step);
  for (int step = 0; step < steps; ++step) {
    wait_for_copy_groups<kStages - 2>();
    __syncthreads();
    fetch(step + kStages - 1);
    const auto a = term.a.read(stages.a[step % kStages], 0);
    const auto b = term.b.read(stages.b[step % kStages], threadIdx.x / 32 * 32);
    WF_UNROLL
    for (int k = 0; k < kTileDepth; k += 16) {
      const Pack<Elem, 8> cols[] = {b.template quarters<true>(0, k),
                                    b.template quarters<true>(16, k)};
      WF_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Pack<Elem, 8> rows = a.template quarters<false>(16 * i, k);
        WF_UNROLL
        for (int j = 0; j < 4; ++j) {
          multiply_fragments<Elem>(sums[i][j].values, rows.words, cols[j / 2].words + j % 2 * 2);
        }
      }
    }
  }
}

// Calls `finish(row, col, sums)` for runs of neighbours in the tile, as far as they lie within
// `height` and `width`.
template <typename Term, typename... Rest>
__forceinline__ void multiply_tile(i64 top, int left, i64 height, int width, auto finish,
                                   const Term& first, const Rest&... rest) {
  if constexpr (MMA) {
    __shared__ Stages<Term> stages;
    Floats<4> sums[4][4];
    WF_UNROLL
    for (int i = 0; i < 16; ++i) sums[i / 4][i % 4] = 0;
    add_term(sums, stages, first, top, left);
    (add_term(sums, stages, rest, top, left), ...);
    WF_UNROLL
    for (int i = 0; i < 32; ++i) {
      const i64 row = top + i / 4 * 8 + threadIdx.x % 32 / 4;
      const int col = left + threadIdx.x / 32 * 32 + i % 4 * 8 + threadIdx.x % 4 * 2;
      Floats<2> pair;
      pair[0] = sums[i / 8][i % 4][i / 4 % 2 * 2], pair[1] = sums[i / 8][i % 4][i / 4 % 2 * 2 + 1];
      if (row < height && col < width) finish(row, col, pair);
    }
  } else {
    const int rows = min(height - top, i64{kTileRows}), cols = min(width - left, kTileCols);
    for (int i = threadIdx.x; i < rows * cols; i += THREADS) {
      const auto sum_of = [&](const auto& term) {
        float total = 0;
        for (i64 k = term.first; k < term.end; ++k) {
          total += term.a.at(top + i / cols, k) * term.b.at(left + i % cols, k);
        }
        return total;
      };
      finish(top + i / cols, left + i % cols, Floats<1>((sum_of(first) + ... + sum_of(rest))));
    }
  }
}
