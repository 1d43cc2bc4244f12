// Flash attention's forward pass on tensor cores, with the accuracy of f32: each operand is the sum
// of two TF32 numbers.
//
// Each of the WARPS takes 16 queries through the keys, KEYS at a time. Lane 4 * g + t holds queries
// g and g + 8. A sum's terms and a result's columns may come in any order, so they are dealt out in
// the one that makes every access 16 bytes wide.
#pragma once

#include "operands.cuh"

// The two families of headers have some names in common.
namespace written {
#include "lib/async.cuh"
}

// If CAUSAL, query i sees keys 0 to i. A query that sees nothing gets zeros.
template <int DIM, int VALUE_DIM, bool CAUSAL, int WARPS, int KEYS, int VEC, typename Index>
struct Attention {
  Index heads, tokens, keys;
  f32 scale;

  // `q(sample, head, token)`, `k` and `v` give the addresses of rows, and
  // `bias(sample, head, query, key)` what is added to a score.
  // `finish(sample, head, token, column, results)` takes VEC neighbouring results.
  template <typename Q, typename K, typename V, typename Bias, typename Finish>
  __forceinline__ void run(Q q, K k, V v, Bias bias, Finish finish) const {
    Shared& shared = *dynamic_shared<Shared>();
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    const Index tiles = (tokens + kQueries - 1) / kQueries, pair = Index(blockIdx.x) / tiles;
    const Index sample = pair / heads, head = pair % heads;
    // Under a causal mask the last queries see the most keys, so they go first.
    const Index first = (tiles - 1 - Index(blockIdx.x) % tiles) * kQueries;
    const Index strip = first + int(threadIdx.x) / 32 * 16, end = end_of(first + kQueries - 1);
    // Queries past the end read the last one's bias, and their results are dropped.
    const Index own[] = {min(strip + g, tokens - 1), min(strip + g + 8, tokens - 1)};
    const auto key_at = [&](Index key) { return k(sample, head, key); };
    const auto value_at = [&](Index key) { return v(sample, head, key); };

    fetch<DIM, kDepth>(shared.keys, key_at, 0, end);
    fetch<DIM, kDepth>(
        shared.queries, [&](Index at) { return q(sample, head, at); }, first, tokens);

    // The values travel while the scores are made, and the next keys while the values are summed.
    Softmax softmax;
    f32 sums[kWidth / 8][4] = {};
#pragma unroll 1
    for (Index key = 0; key < end; key += KEYS) {
      const bool is_needed = strip < tokens && key < end_of(strip + 15);
      Scores scores;
      written::wait_for_copies();
      __syncthreads();
      fetch<VALUE_DIM, kWidth>(shared.values, value_at, key, end);
      if (is_needed) {
        make_scores(scores, shared);
        const bool is_edge = key + KEYS > end_of(strip);
        WF_UNROLL
        for (int i = 0; i < KEYS / 2; ++i) {
          const Index query = own[i / 2 % 2], column = key + i / 4 * 8 + 2 * t + i % 2;
          f32& score = scores[i / 4][i % 4];
          // As in PyTorch's kernel, a bias of the lowest f32 overflows here, and so hides its key.
          score = (score * scale + bias(sample, head, query, min(column, keys - 1))) * kLog2E;
          if (is_edge && column >= end_of(query)) score = -WF_INFINITY;
        }
        softmax.weigh(scores);
      }
      written::wait_for_copies();
      __syncthreads();
      if (key + KEYS < end) fetch<DIM, kDepth>(shared.keys, key_at, key + KEYS, end);
      if (is_needed) add_values(sums, softmax.shrinks, scores, shared);
    }

    WF_UNROLL
    for (int row = 0; row < 2; ++row) {
      const f32 share = softmax.share(row);
      WF_UNROLL
      for (int i = 0; i < kWidth / 4; i += VEC) {
        const int column = i / 8 * 32 + 8 * t + i % 8;
        if (strip + g + 8 * row >= tokens || column >= VALUE_DIM) continue;
        finish(sample, head, own[row], column, by_lane<VEC>([&](int lane) {
                 return share * sums[i / 8 * 4 + i % 4 + lane][2 * row + i / 4 % 2];
               }));
      }
    }
  }

 private:
  static constexpr int kQueries = 16 * WARPS, kThreads = 32 * WARPS;
  // Rows are padded with zeros to these.
  static constexpr int kDepth = (DIM + 15) / 16 * 16, kWidth = (VALUE_DIM + 31) / 32 * 32;
  static constexpr f32 kLog2E = 1.44269504f, kLowest = -3.40282347e38f;

  using Four = Lanes<f32, 4>;
  using Parts = Tf32Parts<false>;
  using Scores = f32[KEYS / 8][4];

  // These pitches keep the banks apart.
  struct Shared {
    f32 queries[kQueries][kDepth | 16];
    f32 keys[KEYS][kDepth | 16];
    f32 values[KEYS][kWidth + 4];
  };
  static_assert(sizeof(Shared) == SHARED_BYTES && DIM % 4 == 0 && VALUE_DIM % 4 == 0);

  // The running maximum and sum of a lane's two rows, whose scores are powers of two.
  struct Softmax {
    f32 peaks[2] = {kLowest, kLowest}, totals[2] = {};
    f32 shrinks[2];  // what the last call of `weigh` has done to all earlier weights

    __forceinline__ void weigh(Scores& scores) {
      WF_UNROLL
      for (int row = 0; row < 2; ++row) {
        f32 peak = peaks[row], total = 0;
        WF_UNROLL
        for (int i = 0; i < KEYS / 4; ++i) peak = fmaxf(peak, scores[i / 2][2 * row + i % 2]);
        peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 1));
        peak = fmaxf(peak, __shfl_xor_sync(~0u, peak, 2));
        WF_UNROLL
        for (int i = 0; i < KEYS / 4; ++i) {
          f32& score = scores[i / 2][2 * row + i % 2];
          total += score = exp2f(score - peak);
        }
        shrinks[row] = exp2f(peaks[row] - peak);
        peaks[row] = peak, totals[row] = totals[row] * shrinks[row] + total;
      }
    }

    __forceinline__ f32 share(int row) const {
      f32 total = totals[row] + __shfl_xor_sync(~0u, totals[row], 1);
      total += __shfl_xor_sync(~0u, total, 2);
      return total == 0 ? 0 : 1 / total;
    }
  };

  // One past the last key that a query sees.
  __forceinline__ Index end_of(Index query) const { return CAUSAL ? min(query + 1, keys) : keys; }

  template <int COLUMNS, int PADDED, int ROWS, int PITCH, typename RowAt>
  static __forceinline__ void fetch(f32 (&to)[ROWS][PITCH], RowAt row_at, Index first, Index end) {
    constexpr int kPerRow = PADDED / 4;
    WF_UNROLL
    for (int start = 0; start < ROWS * kPerRow; start += kThreads) {
      const u32 i = start + threadIdx.x;
      const int row = i / kPerRow, column = i % kPerRow * 4;
      if (start + kThreads > ROWS * kPerRow && row >= ROWS) break;
      const bool is_real = first + row < end && column < COLUMNS;
      const f32* from = is_real ? row_at(first + row) + column : row_at(first);
      written::copy_async(&to[row][column], from, is_real);
    }
  }

  // Tensor cores round their sums towards zero, which would build up over a long one. So both
  // products leave them only the `recent` terms.
  static __forceinline__ void make_scores(Scores& scores, const Shared& shared) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4, own = threadIdx.x / 32 * 16 + g;
    WF_UNROLL
    for (int slice = 0; slice < kDepth / 16; ++slice) {
      const int column = 16 * slice + 4 * t;
      const Parts upper = read_shared<4>(&shared.queries[own][column]);
      const Parts lower = read_shared<4>(&shared.queries[own + 8][column]);
      WF_UNROLL
      for (int first = 0; first < KEYS / 8; first += 4) {
        Parts keys[4];
        WF_UNROLL
        for (int j = 0; j < 4; ++j) {
          keys[j] = read_shared<4>(&shared.keys[8 * (first + j) + g][column]);
        }
        f32 recent[4][4] = {};
        add_tf32_products<true>(recent, upper, lower, keys);
        WF_UNROLL
        for (int i = 0; i < 16; ++i) {
          f32& score = scores[first + i / 4][i % 4];
          score = slice ? score + recent[i / 4][i % 4] : recent[i / 4][i % 4];
        }
      }
    }
  }

  static __forceinline__ void add_values(f32 (&sums)[kWidth / 8][4], const f32 (&shrinks)[2],
                                         const Scores& weights, const Shared& shared) {
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    WF_UNROLL
    for (int first = 0; first < kWidth / 8; first += 4) {
      f32 recent[4][4] = {};
      WF_UNROLL
      for (int slice = 0; slice < KEYS / 16; ++slice) {
        Four rows[4];
        WF_UNROLL
        for (int i = 0; i < 4; ++i) {
          const int key = 16 * slice + i / 2 * 8 + 2 * t + i % 2;
          rows[i] = read_shared<4>(&shared.values[key][8 * first + 4 * g]);
        }
        Parts columns[4];
        WF_UNROLL
        for (int j = 0; j < 4; ++j) columns[j] = by_lane<4>([&](int i) { return rows[i].of[j]; });
        const auto weights_of = [&](int row) -> Parts {
          return by_lane<4>([&](int i) { return weights[2 * slice + i / 2][2 * row + i % 2]; });
        };
        add_tf32_products<true>(recent, weights_of(0), weights_of(1), columns);
      }
      WF_UNROLL
      for (int i = 0; i < 16; ++i) {
        f32& sum = sums[first + i / 4][i % 4];
        sum = sum * shrinks[i / 2 % 2] + recent[i / 4][i % 4];
      }
    }
  }
};
